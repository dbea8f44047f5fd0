"""Rules for the JSON objects that a schema allows, with their properties in any order.

llguidance gives a rule a parameter of 64 bits. Each bit records that one property is present.
"""

from collections.abc import Callable

from .characters import build_string_literal
from .constraints import SchemaConstraints
from .rules import Alternative, RuleSet, join_alternatives
from .strings import build_any_string

_MAX_TRACKED_PROPERTIES = 64


def build_object_alternative(
    rules: RuleSet,
    constraints: SchemaConstraints,
    get_value_rule: Callable[[SchemaConstraints], str],
) -> Alternative:
    """Return the alternative for an object. `get_value_rule` gives each property's rule."""
    _mark_unenforced_keywords(constraints)
    required = constraints.required
    declared = [name for names in constraints.get_values("properties", dict) for name in names]
    properties = {
        name: constraints.get_property(name) for name in dict.fromkeys(required + declared)
    }
    keys = {name: build_string_literal(rules, name) for name in properties}
    values = {
        name: get_value_rule(member)
        for index, (name, member) in enumerate(properties.items())
        if index < len(required) or not member.is_forbidden
    }
    members = [f"{keys[name]} COLON {rule}" for name, rule in values.items()]
    tracked, repeatable = members[:_MAX_TRACKED_PROPERTIES], members[_MAX_TRACKED_PROPERTIES:]
    if len(required) > _MAX_TRACKED_PROPERTIES:
        constraints.unenforced.add("required")
    is_complete = (
        f"is_ones([0:{min(len(required), _MAX_TRACKED_PROPERTIES)}])" if required else "true"
    )

    unexpected_member = None
    if not (additional := constraints.get_property(None)).is_forbidden:
        # An undeclared key must differ from all declared keys, or it could overwrite their values.
        key = build_any_string(rules) + (f" & ~{join_alternatives(keys.values())}" if keys else "")
        additional_member = f"{rules.add_terminal(key)} COLON {get_value_rule(additional)}"
        if required and not _has_additional_schema(constraints):
            # This case is rare, and a loop for it after each member would slow down every token.
            unexpected_member = additional_member
        else:
            repeatable.append(additional_member)

    # The parser is slow on deep right recursion, so only the tracked properties are recursive.
    member, tail, untracked = (rules.get_rule_name((constraints, role)) for role in range(3))
    repetition = f" (COMMA {rules.define_rule(untracked, repeatable)})*" if repeatable else ""
    steps = [
        f"{text}{repetition} {tail}::set_bit({bit}) %if bit_clear({bit})"
        for bit, text in enumerate(tracked)
    ]
    if unexpected_member:
        steps.append(f"{unexpected_member}{repetition} {tail}::_")
    alternatives = [] if required else ["CLOSE_OBJECT"]
    if steps:
        rules.define_rule(member, steps, has_parameter=True)
        can_continue = "true" if unexpected_member else f"not(is_ones([0:{len(tracked)}]))"
        endings = [f"COMMA {member}::_ %if {can_continue}", f"CLOSE_OBJECT %if {is_complete}"]
        rules.define_rule(tail, endings, has_parameter=True)
        alternatives.append(f"{member}::0")
    if repeatable:
        alternatives.append(
            f"{untracked}{repetition} " + (f"{tail}::0" if steps else "CLOSE_OBJECT")
        )
    return Alternative(
        f"OPEN_OBJECT {join_alternatives(alternatives)}", tuple(values[name] for name in required)
    )


def _has_additional_schema(constraints: SchemaConstraints) -> bool:
    return any(
        part.get("additionalProperties") is not None or part.get("patternProperties")
        for part in constraints.parts
    )


def _mark_unenforced_keywords(constraints: SchemaConstraints) -> None:
    constraints.mark_unenforced("patternProperties", "unevaluatedProperties", "maxProperties")
    constraints.mark_unenforced("dependencies", "dependentRequired", "dependentSchemas")
    if constraints.get_size_bounds("Properties")[0] > len(constraints.required):
        constraints.unenforced.add("minProperties")
    if any(names != {"type": "string"} for names in constraints.get_values("propertyNames", dict)):
        constraints.unenforced.add("propertyNames")
