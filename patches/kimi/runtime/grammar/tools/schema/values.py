"""Build the grammar of a tool's arguments from its JSON schema."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .characters import build_string_literal
from .constraints import NUMBER, SchemaConstraints, SchemaDocument
from .numbers import NumberRange, build_number_enum, build_number_terminal
from .objects import build_object_alternative
from .rules import AddCost, Alternative, RuleSet, join_alternatives
from .strings import build_string_terminal

_OBJECT_SCHEMA = {"type": "object"}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_MAX_ITEMS = 100_000  # no response is long enough to reach a higher bound
_MAX_COMPARED_BRANCHES = 40  # the number of `oneOf` branches that are compared in pairs
_UNSATISFIABLE = "a part that no value fits"

# The `anyOf`, `oneOf` and `enum` keywords for which a branch is already selected.
ResolvedChoices = frozenset[tuple[int, str]]
_ENUM_CHOICE = (0, "enum")


class ArgumentGrammar(NamedTuple):
    lark: str
    unenforced: tuple[str, ...]


def build_argument_grammar(schema: Any, add_cost: AddCost = lambda _: None) -> ArgumentGrammar:
    """Convert `schema` to a Lark grammar, and list what the grammar does not enforce."""
    document, rules = SchemaDocument(schema, add_cost), RuleSet(add_cost)
    constraints = SchemaConstraints([document.root, _OBJECT_SCHEMA], document)
    start = f"BLANK? {_ValueRuleBuilder(rules).get_rule(constraints)} BLANK?"
    if not (constraints.required or any(map(_can_reject_empty_object, constraints.parts))):
        start += " | BLANK?"  # the tool parser reads empty arguments as `{}`
    lark, is_relaxed = rules.render_grammar(start)
    return ArgumentGrammar(
        lark, tuple(sorted(document.unenforced | ({_UNSATISFIABLE} if is_relaxed else set())))
    )


def _can_reject_empty_object(part: dict[str, Any]) -> bool:
    return not part.keys().isdisjoint(("anyOf", "oneOf", "enum", "const", "minProperties"))


def _is_root(constraints: SchemaConstraints) -> bool:
    """Return whether `constraints` applies to the arguments object itself."""
    return id(_OBJECT_SCHEMA) in constraints.key[0]


class _ValueRuleBuilder:
    """Adds the rule for each value of a schema to `rules`."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._constant_schemas: dict[int, dict[str, Any]] = {}

    def get_rule(
        self, constraints: SchemaConstraints, resolved: ResolvedChoices = frozenset()
    ) -> str:
        return self._rules.add_value_rule(
            (constraints.key, resolved),
            lambda: self._iter_alternatives(constraints, resolved),
            lambda: self._get_fallback_rule(constraints),
        )

    def _get_fallback_rule(self, constraints: SchemaConstraints) -> str:
        return self.get_rule(
            constraints.derive_constraints([_OBJECT_SCHEMA] * _is_root(constraints))
        )

    def _iter_alternatives(
        self, constraints: SchemaConstraints, resolved: ResolvedChoices
    ) -> Iterator[Alternative]:
        if constraints.is_forbidden:
            return
        if _ENUM_CHOICE not in resolved and _should_add_null(constraints):
            yield Alternative('"null"')
        for part, keyword in itertools.product(constraints.parts, ("anyOf", "oneOf")):
            if (id(part), keyword) not in resolved and (
                branch_schemas := constraints.get_value(part, keyword, list)
            ):
                yield from self._iter_branch_alternatives(
                    constraints, keyword, branch_schemas, resolved | {(id(part), keyword)}
                )
                return
        constraints.mark_unenforced("not", "if", "$dynamicRef", "$recursiveRef")
        constants = None if _ENUM_CHOICE in resolved else constraints.constants
        if constants is None:
            yield from self._iter_type_alternatives(constraints)
        else:
            values = _filter_valid_values(constants, constraints)
            # If no listed value is valid, the schema is relaxed instead of forcing null.
            if values and constraints.has_nullable_type:
                values.append(None)
            yield from self._iter_constant_alternatives(constraints, values, resolved)

    def _iter_branch_alternatives(
        self,
        constraints: SchemaConstraints,
        keyword: str,
        branch_schemas: list[Any],
        resolved: ResolvedChoices,
    ) -> Iterator[Alternative]:
        branches = [
            constraints.derive_constraints([*constraints.parts, schema])
            for schema in branch_schemas
        ]
        if keyword == "oneOf" and not _is_mutually_exclusive(branches):
            constraints.unenforced.add(keyword)
        pairs = zip(branch_schemas, branches, strict=True)
        for schema, branch in {pair[1].key: pair for pair in pairs}.values():
            # A branch that only conflicts with the enclosing keywords is not a schema error, so it
            # is omitted instead of relaxed.
            if _is_unsatisfiable(branch) and _is_unsatisfiable(
                constraints.derive_constraints([schema])
            ):
                constraints.unenforced.add(_UNSATISFIABLE)
                yield Alternative(self._get_fallback_rule(constraints))
            else:
                rule = self.get_rule(branch, resolved)
                yield Alternative(rule, (rule,))

    def _iter_type_alternatives(self, constraints: SchemaConstraints) -> Iterator[Alternative]:
        types = constraints.types
        if "object" in types:
            yield build_object_alternative(self._rules, constraints, self.get_rule)
        if "array" in types:
            yield from self._iter_array_alternatives(constraints)
        if "string" in types:
            yield Alternative(build_string_terminal(self._rules, constraints))
        if "integer" in types:
            yield Alternative(
                build_number_terminal(self._rules, constraints, is_integer="number" not in types)
            )
        if "boolean" in types:
            yield from (Alternative('"true"'), Alternative('"false"'))
        if "null" in types:
            yield Alternative('"null"')

    def _iter_array_alternatives(self, constraints: SchemaConstraints) -> Iterator[Alternative]:
        constraints.mark_unenforced("contains", "unevaluatedItems")
        minimum, maximum = constraints.get_size_bounds("Items")
        maximum = _MAX_ITEMS if maximum is None else min(maximum, _MAX_ITEMS)
        if any(constraints.get_values("uniqueItems", bool)) and maximum > 1:
            constraints.unenforced.add("uniqueItems")
        prefix_count = max(
            [1, *(len(prefix_schemas) for prefix_schemas, _ in constraints.iter_item_schemas())]
        )
        items = []  # the last rule also applies to all later items
        for index in range(min(prefix_count + 1, maximum)):
            if (item := constraints.get_item(index)).is_forbidden:
                maximum = index
                break
            items.append(self.get_rule(item))
        if minimum > maximum:
            return
        if not minimum:
            yield Alternative("OPEN_ARRAY CLOSE_ARRAY")
        if not items:
            return
        tail = ""
        if maximum > prefix_count:
            max_count = "" if maximum == _MAX_ITEMS else maximum - prefix_count
            count = f"{{{max(0, minimum - prefix_count)},{max_count}}}"
            tail = f"(COMMA {items[prefix_count]}){count}"
        for index in reversed(range(1, min(prefix_count, maximum))):
            name = self._rules.get_rule_name((constraints, "item", index))
            quantifier = "?" if minimum <= index else ""
            tail = self._rules.define_rule(name, [f"COMMA {items[index]} {tail}"]) + quantifier
        yield Alternative(f"OPEN_ARRAY {items[0]} {tail} CLOSE_ARRAY", tuple(items[:minimum]))

    def _iter_constant_alternatives(
        self, constraints: SchemaConstraints, values: list[Any], resolved: ResolvedChoices
    ) -> Iterator[Alternative]:
        rules = self._rules
        if texts := [
            build_string_literal(rules, value) for value in values if isinstance(value, str)
        ]:
            yield Alternative(rules.add_terminal(join_alternatives(texts)))
        if numbers := [value for value in values if type(value) in (int, float)]:
            is_integer = "number" not in constraints.types or float not in map(type, numbers)
            yield Alternative(build_number_enum(rules, numbers, is_integer=is_integer))
        for value in values:
            if value is None or isinstance(value, bool):
                yield Alternative({None: '"null"', True: '"true"', False: '"false"'}[value])
            elif isinstance(value, (list, dict)):
                constant_schema = self._constant_schemas.setdefault(
                    id(value), _build_constant_schema(value)
                )
                rule = self.get_rule(
                    constraints.derive_constraints([*constraints.parts, constant_schema]),
                    resolved | {_ENUM_CHOICE},
                )
                yield Alternative(rule, (rule,))


