"""An ASGI client that needs no socket, and parsers for each API's responses and streams."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any

from .builders import Json, build_normalized_response

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
FINISH_REASON_BY_STOP_REASON = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}


async def send_asgi_request(app: Any, path: str, body: Json | None = None) -> tuple[int, str]:
    """POST `body` to `path`, or GET `path` if there is no body. Return the status and the text."""
    request_queue: asyncio.Queue[Json] = asyncio.Queue()
    request_queue.put_nowait(
        {"type": "http.request", "body": json.dumps(body).encode() if body else b""}
    )
    response_messages: list[Json] = []

    async def collect_message(message: Json) -> None:
        response_messages.append(message)

    scope = {
        "type": "http",
        "method": "POST" if body else "GET",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json"), (b"host", b"127.0.0.1")],
    }
    await app(scope, request_queue.get, collect_message)
    return response_messages[0]["status"], b"".join(
        message.get("body", b"") for message in response_messages
    ).decode()


def parse_events(stream: str) -> list[Json]:
    """Parse the server-sent events in `stream`. Raise AssertionError for an error event."""
    lines = (line.removeprefix("data: ") for line in stream.split("\n") if line[:6] == "data: ")
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    for event in events:
        if event.get("error"):
            raise AssertionError(f"the stream contains an error event: {event['error']}")
    return events


def normalize_response(api: str, body: Json) -> Json:
    """Convert the response `body` of the API `api` to the format that is common to all APIs.

    Tool call arguments are an object for /v1/messages, and a string for the other APIs.
    """
    if api == "chat":
        choice = body["choices"][0]
        message, finish_reason = choice["message"], choice["finish_reason"]
        calls = [
            (call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls") or ()
        ]
        return build_normalized_response(
            message.get("reasoning"), message.get("content"), calls, finish_reason
        )
    if api == "responses":
        reasoning, content = (
            "".join(
                part["text"]
                for item in _filter_by_type(kind, body["output"])
                for part in item["content"]
            )
            for kind in ("reasoning", "message")
        )
        items = _filter_by_type("function_call", body["output"])
        calls = [(item["call_id"], item["name"], item["arguments"]) for item in items]
        finish_reason = (
            "length" if body["status"] == "incomplete" else "tool_calls" if calls else "stop"
        )
        return build_normalized_response(reasoning, content, calls, finish_reason)
    reasoning, content = (
        "".join(block[kind] for block in _filter_by_type(kind, body["content"]))
        for kind in ("thinking", "text")
    )
    tool_uses = _filter_by_type("tool_use", body["content"])
    calls = [
        (to_chat_call_id(tool_use["id"], tool_use["name"]), tool_use["name"], tool_use["input"])
        for tool_use in tool_uses
    ]
    return build_normalized_response(
        reasoning, content, calls, FINISH_REASON_BY_STOP_REASON[body["stop_reason"]]
    )


def to_chat_call_id(call_id: str, name: str) -> str:
    """Return the chat API's form of `call_id`. /v1/messages replaces punctuation with `_`."""
    kimi_id = f"functions.{name}:{call_id.rpartition('_')[2]}"
    return kimi_id if re.sub("[^A-Za-z0-9_-]", "_", kimi_id) == call_id else call_id


def assemble_response(api: str, events: list[Json]) -> Json:
    """Build the body of a non-streaming response from the `events` of a stream."""
    assemblers: dict[str, Callable[[list[Json]], Json]] = {
        "chat": _assemble_chat,
        "responses": _assemble_responses,
        "messages": _assemble_messages,
    }
    return assemblers[api](events)


def _assemble_chat(chunks: list[Json]) -> Json:
    message: Json = {"reasoning": "", "content": "", "tool_calls": []}
    finish_reason = None
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        finish_reason = choice.get("finish_reason") or finish_reason
        for kind in ("reasoning", "content"):
            message[kind] += choice["delta"].get(kind) or ""
        for call in choice["delta"].get("tool_calls") or ():
            if call["index"] == len(message["tool_calls"]):
                function = {"name": call["function"]["name"], "arguments": ""}
                message["tool_calls"].append({"id": call["id"], "function": function})
            function = message["tool_calls"][call["index"]]["function"]
            function["arguments"] += call["function"].get("arguments") or ""
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


def _assemble_responses(events: list[Json]) -> Json:
    items: list[Json] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            items.append({**event["item"], "content": [], "arguments": ""})
        elif event["type"] == "response.function_call_arguments.delta":
            items[event["output_index"]]["arguments"] += event["delta"]
        elif event["type"].endswith("_text.delta"):
            items[event["output_index"]]["content"].append({"text": event["delta"]})
    return {**events[-1]["response"], "output": items}


def _assemble_messages(events: list[Json]) -> Json:
    blocks = [
        dict(event["content_block"]) for event in _filter_by_type("content_block_start", events)
    ]
    for event in _filter_by_type("content_block_delta", events):
        block = blocks[event["index"]]
        for key in {"thinking", "text", "partial_json"}.intersection(event["delta"]):
            block[key] = block.get(key, "") + event["delta"][key]
    for block in _filter_by_type("tool_use", blocks):
        text = block.pop("partial_json", "")
        try:
            block["input"] = json.loads(text or "{}")
        except ValueError:
            block["input"] = text
    return {"content": blocks, **_filter_by_type("message_delta", events)[-1]["delta"]}


def _filter_by_type(type_name: str, objects: list[Json]) -> list[Json]:
    return [item for item in objects if item["type"] == type_name]
