"""Conversion of a chat request to an equivalent Responses or Messages request."""

import itertools
import json
from collections.abc import Callable, Iterator

from .builders import Json

THINKING_OFF: dict[str, Json] = {
    "chat": {"reasoning_effort": "none"},
    "responses": {"reasoning": {"effort": "none"}},
    "messages": {"thinking": {"type": "disabled"}},
}


def to_responses_request(body: Json) -> Json:
    """Convert the chat request `body` to a /v1/responses request."""
    body = dict(body)
    items = []
    for message in body.pop("messages"):
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    if "tools" in body:
        body["tools"] = [
            {"type": tool["type"], **tool.get("function", tool)} for tool in body["tools"]
        ]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **body["tool_choice"]["function"]}
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    return {**body, "input": items}


def to_messages_request(body: Json) -> Json:
    """Convert the chat request `body` to a /v1/messages request."""
    body = dict(body)
    turns = itertools.groupby(body["messages"], lambda message: message["role"] == "assistant")
    body["messages"] = [
        {
            "role": "assistant" if is_assistant else "user",
            "content": [block for message in turn for block in _to_content_blocks(message)],
        }
        for is_assistant, turn in turns
    ]
    if "tools" in body:
        functions = [tool["function"] for tool in body["tools"]]
        body["tools"] = [
            {"name": function["name"], "input_schema": function["parameters"]}
            for function in functions
        ]
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "tool", **choice["function"]}
    elif choice:
        body["tool_choice"] = {"type": "any" if choice == "required" else choice}
    if "stop" in body:
        body["stop_sequences"] = body.pop("stop")
    return {"max_tokens": 200_000, **body}


def _to_content_blocks(message: Json) -> Iterator[Json]:
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        yield {"type": "tool_result", **result}
    elif message["content"]:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


REQUEST_CONVERTERS: dict[str, Callable[[Json], Json]] = {
    "chat": dict,
    "responses": to_responses_request,
    "messages": to_messages_request,
}
