"""Rewrite a tool's schema for a grammar that reads each argument's schema separately.

vLLM's K3 grammar selects an argument's tag by the `type` in that argument's own schema, and allows
any key and value if there is none. xgrammar follows the references below an argument, but ignores
their siblings. This module merges each `$ref` and `allOf` with its siblings. The root and the
arguments are written inline. Deeper references remain, so that recursion is preserved and the
size does not grow exponentially. An argument that allows several types is split into alternatives
with one `type` each. This module does not import vLLM.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ..parsing.schemas import get_json_type
from .tools.schema.constraints import NUMBER, TYPES, SchemaConstraints, SchemaDocument

ALTERNATIVES_KEY = "x-kpatch-alternatives"
"""The only key of a split argument. Its value has self-contained schemas with one `type` each.

That value is a tuple, so a client's JSON cannot contain one.
"""

_Schema = dict[str, Any]
_UNION_KEYWORDS = ("anyOf", "oneOf")
_EXTRA_KEY_KEYWORDS = (
    *("additionalProperties", "unevaluatedProperties", "patternProperties"),
    *("dependentSchemas", "dependencies", "if", *_UNION_KEYWORDS),
)
_IGNORED_KEYWORDS = frozenset(
    {"$ref", "allOf", "$defs", "definitions", "$id", "$anchor", "$schema", "$comment"}
    | {"title", "description", "default", "examples", "deprecated", ALTERNATIVES_KEY}
)
_SUBSCHEMA_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {"anyOf", "oneOf", "not", "if", "then", "else"}
)
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def dereference_parameters(parameters: _Schema, add_cost: Callable[[int], None]) -> _Schema:
    """Return the `properties` and `required` of `parameters`, with self-contained properties.

    `add_cost` receives the size of each step, and can raise an exception to stop the conversion.
    """
    document = SchemaDocument(parameters, add_cost)
    root = SchemaConstraints([parameters], document)
    parts = _get_parts(root, document)
    schemas_by_name = _group_subschemas(parts, "properties")
    # The grammar allows an undeclared key only while some argument is unconstrained.
    has_extra_keys = not schemas_by_name.keys() >= set(root.required) or any(
        part.get(keyword, False) is not False for part in parts for keyword in _EXTRA_KEY_KEYWORDS
    )
    properties = {}
    for name, schemas in schemas_by_name.items():
        constraints = SchemaConstraints(schemas, document)
        has_type = not constraints.is_nullable and len(_get_type_names(constraints.types)) == 1
        argument = _ArgumentConverter(document).convert_argument(constraints) if has_type else {}
        if not isinstance(argument.get("type"), str):
            argument = {} if has_extra_keys else _split_argument(schemas, document)
        properties[name] = argument
    return {"properties": properties, "required": root.required}


def _split_argument(schemas: list[Any], document: SchemaDocument) -> _Schema:
    """Return the alternatives of an argument, or `{}` if it allows any value or no value."""
    alternatives = []
    for branch in _iter_branches(schemas, document, frozenset()):
        if branch.is_forbidden:
            continue
        types, constants = branch.types, branch.constants
        if constants is None and len(types) == len(TYPES):
            return {}
        if branch.is_nullable or branch.has_nullable_type:
            alternatives.append({"type": "null"})
        if constants is not None:
            alternatives += _group_constants(constants, types)
            continue
        for type_name in _get_type_names(types):
            # The grammar's bounds on a string or a float mask valid values, such as `a<` or 25e-6.
            has_keywords = type_name in ("object", "array", "integer")
            converter = _ArgumentConverter(document)
            schema = converter.convert_argument(branch, _UNION_KEYWORDS) if has_keywords else {}
            alternatives.append({**schema, "type": type_name})
    distinct = {repr(alternative): alternative for alternative in alternatives}
    return {ALTERNATIVES_KEY: tuple(distinct.values())} if distinct else {}


def _iter_branches(
    schemas: list[Any], document: SchemaDocument, expanded_ids: frozenset[int]
) -> Iterator[SchemaConstraints]:
    """Yield the constraints of `schemas` for each selection of one branch per union.

    `expanded_ids` has the ids of the branch lists from which `schemas` already has a branch.
    """
    constraints = SchemaConstraints(schemas, document)
    for keyword in _UNION_KEYWORDS:
        for branches in constraints.get_values(keyword, list):
            if id(branches) not in expanded_ids:
                for branch in branches:
                    yield from _iter_branches(
                        [*schemas, branch], document, expanded_ids | {id(branches)}
                    )
                return
    yield constraints


def _group_constants(constants: list[Any], types: set[str]) -> Iterator[_Schema]:
    """Yield one schema for each of `types` that `constants` has a value of.

    It lists the values only if the grammar accepts their usual serializations.
    """
    values_by_type: dict[str | None, list[Any]] = {}
    for value in constants:
        values_by_type.setdefault(get_json_type(value), []).append(value)
    for type_name, values in values_by_type.items():
        is_listed = all(
            isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**53)
            for value in values
        )
        if type_name in types:
            yield {"type": type_name, "enum": values} if is_listed else {"type": type_name}


class _ArgumentConverter:
    """Converts one argument, and collects the definitions that it refers to."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._names: dict[tuple[int, ...], str] = {}
        self._pending: list[tuple[str, SchemaConstraints]] = []

    def convert_argument(
        self, constraints: SchemaConstraints, omitted_keywords: tuple[str, ...] = ()
    ) -> _Schema:
        argument = self._merge_parts(constraints, omitted_keywords)
        definitions = {}
        while self._pending:
            name, constraints = self._pending.pop()
            definitions[name] = self._merge_parts(constraints)
        return {**argument, "$defs": definitions} if definitions else argument

    def _convert_subschema(self, schemas: list[Any]) -> Any:
        """Return one schema for all of `schemas`: inline, or a reference to a definition."""
        first = schemas[0]
        if len(schemas) == 1 and not isinstance(first, dict):
            is_list = isinstance(first, list)
            return [self._convert_subschema([item]) for item in first] if is_list else first
        constraints = SchemaConstraints(schemas, self._document)
        if constraints.is_forbidden:
            return False
        if len(schemas) == 1 and not _includes_schemas(first):
            return self._merge_parts(constraints)
        key = tuple(map(id, _get_parts(constraints, self._document)))
        if key not in self._names:
            self._names[key] = f"definition{len(self._names)}"
            self._pending.append((self._names[key], constraints))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _merge_parts(
        self, constraints: SchemaConstraints, omitted_keywords: tuple[str, ...] = ()
    ) -> _Schema:
        """Return a schema without `$ref` and `allOf` that allows what `constraints` allows.

        If several parts have a keyword that cannot be intersected, the last one is used.
        """
        parts = _get_parts(constraints, self._document)
        merged = {
            keyword: value
            for part in parts
            for keyword, value in part.items()
            if keyword not in _IGNORED_KEYWORDS and keyword not in omitted_keywords
        }
        for keyword, value in merged.items():
            if keyword in _SUBSCHEMA_MAP_KEYWORDS:
                merged[keyword] = {
                    name: self._convert_subschema(schemas)
                    for name, schemas in _group_subschemas(parts, keyword).items()
                }
            elif keyword == "items" and isinstance(value, dict):
                schemas = [part[keyword] for part in parts if isinstance(part.get(keyword), dict)]
                merged[keyword] = self._convert_subschema(schemas)
            elif keyword in _SUBSCHEMA_KEYWORDS:
                merged[keyword] = self._convert_subschema([value])
            else:
                self._document.add_cost(len(str(value)))
        return merged | _intersect_assertions(constraints) if len(parts) > 1 else merged


