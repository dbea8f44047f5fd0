"""Normalize tool schemas so that Moonshot's TypeScript encoder renders every parameter.

The encoder silently ignores many JSON Schema keywords. If it raises an exception instead, the
tokenizer renders all tools as JSON, which loses nothing. The normalized schemas are used only for
the prompt, never for a grammar or a parser.
"""

import json
import re
import sys
from typing import Any

Schema = dict[str, Any]

_ENCODER_FUNCTION_NAME = "encode_tools_to_typescript_style"
_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_SUBSCHEMA_KEYWORDS = {"object": ("properties", "additionalProperties"), "array": ("items",)}
# The keywords that the encoder reads for each type.
_KEYWORDS_BY_TYPE = {
    "object": (*_SUBSCHEMA_KEYWORDS["object"], "required", "$defs"),
    "array": (*_SUBSCHEMA_KEYWORDS["array"], "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern"),
    **dict.fromkeys(("number", "integer"), ("minimum", "maximum")),
}
_IGNORED_KEYWORDS = frozenset(
    "oneOf allOf prefixItems patternProperties then else dependentSchemas dependencies".split()  # noqa: SIM905
)
_EXCLUSIVE_KEYWORDS = frozenset({"$ref", "anyOf"})  # the encoder ignores the siblings of these
_STRUCTURE_KEYWORDS = _EXCLUSIVE_KEYWORDS | {"properties", "items", "enum", "const"}
_TYPE_KEYWORDS = _EXCLUSIVE_KEYWORDS | {"type", "enum"}
# Any other name could form a control token literal in `Array<NAME>`.
_PLAIN_REFERENCE = re.compile(r"#|.*/(?!think$)[\w.-]+")


class _UnsupportedSchemaError(Exception):
    """The encoder cannot render the schema completely."""


def has_typescript_encoder(tokenizer: object) -> bool:
    modules = (sys.modules.get(base_class.__module__) for base_class in type(tokenizer).__mro__)
    return any(_ENCODER_FUNCTION_NAME in vars(module) for module in modules if module)


def normalize_tool(tool: Any) -> Any:
    """Copy `tool` with a schema that the encoder renders, or with its JSON in the description."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(schema := function.get("parameters"), dict)):
        return tool
    try:
        if not (_EXCLUSIVE_KEYWORDS.isdisjoint(schema) and _IGNORED_KEYWORDS.isdisjoint(schema)):
            raise _UnsupportedSchemaError
        normalized, schema_description = _normalize_subschemas(schema), schema.get("description")
    except _UnsupportedSchemaError:
        text = json.dumps(schema, ensure_ascii=False, sort_keys=True)
        normalized = {"type": "object", "additionalProperties": True}
        schema_description = f"The arguments follow this JSON Schema: {text}"
    function = {**function, "parameters": normalized}
    if isinstance(schema_description, str) and schema_description not in (
        description := function.get("description") or ""
    ):
        function["description"] = (
            f"{description}\n{schema_description}" if description else schema_description
        )
    return {**tool, "function": function}


def _normalize_schema(schema: Any) -> Any:
    if not isinstance(schema, dict) or _TYPE_KEYWORDS.isdisjoint(schema):
        return schema
    if not _IGNORED_KEYWORDS.isdisjoint(schema):
        raise _UnsupportedSchemaError
    if not _EXCLUSIVE_KEYWORDS.isdisjoint(schema):
        if len(_STRUCTURE_KEYWORDS.intersection(schema)) > 1:
            raise _UnsupportedSchemaError
        if not _PLAIN_REFERENCE.fullmatch(str(schema.get("$ref", "#"))):
            raise _UnsupportedSchemaError
        return (
            _build_union(schema, schema["anyOf"])
            if isinstance(schema.get("anyOf"), list)
            else schema
        )
    if "enum" in schema:
        return schema
    if "const" in schema:
        return {**schema, "enum": [schema["const"]]}
    schema_type = schema["type"]
    if not isinstance(schema_type, list):
        if schema_type not in _TYPES:
            raise _UnsupportedSchemaError
        return _normalize_subschemas(schema) if schema_type in _SUBSCHEMA_KEYWORDS else schema
    if not any(
        key in schema
        for type_name in schema_type
        for key in _SUBSCHEMA_KEYWORDS.get(str(type_name), ())
    ):
        return schema
    if not all(type_name in _TYPES for type_name in schema_type):
        raise _UnsupportedSchemaError
    # Each subschema goes to one member. A copy in every member would double with each level.
    members: dict[str, Schema] = {type_name: {"type": type_name} for type_name in schema_type}
    union_keywords = {}
    for key, value in schema.items():
        if matching_types := [
            type_name for type_name in members if key in _KEYWORDS_BY_TYPE.get(type_name, ())
        ]:
            for type_name in matching_types:
                members[type_name][key] = value
        elif key != "type":
            union_keywords[key] = value
    return _build_union(union_keywords, list(members.values()))


def _build_union(schema: Schema, members: list[Any]) -> Schema:
    """Return `schema` with `members` as its `anyOf`.

    The encoder omits the descriptions of members, so they are appended to that of the union.
    """
    members = list(map(_normalize_schema, members))
    descriptions = (
        node.get("description") for node in (schema, *members) if isinstance(node, dict)
    )
    lines = dict.fromkeys(line for line in descriptions if line and isinstance(line, str))
    for member in members:
        # A nested union is a copy made here. Its description would be repeated at every level.
        if isinstance(member, dict) and isinstance(member.get("anyOf"), list):
            member.pop("description", None)
    return {**schema, "anyOf": members, **({"description": "\n".join(lines)} if lines else {})}


def _normalize_subschemas(schema: Schema) -> Schema:
    normalized = dict(schema)
    for key in ("properties", "$defs"):
        if isinstance(subschemas := schema.get(key), dict):
            normalized[key] = {
                name: _normalize_schema(subschema) for name, subschema in subschemas.items()
            }
    for key in ("items", "additionalProperties"):
        if key in schema:
            normalized[key] = _normalize_schema(schema[key])
    if isinstance(
        additional_schema := normalized.get("additionalProperties"), dict
    ) and additional_schema.get("description"):
        raise _UnsupportedSchemaError
    required, properties = schema.get("required"), normalized.get("properties", {})
    if isinstance(required, list) and isinstance(properties, dict):
        missing_properties = {
            name: True for name in required if isinstance(name, str) and name not in properties
        }
        if missing_properties:
            normalized["properties"] = {**properties, **missing_properties}
    return normalized
