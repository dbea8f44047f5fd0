"""Validation of the event order and the fields that each API's official clients require."""

from collections.abc import Iterator

from ..harness.asgi_client import assemble_response, normalize_response
from ..harness.builders import Json


def find_stream_errors(api: str, events: list[Json]) -> Iterator[str]:
    """Yield a message for each protocol violation in `events`, a stream of the API `api`."""
    return {
        "chat": _find_chat_errors,
        "responses": _find_responses_errors,
        "messages": _find_messages_errors,
    }[api](events)


def _find_chat_errors(chunks: list[Json]) -> Iterator[str]:
    call_count, has_finished = 0, False
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        if has_finished:
            yield "a chunk follows the finish reason"
        has_finished = bool(choice.get("finish_reason"))
        for call in choice["delta"].get("tool_calls") or ():
            header_fields = [call.get("id"), call.get("type"), call["function"].get("name")]
            if call["index"] == call_count and all(header_fields):
                call_count += 1
            elif call["index"] >= call_count or any(header_fields):
                yield "a tool call's id, type and name must be in its first chunk only"
    if not has_finished:
        yield "no chunk has a finish reason"


def _find_responses_errors(events: list[Json]) -> Iterator[str]:
    event_types, final_response = (
        [event["type"] for event in events],
        events[-1].get("response", {}),
    )
    if event_types[0] != "response.created":
        yield f"the first event is {event_types[0]}, expected response.created"
    status = final_response.get("status")
    if event_types[-1] != f"response.{status}":
        yield f"the last event is {event_types[-1]}, but the response status is {status}"
    if any(event_type.startswith("response.reasoning_part.") for event_type in event_types):
        yield "the stream has response.reasoning_part events, which openai's Node client rejects"
    sequence_numbers = [event["sequence_number"] for event in events]
    if sequence_numbers != sorted(set(sequence_numbers)):
        yield "sequence_number does not increase with each event"
    indexed_events = [
        (event["type"], event["output_index"]) for event in events if "output_index" in event
    ]
    yield from _find_nesting_errors(
        indexed_events, "response.output_item.added", "response.output_item.done"
    )
    if normalize_response(
        "responses", assemble_response("responses", events)
    ) != normalize_response("responses", final_response):
        yield "the concatenated deltas differ from the response in the last event"


def _find_messages_errors(events: list[Json]) -> Iterator[str]:
    start = events[0].get("message", {})
    if (start.get("type"), start.get("role")) != ("message", "assistant"):
        yield "message_start does not have the type 'message' and the role 'assistant'"
    if [event["type"] for event in events[-2:]] != ["message_delta", "message_stop"]:
        yield "the stream does not end with message_delta and message_stop"
    if any(
        event["content_block"]["type"] == "thinking" and "signature" not in event["content_block"]
        for event in events
        if event["type"] == "content_block_start"
    ):
        yield "a thinking block has no signature"
    indexed_events = [(event["type"], event["index"]) for event in events if "index" in event]
    yield from _find_nesting_errors(indexed_events, "content_block_start", "content_block_stop")


def _find_nesting_errors(
    indexed_events: list[tuple[str, int]], start_type: str, end_type: str
) -> Iterator[str]:
    """Yield the errors in the nesting of parts. `indexed_events` has (type, part index) pairs.

    Parts must be numbered from 0. Each must start before its other events, and must end.
    """
    part_count, open_indexes = 0, set()
    for event_type, index in indexed_events:
        if event_type == start_type and index == part_count:
            part_count += 1
            open_indexes.add(index)
        elif event_type == start_type or index not in open_indexes:
            yield f"the {event_type} event for part {index} is out of order"
        elif event_type == end_type:
            open_indexes.remove(index)
    if open_indexes:
        yield f"part {min(open_indexes)} has no {end_type} event"
