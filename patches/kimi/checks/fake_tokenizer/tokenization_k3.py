"""A fake tokenizer with the prompt format and performance of Kimi-K3's tokenizer.

This file is copied into a model directory. Like K3's tokenizer, it has no chat template. It splits
a conversation into segments and tokenizes each separately, so that only control segments become
control tokens. It has the limitations of the second revision of K3's encoder: it rejects an unknown
role or effort, numbers tool results by position, encodes an image as ordinary tokens, renders a
system message's tools instead of its text, and never continues a message. Only the wording of the
system messages that it adds is different.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .tokenization import TikTokenTokenizer as K2Tokenizer

Json = Mapping[str, Any]
Segment = tuple[str, bool]  # The text, and whether it is a control token.
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}
_IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"
_MEMBER_SEPARATOR = re.compile(r"[\s:,]*")
_OBJECT_END = re.compile(r"\s*}")
EFFORTS = ("low", "high", "max")


def _render_tag(control: str, name: str, attributes: Json) -> Iterator[Segment]:
    yield from ((f"<|{control}|>", True), (name, False))
    for key, value in attributes.items():
        escaped = str(value).replace("&", "&amp;").replace('"', "&quot;")
        yield from ((text, False) for text in (f" {key}", '="', escaped, '"'))
    yield "<|sep|>", True


def _render_element(
    name: str, children: Iterable[Segment], /, **attributes: object
) -> Iterator[Segment]:
    yield from _render_tag("open", name, attributes)
    yield from children
    yield from _render_tag("close", name, {})


def _render_message(children: Iterable[Segment], **attributes: object) -> Iterator[Segment]:
    nonempty_attributes = {key: value for key, value in attributes.items() if value is not None}
    yield from _render_element("message", children, **nonempty_attributes)
    yield "<|end_of_msg|>", True


def _render_content(content: Any) -> list[Segment]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
    return [
        (_IMAGE_PLACEHOLDER if part["type"] in ("image", "image_url") else str(part["text"]), False)
        for part in parts
    ]


def _serialize_compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _render_instruction(type_name: str, text: str) -> Iterator[Segment]:
    return _render_message(_render_content(text), role="system", type=type_name)


def _iter_members(text: str) -> Iterator[tuple[str, Any, str]]:
    """Yield the key, the value and the value's literal of each member of a valid JSON object."""
    offset = 0

    def read_value() -> tuple[Any, str]:
        nonlocal offset
        separator = _MEMBER_SEPARATOR.match(text, offset)
        start = separator.end() if separator else offset
        value, offset = json.JSONDecoder().raw_decode(text, start)
        return value, text[start:offset]

    while not _OBJECT_END.match(text, offset):
        yield read_value()[0], *read_value()


def _render_arguments(arguments: Any) -> Iterator[Segment]:
    """Render a string's values with their original literals. A dict's values are serialized."""
    if not isinstance(arguments, str | dict | None):
        raise TypeError("the arguments of a tool call must be a dict or a string")
    if not isinstance(arguments, str) or not arguments:
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    try:
        is_object = isinstance(json.loads(arguments), dict)
    except ValueError:
        is_object = False
    if not is_object:
        yield from _render_element("json", _render_content(arguments), type="object")
        return
    for key, value, literal in _iter_members(arguments.lstrip()[1:]):
        type_name = "null" if value is None else _JSON_TYPES.get(type(value), "array")
        text = value if type_name == "string" else literal
        yield from _render_element("argument", _render_content(text), key=key, type=type_name)


def _render_assistant_turn(message: Json, thinking: bool) -> Iterator[Segment]:
    if thinking:
        reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
        yield from _render_element("think", _render_content(reasoning))
    yield from _render_element("response", _render_content(message.get("content")))
    if functions := [call["function"] for call in message.get("tool_calls") or ()]:
        calls = (
            _render_element(
                "call",
                _render_arguments(function.get("arguments")),
                tool=function["name"],
                index=number,
            )
            for number, function in enumerate(functions, 1)
        )
        yield from _render_element("tools", (segment for call in calls for segment in call))


