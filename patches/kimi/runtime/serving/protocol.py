"""Convert parser deltas to vLLM's protocol objects, and edit server-sent events."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from kpatch.api.hooks.declared import real

from ..parsing.parts import ParserDelta, merge_deltas
from ..surface import apis


def build_empty_delta() -> apis.DeltaMessage:
    return _create_delta_message()


def build_delta(parser_delta: ParserDelta) -> apis.DeltaMessage:
    if parser_delta.kind == "call":
        return _create_delta_message(tool_calls=[_build_tool_call_delta(parser_delta)])
    return _create_delta_message(**{parser_delta.kind: parser_delta.text})


def build_merged_delta(parser_deltas: list[ParserDelta]) -> apis.DeltaMessage | None:
    """Return one `DeltaMessage` for all `parser_deltas` of a step, or None if there are none."""
    if len(parser_deltas) < 2:
        return build_delta(parser_deltas[0]) if parser_deltas else None
    fields: dict[str, Any] = {}
    for parser_delta in merge_deltas(
        sorted(parser_deltas, key=lambda parser_delta: parser_delta.kind)
    ):
        if parser_delta.kind == "call":
            fields.setdefault("tool_calls", []).append(_build_tool_call_delta(parser_delta))
        else:
            fields[parser_delta.kind] = parser_delta.text
    return _create_delta_message(**fields)


def build_function_calls(parser_deltas: Iterable[ParserDelta]) -> list[apis.FunctionCall]:
    """Return the calls in `parser_deltas`, which are the merged deltas of a complete response."""
    call_class = real(apis.FunctionCall)
    return [
        call_class(id=delta.id, name=delta.name, arguments=delta.text)
        for delta in parser_deltas
        if delta.kind == "call"
    ]


def build_tool_calls(parser_deltas: Iterable[ParserDelta]) -> list[apis.ToolCall]:
    return [
        real(apis.ToolCall)(id=call.id, function=call)
        for call in build_function_calls(parser_deltas)
    ]


def edit_sse_event(text: str, edit: Callable[[dict[str, Any]], None]) -> str:
    """Return the server-sent event `text` after `edit` has modified its JSON data in place."""
    prefix, _, data = text.partition("data: ")
    edit(event := json.loads(data))
    return f"{prefix}data: {json.dumps(event, ensure_ascii=False, separators=(',', ':'))}\n\n"


def add_fields(model: apis.Model, **fields: Any) -> None:
    """Set `fields` on `model`. vLLM's models accept fields that they do not declare."""
    for name, value in fields.items():
        setattr(model, name, value)


def _create_delta_message(**fields: Any) -> apis.DeltaMessage:
    if "reasoning" in fields:  # Moonshot's clients read only `reasoning_content`
        fields["reasoning_content"] = fields["reasoning"]
    delta: apis.DeltaMessage = real(apis.DeltaMessage)(**fields)
    return delta


def _build_tool_call_delta(parser_delta: ParserDelta) -> Any:
    call_class, function_class = real(apis.DeltaToolCall), real(apis.DeltaFunctionCall)
    if not parser_delta.id:
        return call_class(
            index=parser_delta.index, function=function_class(arguments=parser_delta.text)
        )
    function_delta = function_class(name=parser_delta.name, arguments=parser_delta.text)
    return call_class(
        id=parser_delta.id, type="function", index=parser_delta.index, function=function_delta
    )
