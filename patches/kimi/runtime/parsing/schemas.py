"""Extracts the constraints on top-level argument values from a tool's JSON schema.

Only types, `const` and `enum` are evaluated. An unsupported or invalid schema allows any value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from .references import ReferenceResolver

_MAX_DEPTH = 24  # limit on nested references and combinators; it also ends cycles
_ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "array", "object", "null"})
# These names are common in schemas that are handwritten or generated from a function signature.
_TYPE_ALIASES = {
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "int32", "int64", "uint", "uint32", "uint64", "long"), "integer"),
    **dict.fromkeys(("float", "float32", "float64", "double"), "number"),
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_TYPES_BY_CLASS = {
    str: "string",
    int: "integer",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def get_json_type(value: object) -> str | None:
    """Return the JSON Schema type of `value`. A float without a fraction is an integer."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPES_BY_CLASS.get(type(value))


class _Enum:
    """The values of one `enum` or `const`."""

    def __init__(self, values: list[Any]) -> None:
        self._containers = [value for value in values if isinstance(value, (list, dict))]
        # The type is part of the key because True equals 1 in Python.
        self._scalars = {
            (get_json_type(value), value) for value in values if not isinstance(value, (list, dict))
        }

    def __contains__(self, value: object) -> bool:
        if isinstance(value, (list, dict)):
            return value in self._containers
        return (get_json_type(value), value) in self._scalars


@dataclass(frozen=True, eq=False)
class _Combination:
    """An intersection or a union. It refers to its operands, so a shared `enum` is never copied."""

    quantifier: Callable[[Iterable[bool]], bool]  # `all` or `any`
    operands: list["ValueConstraint"]


@dataclass(frozen=True, eq=False)
class ValueConstraint:
    """The JSON types and the enumerated values that a schema allows for one value."""

    types: frozenset[str] = _ALL_TYPES  # contains "integer" whenever it contains "number"
    values: _Enum | _Combination | None = None  # None allows any value of those types

    def accepts_value(self, value: object) -> bool:
        @cache  # references can reach one operand by exponentially many paths
        def is_accepted_by(constraint: ValueConstraint) -> bool:
            if get_json_type(value) not in constraint.types:
                return False
            if isinstance(constraint.values, _Combination):
                return constraint.values.quantifier(map(is_accepted_by, constraint.values.operands))
            return constraint.values is None or value in constraint.values

        return is_accepted_by(self)


UNCONSTRAINED = ValueConstraint()
_NULL = ValueConstraint(frozenset({"null"}))


def _build_intersection(operands: list[ValueConstraint]) -> ValueConstraint:
    types = _ALL_TYPES.intersection(*(operand.types for operand in operands))
    has_values = any(operand.values is not None for operand in operands)
    return ValueConstraint(types, _Combination(all, operands) if has_values else None)


def _build_union(operands: list[ValueConstraint]) -> ValueConstraint:
    types = frozenset[str]().union(*(operand.types for operand in operands))
    has_values = all(
        operand.values is not None or operand.types == _NULL.types for operand in operands
    )
    return ValueConstraint(types, _Combination(any, operands) if has_values else None)


class ArgumentsSchema:
    """The schema of one tool's arguments."""

    def __init__(self, root: object) -> None:
        self._resolve_reference = ReferenceResolver(root).resolve_reference
        self._constraint_cache: dict[int, ValueConstraint] = {}
        subschemas = list(self._iter_subschemas(root, 0, set()))
        property_maps = [
            schema["properties"] for schema in subschemas if _is_mapping(schema.get("properties"))
        ]
        self._properties = {key: value for schema in property_maps for key, value in schema.items()}
        additional = [
            schema["additionalProperties"]
            for schema in subschemas
            if "additionalProperties" in schema
        ]
        has_patterns = any("patternProperties" in schema for schema in subschemas)
        self._additional_properties = additional[0] if additional and not has_patterns else True
        self._root = root

    @cached_property
    def keys(self) -> frozenset[str]:
        """The property names that the schema declares, including those in branches of a union."""
        property_maps = (schema.get("properties") for schema in self._all_subschemas)
        return frozenset(key for schema in property_maps if _is_mapping(schema) for key in schema)

    @cached_property
    def allows_additional_keys(self) -> bool:
        """Whether the schema explicitly allows undeclared keys.

        Most schemas do not specify this, although their authors intend only the declared keys.
        """
        return any(
            schema.get(keyword, False) is not False
            for schema in self._all_subschemas
            for keyword in ("additionalProperties", "unevaluatedProperties", "patternProperties")
        )

    @cached_property
    def _all_subschemas(self) -> list[Any]:
        return list(self._iter_subschemas(self._root, 0, set(), ("allOf", "anyOf", "oneOf")))

    def get_constraint(self, key: str) -> ValueConstraint:
        """Return the constraint on the value of the top-level argument `key`."""
        return self._build_constraint(self._properties.get(key, self._additional_properties), 0)

    def _iter_subschemas(
        self, node: Any, depth: int, seen: set[int], keywords: tuple[str, ...] = ("allOf",)
    ) -> Iterator[Mapping[str, Any]]:
        """Yield `node` and the subschemas that it reaches through `$ref` and `keywords`.

        They all describe the arguments object itself. If `keywords` is only `allOf`, the arguments
        must satisfy every one of them.
        """
        if _is_mapping(node) and depth < _MAX_DEPTH and id(node) not in seen:
            seen.add(id(node))
            yield node
            for subschema in (
                self._resolve_reference(node),
                *(operand for keyword in keywords for operand in _get_list(node, keyword)),
            ):
                yield from self._iter_subschemas(subschema, depth + 1, seen, keywords)

    def _build_constraint(self, node: Any, depth: int) -> ValueConstraint:
        if not _is_mapping(node) or depth >= _MAX_DEPTH:
            return UNCONSTRAINED
        if id(node) not in self._constraint_cache:
            subschemas = (self._resolve_reference(node), *_get_list(node, "allOf"))
            operands = [
                _build_local_constraint(node),
                *(self._build_constraint(subschema, depth + 1) for subschema in subschemas),
            ]
            for keyword in ("anyOf", "oneOf"):
                if branches := [
                    self._build_constraint(branch, depth + 1) for branch in _get_list(node, keyword)
                ]:
                    operands.append(_build_union(branches))
            constraint = _build_intersection(operands)
            is_nullable = node.get("nullable") is True
            self._constraint_cache[id(node)] = (
                _build_union([constraint, _NULL]) if is_nullable else constraint
            )
        return self._constraint_cache[id(node)]


def _build_local_constraint(node: Mapping[str, Any]) -> ValueConstraint:
    """Build the constraint from the `type`, `const` and `enum` of `node`, ignoring subschemas."""
    names = [str(name).lower() for name in _get_list(node, "type") or [node.get("type")]]
    types = frozenset(_TYPE_ALIASES.get(name, name) for name in names)
    if not types <= _ALL_TYPES:
        types = _ALL_TYPES
    elif "number" in types:
        types |= {"integer"}
    values = [node["const"]] if "const" in node else _get_list(node, "enum")
    if not values:
        return ValueConstraint(types)
    if "null" in _get_list(node, "type"):  # some dialects then allow null although `enum` lacks it
        values = [*values, None]
    return ValueConstraint(types & {get_json_type(value) for value in values}, _Enum(values))


def _get_list(node: Mapping[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _is_mapping(node: object) -> bool:
    return isinstance(node, Mapping)
