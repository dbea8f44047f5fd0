"""Parse a replay file: JSON lines from a server's incident log, or written manually."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kpatch.checks.json_lines import read_json_lines
from kpatch.errors import KpatchError

ReplayInput = dict[str, Any]
_FORMAT_HINT = 'Each line is a JSON object, such as {"output": "Hm.</think>Hi", "tools": []}.'
_Validator = Callable[[Any], bool]


def _make_type_validator(expected_type: Any) -> _Validator:
    return lambda value: isinstance(value, expected_type)


def _make_list_validator(is_valid_item: _Validator) -> _Validator:
    return lambda value: isinstance(value, list) and all(map(is_valid_item, value))


def _make_enum_rule(*choices: str) -> tuple[_Validator, str]:
    return choices.__contains__, f"one of {', '.join(choices)}"


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_tool(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else {"name": tool}
    return isinstance(function, dict) and isinstance(function.get("name"), str)


_PARSER_KEYS = ("reasoning_parser", "tool_parser")
_BOOLEAN_KEYS = ("stream", "parallel_tool_calls", "include_reasoning", "structured", "flush")
_KEY_RULES: dict[str, tuple[_Validator, str]] = {
    "output": (_make_type_validator(str), "a string"),
    "tools": (_make_list_validator(_is_tool), "a list of tools, each with a name"),
    "tool_choice": (_make_type_validator(str | dict), "a string or an object"),
    "api": _make_enum_rule("chat", "responses", "messages"),
    "start": _make_enum_rule("reasoning", "content", "either"),
    "finish_reason": _make_enum_rule("stop", "length", "repetition", "abort", "error"),
    "step": (_is_count, "a number of tokens"),
    "stop": (
        lambda value: (
            isinstance(value, str) or _make_list_validator(_make_type_validator(str))(value)
        ),
        "a list of strings",
    ),
    "earlier_ids": (_make_list_validator(_make_type_validator(str)), "a list of ids"),
    **dict.fromkeys(
        ("literal", "token_ids"),
        (_make_list_validator(_is_count), "a list of non-negative integers"),
    ),
    **dict.fromkeys(("id", *_PARSER_KEYS), (_make_type_validator(str), "a string")),
    **dict.fromkeys(_BOOLEAN_KEYS, (_make_type_validator(bool), "true or false")),
}


def read_replay_inputs(path: Path, id_filter: str | None) -> dict[int, ReplayInput]:
    """Return the inputs by line number, filtered by `id_filter`. Blank lines are skipped."""
    inputs = read_json_lines(path, _validate_input, _FORMAT_HINT)
    if id_filter is not None:
        inputs = {
            line_number: replay_input
            for line_number, replay_input in inputs.items()
            if id_filter in replay_input.get("id", "")
        }
        if not inputs:
            raise KpatchError(
                f"No line of {path} has the id {id_filter!r}.",
                hint="Only repaired responses and those with an invalid call are stored. Older "
                f"ones may be in {path}.1.",
            )
    if not inputs:
        raise KpatchError(f"{path} contains no response.", hint=_FORMAT_HINT)
    return inputs


def _validate_input(value: ReplayInput) -> ReplayInput:
    fields = {key: item for key, item in value.items() if item is not None}
    if "output" not in fields:
        raise ValueError("the key `output` is missing")
    for key, (is_valid, expected) in _KEY_RULES.items():
        if key in fields and not is_valid(fields[key]):
            raise ValueError(f"`{key}` must be {expected}")
    fields["output"].encode()  # Reject lone surrogates, which a model cannot generate.
    # For the parser keys, null means that the server had no such parser.
    return fields | {key: None for key in _PARSER_KEYS if key in value and key not in fields}