def _sort_results(conversation: Iterable[Json]) -> Iterator[Json]:
    """Sort and name each run of results, but only if all its ids are in the latest turn."""
    calls: list[Json] = []
    for role, group in itertools.groupby(conversation, lambda message: message["role"]):
        messages = list(group)
        if role == "assistant":
            calls = messages[-1].get("tool_calls") or []
        elif role == "tool":
            indexes = {call.get("id"): index for index, call in reversed(list(enumerate(calls)))}
            indexes.pop(None, None)
            if all(message.get("tool_call_id") in indexes for message in messages):
                messages = [
                    {**message, "tool": calls[indexes[message["tool_call_id"]]]["function"]["name"]}
                    for message in sorted(messages, key=lambda item: indexes[item["tool_call_id"]])
                ]
        yield from messages


def _render_history(conversation: Iterable[Json], thinking: bool) -> Iterator[Segment]:
    names: list[str] = []
    result_count = 0
    for message in _sort_results(conversation):
        role, name = message["role"], message.get("name") or None
        if role == "assistant":
            names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
            result_count = 0
            yield from _render_message(
                _render_assistant_turn(message, thinking), role=role, name=name
            )
        elif role == "tool":
            tool = message.get("tool", message.get("name"))
            if tool is None and result_count < len(names):
                tool = names[result_count]
            if tool is None:
                raise ValueError("a tool message has no matching tool call")
            result_count += 1
            yield from _render_message(
                _render_content(message.get("content")), role=role, tool=tool, index=result_count
            )
        elif role == "system" and message.get("tools"):
            yield from _render_instruction(
                "tool-declare", _serialize_compact({"more": message["tools"]})
            )
        elif role in ("system", "user"):
            yield from _render_message(
                _render_content(message.get("content")), role=role, name=name
            )
        else:
            raise ValueError(f"unknown role {role!r}")


def render_segments(
    conversation: Iterable[Json],
    tools: object = None,
    add_generation_prompt: bool = True,
    thinking: bool = True,
    **options: Any,
) -> Iterator[Segment]:
    if tools:
        yield from _render_instruction("tool-declare", _serialize_compact(tools))
    if thinking and (effort := options.get("thinking_effort", "max")) is not None:
        if effort not in EFFORTS:
            raise AssertionError(f"thinking_effort must be one of {EFFORTS}, got {effort!r}")
        yield from _render_instruction("thinking-effort", f"`thinking_effort={effort}`")
    yield from _render_history(conversation, thinking)
    if (tool_choice := options.get("tool_choice")) in ("required", "none"):
        yield from _render_instruction("tool-choice", f"`tool_choice={tool_choice}`")
    response_format = options.get("response_format") or {}
    if (format_type := response_format.get("type")) in ("json_object", "json_schema"):
        text = f"`response_format={format_type}`"
        if format_type == "json_schema":
            definition = response_format.get("json_schema") or {}
            text += _serialize_compact(definition.get("schema", definition.get("json_schema")))
        yield from _render_instruction("response-format", text)
    if add_generation_prompt:
        yield from _render_tag("open", "message", {"role": "assistant"})
        yield from _render_tag("open", "think" if thinking else "response", {})


class TikTokenTokenizer(K2Tokenizer):
    def apply_chat_template(self, conversation: Any, tokenize: bool = False, **options: Any) -> Any:
        segments = [segment for segment in render_segments(conversation, **options) if segment[0]]
        if not tokenize:
            return "".join(text for text, _ in segments)
        ids: list[int] = []
        for text, is_control in segments:
            ids += self._encode_text_piece(text, allow_special_tokens=is_control)
        return ids

    def _encode_text_piece(self, text: str, allow_special_tokens: bool = True) -> Any:
        return K2Tokenizer.encode(self, text, allow_special_tokens)
