"""Builders for K2 model output, request parts and expected responses."""

from collections.abc import Iterable
from typing import Any

APIS = ("chat", "responses", "messages")
ALL_TOKENS = 10**9  # A step size that emits the complete output in one step.
EOS = "<|im_end|>"
MARKER_ABBREVIATIONS = {
    "[S]": "<|tool_calls_section_begin|>",
    "[/S]": "<|tool_calls_section_end|>",
    "[C]": "<|tool_call_begin|>",
    "[A]": "<|tool_call_argument_begin|>",
    "[/C]": "<|tool_call_end|>",
}

Json = dict[str, Any]


def expand_markers(text: str) -> str:
    """Replace each abbreviation in `text`, such as `[C]`, with its K2 marker."""
    for abbreviation, marker in MARKER_ABBREVIATIONS.items():
        text = text.replace(abbreviation, marker)
    return text


def build_user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def build_tool(name: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def build_expected_response(
    reasoning: str | None = None,
    content: str | None = None,
    calls: Iterable[tuple[str, Any]] = (),
    finish_reason: str | None = None,
) -> Json:
    """Return the normalized response that a client should receive.

    `calls` has (id, arguments) pairs. Each id must be in Kimi's format, which includes the tool
    name.
    """
    named_calls = [
        (call_id, call_id.removeprefix("functions.").rpartition(":")[0], arguments)
        for call_id, arguments in calls
    ]
    return build_normalized_response(
        reasoning, content, named_calls, finish_reason or ("tool_calls" if named_calls else "stop")
    )


def build_normalized_response(
    reasoning: str | None,
    content: str | None,
    calls: Iterable[tuple[str, str, Any]],
    finish_reason: str,
) -> Json:
    """Return a response in the format that is common to all APIs. It uses the chat API's terms."""
    return {
        "reasoning": reasoning or None,
        "content": content or None,
        "tool_calls": [
            {"id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls
        ],
        "finish_reason": finish_reason,
    }
