"""Infers the tool of a call whose id contains no name from the call's complete arguments."""

from collections.abc import Sequence
from typing import Any

from ..json_scanner import parse_json
from ..tools import Tool
from ..type_coercion import TypeCoercer
from ..validation import TimeBudget, is_valid


def infer_tool_name(arguments: str, tools: Sequence[Tool], budget: TimeBudget) -> str | None:
    """Return the name of the only candidate in `tools` if `arguments` are valid for it, or None.

    The rule is strict, because the client would run a wrongly inferred tool. A tool for which only
    a required argument is missing remains a candidate, because the model may have intended it.
    """
    raw_arguments = parse_json(arguments)
    if not isinstance(raw_arguments, dict):
        return None
    candidates: list[tuple[Tool, Any]] = []
    for tool in tools:
        if tool.schema.allows_additional_keys or raw_arguments.keys() <= tool.schema.keys:
            coerced = parse_json(TypeCoercer(tool.schema).write(arguments))
            if isinstance(coerced, dict) and not _is_excluded_by_enum(tool, coerced):
                candidates.append((tool, coerced))
    if len(candidates) != 1:
        return None
    ((tool, coerced),) = candidates
    return tool.name if is_valid(coerced, tool.parameters, budget) else None


def _is_excluded_by_enum(tool: Tool, arguments: dict[str, Any]) -> bool:
    pairs = ((tool.schema.get_constraint(key), value) for key, value in arguments.items())
    return any(
        constraint.values is not None and not constraint.accepts_value(value)
        for constraint, value in pairs
    )