def _intersect_assertions(constraints: SchemaConstraints) -> _Schema:
    """Return the type, the values, the required keys and the bounds that all parts allow."""
    assertions: _Schema = {}
    types = constraints.types
    if 0 < len(types) < len(TYPES) and not constraints.is_nullable:
        names = _get_type_names(types)
        assertions["type"] = names[0] if len(names) == 1 else names
    if constants := constraints.constants:
        assertions["enum"] = constants
    if required := constraints.required:
        assertions["required"] = required
    for keywords, select_bound in ((_LOWER_BOUNDS, max), (_UPPER_BOUNDS, min)):
        for keyword in keywords:
            if bounds := constraints.get_values(keyword, *NUMBER):
                assertions[keyword] = select_bound(bounds)
    return assertions


def _get_type_names(types: set[str]) -> list[str]:
    return sorted(types - {"integer"} if "number" in types else types)


def _get_parts(constraints: SchemaConstraints, document: SchemaDocument) -> list[_Schema]:
    """Return the parts that constrain a value. A `$ref`'s siblings follow its target."""
    parts = (
        part
        for part in constraints.parts
        if not (part.keys() <= _IGNORED_KEYWORDS or document.references.has_exclusive_ref(part))
    )
    return sorted(parts, key=_includes_schemas)


def _includes_schemas(schema: _Schema) -> bool:
    return "$ref" in schema or "allOf" in schema


def _group_subschemas(parts: list[_Schema], keyword: str) -> dict[str, list[Any]]:
    """Return the subschemas that `parts` have under `keyword`, by name."""
    schemas_by_name: dict[str, list[Any]] = {}
    for part in parts:
        if isinstance(part.get(keyword), dict):
            for name, schema in part[keyword].items():
                schemas_by_name.setdefault(name, []).append(schema)
    return schemas_by_name
