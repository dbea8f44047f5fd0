"""Build a history from chat messages, and convert it to a request of each API."""

import base64
import json
import struct
import zlib

from tests.patches.kimi.conversations import agent


def make_call(call_id, name="weather", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_turn(*calls, content="", **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def make_result(call_id, content, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def make_text(text):
    return {"type": "text", "text": text}


def make_image(width):
    """Return a black PNG of `width` x 20 pixels. K3's prompt contains the size of each image."""
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, 20, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes((width + 1) * 20)),
        b"IEND",
    )
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def build_request(api, messages, **fields):
    if api == "responses":
        history = {"input": [item for message in messages for item in _to_items(message)]}
    else:
        history = {"messages": messages if api == "chat" else _to_anthropic_messages(messages)}
    return agent.build_first_request(api, **history, **fields)


def _to_items(message):
    content = message["content"]
    if isinstance(content, list):
        content = [
            {"type": "input_text", "text": part["text"]}
            if "text" in part
            else {"type": "input_image", "image_url": part["image_url"]["url"]}
            for part in content
        ]
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": content,
        }
        return
    if reasoning := message.get("reasoning"):
        yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}
    if content:
        yield {"role": message["role"], "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _to_anthropic_messages(messages):
    converted, previous_role = [], None
    for message in messages:
        role, blocks = message["role"], _to_blocks(message["content"])
        if reasoning := message.get("reasoning"):
            blocks.insert(0, {"type": "thinking", "thinking": reasoning})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if role == "tool":
            call_id = message["tool_call_id"]
            blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": blocks}]
        if previous_role == "tool" and role in ("tool", "user"):
            converted[-1]["content"] += blocks
        else:
            converted.append({"role": "user" if role == "tool" else role, "content": blocks})
        previous_role = role
    return converted


def _to_blocks(content):
    if isinstance(content, str):
        return [make_text(content)] if content else []
    return [part if "text" in part else _to_image_block(part) for part in content]


def _to_image_block(part):
    data = part["image_url"]["url"].partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
