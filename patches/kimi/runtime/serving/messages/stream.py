"""Streaming /v1/messages responses: correct the events of vLLM's converter."""

import functools
import json
from collections.abc import AsyncIterator
from typing import Any

from ...parsing.parts import DeltaKind
from ...request_context import RequestContext, StreamState
from ..protocol import edit_sse_event
from .tool_use import update_tool_use_event

_STOP_REASONS = {
    "turn": "end_turn",
    "calls": "tool_use",
    "stop-string": "stop_sequence",
    "limit": "max_tokens",
}
_CORRECTED_EVENTS = tuple(
    f"event: {name}\n" for name in ("message_start", "content_block_start", "message_delta")
)
_FINAL_EVENTS = ("event: message_delta\n", "event: error\n")
_DELTA_FIELDS = {
    "reasoning": '"type":"thinking_delta","thinking":',
    "content": '"type":"text_delta","text":',
    "call": '"type":"input_json_delta","partial_json":',
}


async def wrap_stream(events: AsyncIterator[str], context: RequestContext) -> AsyncIterator[str]:
    """Yield the corrected `events`, and end with an error event if the engine failed."""
    async for text in events:
        if text.startswith(_FINAL_EVENTS) and (message := get_engine_error(context.stream_state)):
            error = {"type": "error", "error": {"type": "api_error", "message": message}}
            yield f"event: error\ndata: {json.dumps(error)}\n\n"
            return
        if text.startswith(_CORRECTED_EVENTS):
            text = edit_sse_event(text, functools.partial(_correct_event, context))
        yield text


def build_delta_fragments(kind: DeltaKind, block_event: str) -> list[str]:
    """Return a delta event of the block of `block_event`, as fragments that a JSON string joins."""
    index = block_event.rpartition('"index":')[2].partition("}")[0].partition(",")[0]
    prefix = 'event: content_block_delta\ndata: {"type":"content_block_delta","delta":{'
    return [prefix + _DELTA_FIELDS[kind], f'}},"index":{index}}}\n\n']


def build_stop_fields(state: StreamState) -> dict[str, Any]:
    """Return `stop_reason` and `stop_sequence`, or no fields if vLLM's values must stay."""
    if not state.choice_ends or (end := state.choice_ends[0]).kind == "failed":
        return {}
    # Anthropic's SDKs complete open JSON, and would run that call without its last argument.
    stop_reason = "end_turn" if end.has_incomplete_json else _STOP_REASONS[end.kind]
    return {"stop_reason": stop_reason, "stop_sequence": end.stop_string}


def get_engine_error(state: StreamState) -> str:
    """Return the message for a response that the engine aborted or failed, or else ""."""
    return state.choice_ends[0].error_message if state.choice_ends else ""


def _correct_event(context: RequestContext, event: dict[str, Any]) -> None:
    if event["type"] == "message_start":
        event["message"].update(type="message", role="assistant")
    elif event["type"] == "message_delta":
        event["delta"].update(build_stop_fields(context.stream_state))
    elif (block := event["content_block"])["type"] == "thinking":
        block.setdefault("signature", "")  # a later delta has the value
    elif block["type"] == "tool_use":
        update_tool_use_event(event, context.options)