def _build_constant_schema(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """Return a schema that allows only `value`."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    members = {"properties": {key: {"const": item} for key, item in value.items()}}
    return {"type": "object", **members, "required": list(value), "additionalProperties": False}


def _is_mutually_exclusive(branches: list[SchemaConstraints]) -> bool:
    pairs = itertools.combinations(branches, 2)
    return len(branches) <= _MAX_COMPARED_BRANCHES and all(
        branch.is_disjoint_from(other) for branch, other in pairs
    )


def _is_unsatisfiable(constraints: SchemaConstraints) -> bool:
    constants = constraints.constants
    return not (
        constraints.types if constants is None else _filter_valid_values(constants, constraints)
    )


def _should_add_null(constraints: SchemaConstraints) -> bool:
    """Return whether `nullable` adds null to the allowed values.

    If no value fits the other keywords and `enum` does not list null, the schema is relaxed
    instead. Otherwise the mask would force null in place of any value.
    """
    if not constraints.is_nullable or _is_root(constraints):
        return False
    return not _is_unsatisfiable(constraints) or None in (constraints.constants or ())


def _filter_valid_values(values: list[Any], constraints: SchemaConstraints) -> list[Any]:
    """Return those of the `enum` or `const` values that satisfy the other constraints."""
    types, bounds = constraints.types, NumberRange.from_constraints(constraints, is_integer=False)
    minimum, maximum = constraints.get_size_bounds("Length")

    if any(isinstance(value, str) for value in values):
        constraints.mark_unenforced("pattern")
    if any(type(value) in NUMBER for value in values):
        constraints.mark_unenforced("multipleOf")

    def is_valid(value: Any) -> bool:
        name = _TYPE_NAMES.get(type(value)) or ("integer" if value % 1 == 0 else "number")
        if name == "string":
            max_length = math.inf if maximum is None else maximum
            return name in types and minimum <= len(value) <= max_length
        if name in ("integer", "number"):
            return name in types and abs(value) < math.inf and bounds.contains_value(value)
        return name in types

    return list(filter(is_valid, values))
