"""The combined constraints of several schemas on one value, with `$ref` and `allOf` resolved."""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ....parsing.references import ReferenceResolver
from ..pruning import prune_schema

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
NUMBER = (int, float)
_PART_COST = 150
# A custom metaschema may disable bounds, and it is not available here. Draft 3 defines different
# formats.
_UNKNOWN_DIALECT = re.compile(r'"\$schema": "(?!https?://json-schema\.org/(?!draft-0[0-3]))')
# From draft 2019-09, `format` may be only an annotation, so a mask could change a valid value.
_FORMATS_AS_ANNOTATIONS = re.compile(r'"\$schema": "https?://json-schema\.org/(?!draft-0)')


class SchemaDocument:
    """One tool's schema. `unenforced` collects the keywords that the grammar does not enforce."""

    def __init__(self, root: Any, add_cost: Callable[[int], None]) -> None:
        text = json.dumps(root)
        self.unenforced: set[str] = set()
        if _UNKNOWN_DIALECT.search(text):
            root = prune_schema(root, keep_bounds=False)
            self.unenforced.add("bounds, under an unknown $schema")
        self.root, self.references, self.add_cost = root, ReferenceResolver(root), add_cost
        self.asserts_formats = not _FORMATS_AS_ANNOTATIONS.search(text)


