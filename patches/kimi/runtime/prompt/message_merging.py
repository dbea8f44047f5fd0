"""Merge chat messages into the turns that Kimi generated. This applies to every API's history."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from ..server_config import TEMPLATE_FORMAT
from . import arguments, text_joining
from .fields import get_list, get_nested

Message = dict[str, Any]
ParseArguments = Callable[[object], dict[str, Any]]

_MARKERS = TEMPLATE_FORMAT.markers
_TAGGED_REASONING = re.compile(rf"\s*{_MARKERS.think_begin}(.*?){_MARKERS.think_end}", re.DOTALL)


def merge_assistant_turns(
    messages: Iterable[Any],
    *,
    continues_last: bool,
    parse_arguments: ParseArguments = arguments.parse_arguments,
) -> list[Any]:
    """Copy `messages` with one message for each assistant turn, and none for an empty one.

    `continues_last` means that the model continues the last message, which may then be empty.
    """
    turns: list[Any] = []
    assistant_messages: list[Message] = []
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        if assistant_messages and (
            role != "assistant" or message.get("name") != assistant_messages[0].get("name")
        ):
            if not _is_empty(turn := _merge_messages(assistant_messages, parse_arguments)):
                turns.append(turn)
            assistant_messages = []
        if role == "assistant":
            assistant_messages.append(message)
        # vLLM 0.18 adds a user message without content after each /v1/messages tool result.
        elif not (role == "user" and turns and "content" not in message):
            turns.append(_normalize_input_message(message) if role else message)
    if assistant_messages:
        turn = _merge_messages(assistant_messages, parse_arguments, is_continued=continues_last)
        # A chat template rejects an empty conversation.
        if continues_last or not turns or not _is_empty(turn):
            turns.append(turn)
    return turns


def is_reasoning_only(turn: Any) -> bool:
    """Return whether `turn` has only reasoning, which length-flush may have copied to content."""
    if not (isinstance(turn, dict) and "tool_calls" not in turn and "reasoning" in turn):
        return False
    content, reasoning = turn.get("content"), turn["reasoning"]
    if turn.get("role") == "assistant" and isinstance(content, str) and isinstance(reasoning, str):
        return content.strip() in ("", reasoning.strip())
    return False


def deduplicate_reasoning(
    turns: list[Any], *, is_reasoning_rendered: bool, continues_last: bool
) -> list[Any]:
    """Keep the text of each reasoning-only turn once, as reasoning if the template renders that."""
    if is_reasoning_rendered:
        return [{**turn, "content": ""} if is_reasoning_only(turn) else turn for turn in turns]
    previous_turns, continued_turns = (turns[:-1], turns[-1:]) if continues_last else (turns, [])
    visible_turns = [
        turn for turn in previous_turns if not is_reasoning_only(turn) or turn["content"].strip()
    ]
    return visible_turns + continued_turns or turns


def _normalize_input_message(message: Message) -> Message:
    """Merge adjacent text parts, and convert the `developer` role to `system`."""
    if not isinstance(message.get("content"), str | None):
        message = {
            **message,
            "content": text_joining.merge_adjacent_texts(get_list(message, "content")),
        }
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _merge_messages(
    messages: list[Message], parse_arguments: ParseArguments, *, is_continued: bool = False
) -> Message:
    reasoning_texts: list[str] = []
    reasoning_embeddings = None  # vLLM also accepts reasoning as `prompt_embeds`
    parts: list[Any] = []
    calls: list[Any] = []
    for message in messages:
        message_reasoning = message.get("reasoning") or message.get("reasoning_content")
        if get_nested(message_reasoning, "type") == "prompt_embeds":
            reasoning_embeddings = message_reasoning
        else:
            reasoning_texts.append(text_joining.join_reasoning(message_reasoning))
        content = message.get("content")
        parts += [content] if isinstance(content, str) else get_list(message, "content")
        if isinstance(refusal := message.get("refusal"), str) and refusal != content:
            parts.append(refusal)
        calls += [
            _parse_call_arguments(call, parse_arguments) for call in get_list(message, "tool_calls")
        ]
    reasoning, content = text_joining.join_texts(reasoning_texts), _merge_content_parts(parts)
    if isinstance(content, str) and not is_continued:
        tag_match = _TAGGED_REASONING.match(content)
        # If the message has different reasoning too, the tags are part of the content.
        if tag_match and reasoning.strip() in ("", tag_match[1].strip()):
            reasoning, content = reasoning or tag_match[1], content[tag_match.end() :]
    turn = {**messages[0], "content": content, "tool_calls": calls}
    turn["reasoning"] = reasoning or reasoning_embeddings
    turn.pop("reasoning_content", None)
    turn.pop("refusal", None)
    if not turn["reasoning"]:
        del turn["reasoning"]
    if not calls:
        del turn["tool_calls"]
    return turn


def _merge_content_parts(parts: list[Any]) -> str | list[Any]:
    """Merge `parts`. Text-only parts become one string, since vLLM inserts newlines otherwise."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    texts = [text for part in parts if (text := text_joining.get_text(part)) is not None]
    return (
        text_joining.join_texts(texts)
        if len(texts) == len(parts)
        else text_joining.merge_adjacent_texts(parts)
    )


def _parse_call_arguments(call: Any, parse_arguments: ParseArguments) -> Any:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    value = parse_arguments(function.get("arguments"))
    return {**call, "function": {**function, "arguments": value}}


def _is_empty(turn: Message) -> bool:
    if "tool_calls" in turn or not isinstance(turn["content"], str):
        return False
    return not (turn["content"].strip() or str(turn.get("reasoning", "")).strip())
