"""Decide which requests are constrained, and how strictly. This module does not import vLLM."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from kpatch.env_flags import is_env_enabled

from .pruning import prune_schema
from .tag import ToolConstraint

ENVIRONMENT_VARIABLE = "KPATCH_STRICT_TOOLS"
ANY_OBJECT = {"type": "object"}


class StrictLevel(enum.IntEnum):
    """What is enforced under `tool_choice="auto"`.

    The first three members are the levels of vLLM's --tool-strict-level.
    """

    AUTO = 0  # nothing, unless a tool is strict
    FUNCTION = 1  # names, and the arguments of strict tools
    PARAMETER = 2  # names, and the arguments of all tools
    # Set by KPATCH_STRICT_TOOLS: names, keys, JSON types, `enum` and `const`. Bounds and `integer`
    # are not enforced: the mask would end `150` after `15` under `maximum: 100`, and turn `1.5`
    # into `1.0`.
    ENVIRONMENT = 3


def get_environment_level() -> StrictLevel:
    """Return the level that KPATCH_STRICT_TOOLS selects."""
    is_enabled = is_env_enabled(ENVIRONMENT_VARIABLE, default=False)
    return StrictLevel.ENVIRONMENT if is_enabled else StrictLevel.AUTO


def is_enforcement_disabled() -> bool:
    """Return whether vLLM's variable disables constraints. It applies to older releases too."""
    return not is_env_enabled("VLLM_ENFORCE_STRICT_TOOL_CALLING", default=True)


def build_tool_constraint(
    functions: Sequence[Mapping[str, Any]],
    choice: str | Mapping[str, Any] | None,
    level: StrictLevel,
    *,
    allows_parallel_calls: bool,
    has_format: bool,
) -> ToolConstraint | None:
    """Return the constraint for the tools, or None to leave the request to vLLM.

    `choice` is the `tool_choice` of a chat or a Responses request.
    """
    tools = {function["name"]: function for function in functions if function.get("name")}
    is_named = False
    if isinstance(choice, Mapping):
        is_named = choice.get("type") != "allowed_tools"
        names = map(_get_tool_name, [choice] if is_named else choice["tools"])
        allowed_names = {name for name in names if isinstance(name, str)}
        tools = {name: tool for name, tool in tools.items() if name in allowed_names}
        choice = "required" if is_named else choice["mode"]
    is_forced = choice == "required"
    strict_names = {name for name, tool in tools.items() if tool.get("strict") is True}
    # With a response format, the tools need a constraint, or the format would mask every call.
    if choice == "none" or not tools or not (is_forced or strict_names or has_format or level):
        return None
    schemas = {}
    for name, tool in tools.items():
        is_strict = is_forced or name in strict_names or level == StrictLevel.PARAMETER
        schema = tool.get("parameters") if is_strict or level == StrictLevel.ENVIRONMENT else None
        schemas[name] = (
            prune_schema(schema, keep_bounds=is_strict, keep_integers=is_strict) or ANY_OBJECT
        )
    return ToolConstraint(schemas, is_forced, is_named or not allows_parallel_calls)


def _get_tool_name(choice: Mapping[str, Any]) -> Any:
    function = choice.get("function")
    return (function if isinstance(function, Mapping) else choice).get("name")