class SchemaConstraints:
    """The constraints that all of `schemas` put on one value. `parts` lists the subschemas."""

    def __init__(self, schemas: Iterable[Any], document: SchemaDocument) -> None:
        self._document = document
        self._is_ref_only = document.references.has_exclusive_ref
        self.unenforced = document.unenforced
        self.asserts_formats = document.asserts_formats
        self.is_forbidden = False
        visited: dict[int, dict[str, Any]] = {}
        pending = list(schemas)[::-1]
        while pending:
            document.add_cost(_PART_COST)
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in visited:
                visited[id(schema)] = schema
                pending.extend(self._get_included_schemas(schema)[::-1])
            elif schema is False:
                self.is_forbidden = True
        # A bare `$ref` or `allOf` adds no constraint, so all references to a schema share its rule.
        self.parts = [part for part in visited.values() if not part.keys() <= {"$ref", "allOf"}]
        # `nullable` is OpenAPI's keyword. Other dialects ignore it, so it can only allow more
        # values.
        self.is_nullable = any(
            part.get("nullable") is True or part.get("x-nullable") is True for part in self.parts
        )
        self.key = (frozenset(map(id, self.parts)), self.is_forbidden)

    def derive_constraints(self, schemas: Iterable[Any]) -> "SchemaConstraints":
        """Return the constraints of `schemas`, which belong to the same document."""
        return SchemaConstraints(schemas, self._document)

    def get_values(self, keyword: str, *value_types: type) -> list[Any]:
        """Return the value of `keyword` in each part where it has one of `value_types`."""
        values = [
            value
            for part in self.parts
            if (value := self.get_value(part, keyword, *value_types)) is not None
        ]
        self._document.add_cost(
            sum(10 * len(value) for value in values if isinstance(value, (list, dict)))
        )
        return values

    def get_value(self, part: dict[str, Any], keyword: str, *value_types: type) -> Any:
        """Return the value of `keyword` in `part`. If it is malformed, mark it as unenforced."""
        value = part.get(keyword)
        if value is None or (self._is_ref_only(part) and keyword != "$ref"):
            return None
        if type(value) in value_types and (
            type(value) not in NUMBER or abs(value) <= sys.float_info.max
        ):
            return value
        self.unenforced.add(keyword)
        return None

    def mark_unenforced(self, *keywords: str) -> None:
        """Mark those of `keywords` that occur in any part as not enforced."""
        self.unenforced.update(
            keyword for keyword in keywords for part in self.parts if part.get(keyword) is not None
        )

    def get_size_bounds(self, suffix: str) -> tuple[int, int | None]:
        """Return the bounds from `min<suffix>` and `max<suffix>`, or none if they conflict."""
        minimum = max([0, *map(math.ceil, self.get_values(f"min{suffix}", *NUMBER))])
        maximum = min(map(math.floor, self.get_values(f"max{suffix}", *NUMBER)), default=None)
        if maximum is not None and minimum > maximum:
            self.mark_unenforced(f"min{suffix}", f"max{suffix}")
            return 0, None
        return minimum, maximum

    @property
    def types(self) -> set[str]:
        """The allowed types. They include `integer` whenever they include `number`."""
        allowed = set(TYPES)
        for declared in self.get_values("type", str, list):
            names = [declared] if isinstance(declared, str) else declared
            if names and all(name in TYPES for name in names):
                allowed &= {*names, "integer"} if "number" in names else set(names)
            else:
                self.unenforced.add("type")
        return allowed

    @property
    def has_nullable_type(self) -> bool:
        """Whether `type` lists null. Some dialects then allow null although `enum` lacks it."""
        is_listed = any("null" in names for names in self.get_values("type", str, list))
        return is_listed and "null" in self.types

    @property
    def constants(self) -> list[Any] | None:
        """The values that `enum` and `const` allow, or None if neither keyword is present."""
        value_lists = self.get_values("enum", list)
        value_lists += [
            [part["const"]]
            for part in self.parts
            if "const" in part and not self._is_ref_only(part)
        ]
        if not value_lists:
            return None
        first, *others = (
            {self._build_value_key(value): value for value in values} for values in value_lists
        )
        return [value for key, value in first.items() if all(key in other for other in others)]

    @property
    def required(self) -> list[str]:
        names = (name for names in self.get_values("required", list) for name in names)
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    def get_property(self, name: str | None) -> "SchemaConstraints":
        """Return the constraints on the property `name`, or on undeclared properties for None."""
        return self.derive_constraints(self._iter_property_schemas(name))

    def get_item(self, index: int) -> "SchemaConstraints":
        return self.derive_constraints(
            prefix_schemas[index] if index < len(prefix_schemas) else rest_schema
            for prefix_schemas, rest_schema in self.iter_item_schemas()
        )

    def iter_item_schemas(self) -> Iterator[tuple[list[Any], Any]]:
        """Yield, for each part, the schemas of an array's prefix items and of the other items."""
        for part in self.parts:
            items = self.get_value(part, "items", dict, bool, list)
            if isinstance(items, list):  # before draft 2020-12
                yield items, part.get("additionalItems")
            else:
                yield self.get_value(part, "prefixItems", list) or [], items

    def is_disjoint_from(self, other: "SchemaConstraints") -> bool:
        """Return True if a simple comparison proves that no value satisfies both constraints."""
        if self._has_disjoint_values(other):
            return True
        return self.types & other.types == {"object"} and any(
            self.get_property(name)._has_disjoint_values(other.get_property(name))
            for name in self.required + other.required
        )

    def _has_disjoint_values(self, other: "SchemaConstraints") -> bool:
        combined = self.derive_constraints(self.parts + other.parts)
        return (
            self.is_forbidden
            or other.is_forbidden
            or not combined.types
            or combined.constants == []
        )

    def _build_value_key(self, value: Any) -> Hashable:
        """Return a key that equal JSON values share: 1 equals 1.0, but does not equal true."""
        self._document.add_cost(10)
        if isinstance(value, dict):
            return frozenset((key, self._build_value_key(item)) for key, item in value.items())
        if isinstance(value, list):
            return "array", *map(self._build_value_key, value)
        return isinstance(value, bool), value

    def _iter_property_schemas(self, name: str | None) -> Iterator[Any]:
        declarations, additional_schemas = self._property_index
        return iter((additional_schemas | declarations.get(name, {})).values())

    @functools.cached_property
    def _property_index(self) -> tuple[dict[str | None, dict[int, Any]], dict[int, Any]]:
        """The schemas of each declared property, and of undeclared ones, by index in `parts`."""
        declarations: dict[str | None, dict[int, Any]] = {}
        additional_schemas = {}
        for index, part in enumerate(self.parts):
            properties = self.get_value(part, "properties", dict) or {}
            self._document.add_cost(len(properties))
            for name, schema in properties.items():
                declarations.setdefault(name, {})[index] = schema
            additional = self.get_value(part, "additionalProperties", dict, bool)
            if additional not in (None, True) and not part.get("patternProperties"):
                additional_schemas[index] = additional
        return declarations, additional_schemas

    def _get_included_schemas(self, schema: dict[str, Any]) -> list[Any]:
        included: list[Any] = self.get_value(schema, "allOf", list) or []
        if self.get_value(schema, "$ref", str) is None:
            return included
        target = self._document.references.resolve_reference(schema)
        if not isinstance(target, (dict, bool)):
            self.unenforced.add("$ref")
        return [target, *included]
