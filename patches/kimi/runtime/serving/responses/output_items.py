"""Convert parser deltas to /v1/responses output items and their streaming events."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from openai.types import responses as api

from kpatch.api.hooks.declared import exists, real

from ...parsing.parts import ParserDelta
from ...surface.apis import build_items
from ..protocol import build_function_calls
from .custom_input import CustomInputDecoder

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class OutputItemBuilder:
    """Call `add_delta` for each delta, then `close_item`. `completed_items` has the result."""

    def __init__(self, tools: Any) -> None:
        self.completed_items: list[Any] = []
        self._tools = tools
        self._first_delta: ParserDelta | None = None
        self._item: Any = None
        self._texts: list[str] = []
        self._logprobs: list[Any] = []
        self._input_decoder = CustomInputDecoder()

    @property
    def is_in_call(self) -> bool:
        return self._first_delta is not None and self._first_delta.kind == "call"

    def add_delta(self, delta: ParserDelta, logprobs: Sequence[Any] = ()) -> Iterator[Any]:
        """Yield the events for `delta`, and start a new item if it has a new kind or call id."""
        if not self.continues_item(delta):
            yield from self.close_item("completed")
            yield from self._open_item(delta)
        if text := self.append_text(delta.text):
            yield from self._build_delta_events(text, logprobs)

    def continues_item(self, delta: ParserDelta) -> bool:
        first_delta = self._first_delta
        return first_delta is not None and first_delta.kind == delta.kind and not delta.id

    def append_text(self, text: str) -> str:
        """Append `text` to the current item, and return the `delta` field of its event."""
        self._texts.append(text)
        is_custom_call = self._item.type == "custom_tool_call"
        return self._input_decoder.decode_delta(text) if is_custom_call else text

    def close_item(self, status: str) -> Iterator[Any]:
        """Complete the current item, if any, with `status`, and yield its final events."""
        if self._first_delta is None:
            return
        text, position = "".join(self._texts), self._build_position_fields()
        item = self._build_item(self._first_delta, self._item.id, text, status)
        if item.type == "reasoning":
            position["content_index"] = 0
            yield api.ResponseReasoningTextDoneEvent(
                type="response.reasoning_text.done", text=text, **position
            )
            yield _build_content_part_event("done", item, position)
        elif item.type == "message":
            position["content_index"] = 0
            logprobs, self._logprobs = self._logprobs, []
            item.content[0].logprobs = logprobs or None
            yield api.ResponseTextDoneEvent(
                type="response.output_text.done",
                text=text,
                logprobs=[entry.model_dump() for entry in logprobs],
                **position,
            )
            yield _build_content_part_event("done", item, position)
        elif item.type == "function_call":
            yield api.ResponseFunctionCallArgumentsDoneEvent(
                type="response.function_call_arguments.done",
                name=item.name,
                arguments=text,
                **position,
            )
        elif item.type == "custom_tool_call":
            yield from _build_custom_input_events(
                self._input_decoder.get_remaining_text(item.input), position
            )
            yield api.ResponseCustomToolCallInputDoneEvent(
                type="response.custom_tool_call_input.done", input=item.input, **position
            )
        yield api.ResponseOutputItemDoneEvent(
            type="response.output_item.done",
            item=item,
            output_index=len(self.completed_items),
            sequence_number=-1,
        )
        self.completed_items.append(item)
        self._first_delta, self._texts, self._input_decoder = None, [], CustomInputDecoder()

    def _open_item(self, delta: ParserDelta) -> Iterator[Any]:
        item = self._build_item(delta, None, "", "in_progress")
        self._first_delta, self._item = delta, item
        yield api.ResponseOutputItemAddedEvent(
            type="response.output_item.added",
            item=item if delta.kind == "call" else item.model_copy(update={"content": []}),
            output_index=len(self.completed_items),
            sequence_number=-1,
        )
        if delta.kind != "call":
            yield _build_content_part_event(
                "added", item, {**self._build_position_fields(), "content_index": 0}
            )

    def _build_delta_events(self, text: str, logprobs: Sequence[Any]) -> Iterator[Any]:
        item_type, position = self._item.type, self._build_position_fields()
        if item_type == "reasoning":
            yield api.ResponseReasoningTextDeltaEvent(
                type="response.reasoning_text.delta", delta=text, content_index=0, **position
            )
        elif item_type == "message":
            self._logprobs += logprobs
            yield api.ResponseTextDeltaEvent(
                type="response.output_text.delta",
                delta=text,
                content_index=0,
                logprobs=[entry.model_dump() for entry in logprobs],
                **position,
            )
        elif item_type == "function_call":
            yield api.ResponseFunctionCallArgumentsDeltaEvent(
                type="response.function_call_arguments.delta", delta=text, **position
            )
        elif item_type == "custom_tool_call":
            yield from _build_custom_input_events(text, position)

    def _build_position_fields(self) -> dict[str, Any]:
        return {
            "item_id": self._item.id,
            "output_index": len(self.completed_items),
            "sequence_number": -1,
        }

    def _build_item(
        self, first_delta: ParserDelta, item_id: str | None, text: str, status: str
    ) -> Any:
        fields = {
            "id": item_id or f"{_ID_PREFIXES[first_delta.kind]}_{uuid.uuid4().hex}",
            "status": status,
        }
        if first_delta.kind == "reasoning":
            content: dict[str, Any] = {"type": "reasoning_text", "text": text}
            return api.ResponseReasoningItem(
                type="reasoning", summary=[], content=[content], **fields
            )
        if first_delta.kind == "content":
            content = {"type": "output_text", "text": text, "annotations": []}
            return api.ResponseOutputMessage(
                type="message", role="assistant", content=[content], **fields
            )
        if not exists(build_items):
            return api.ResponseFunctionToolCall(
                type="function_call",
                call_id=first_delta.id,
                name=first_delta.name,
                arguments=text,
                **fields,
            )
        calls = build_function_calls(
            [ParserDelta("call", text, id=first_delta.id, name=first_delta.name)]
        )
        (item,) = real(build_items)(None, None, calls, tools=self._tools)
        return item.model_copy(update={"id": item_id or item.id, "status": status})


def _build_custom_input_events(text: str, position: dict[str, Any]) -> Iterator[Any]:
    if text:
        yield api.ResponseCustomToolCallInputDeltaEvent(
            type="response.custom_tool_call_input.delta", delta=text, **position
        )


def _build_content_part_event(stage: str, item: Any, position: dict[str, Any]) -> Any:
    """Build a `response.content_part.*` event. `stage` is "added" or "done".

    Reasoning items also use these events, because vLLM's `response.reasoning_part.*` events are not
    part of the API.
    """
    event_classes = {
        "added": api.ResponseContentPartAddedEvent,
        "done": api.ResponseContentPartDoneEvent,
    }
    part = item.content[0].model_dump()
    return event_classes[stage](type=f"response.content_part.{stage}", part=part, **position)
