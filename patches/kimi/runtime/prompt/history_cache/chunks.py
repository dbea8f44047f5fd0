"""Split a conversation into chunks of complete turns, which can be rendered separately."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from .. import message_merging, text_joining
from ..fields import get_list
from ..message_merging import Message

MIN_CHUNK_LENGTH = 16
"""Shorter chunks need more cache lookups. Longer ones leave more messages after the last chunk."""


def split_conversation(messages: list[Any]) -> list[list[Message]]:
    """Return the messages before the first assistant turn, then the chunks, then the remainder.

    The boundaries do not move when messages are appended. The result is empty if `messages` has an
    item that is not a dict.
    """
    if set(map(type, messages)) != {dict}:
        return []
    boundaries, index = [0], 1
    while index < len(messages):
        if messages[index].get("role") == "assistant" != messages[index - 1].get("role"):
            boundaries.append(index)
            index += MIN_CHUNK_LENGTH
        else:
            index += 1
    return [messages[start:end] for start, end in itertools.pairwise([*boundaries, len(messages)])]


def materialize_iterators(messages: Iterable[Message]) -> None:
    """Replace pydantic's lazy iterators with lists, which can raise a validation error."""
    for message in messages:
        if not isinstance(message.get("content"), str | None):
            get_list(message, "content")
        if message.get("role") == "assistant":
            get_list(message, "tool_calls")


def is_self_contained(messages: Iterable[Message]) -> bool:
    """Return whether `messages` has only text, and each result has its own call in its own turn."""
    pending_ids, previous_role = Counter[object](), None
    for message in messages:
        role, calls = message.get("role"), message.get("tool_calls") or ()
        if role == "assistant":
            if previous_role != "assistant":
                pending_ids.clear()
            if not all(isinstance(call, dict) and type(call.get("id")) is str for call in calls):
                return False
            pending_ids.update(call["id"] for call in calls)
        elif calls:
            return False
        elif role == "tool":
            if type(call_id := message.get("tool_call_id")) is not str or not pending_ids[call_id]:
                return False
            pending_ids[call_id] -= 1
        parts = message.get("content")
        if isinstance(parts, list) and None in map(text_joining.get_text, parts):
            return False
        if isinstance(message.get("reasoning"), dict):  # embeddings
            return False
        previous_role = role
    return True


def predict_answer(messages: list[Message], *, continues_last: bool) -> bool | None:
    """Return whether the rendered `messages` will have an answer, or None if that is unknown.

    A turn that has only reasoning is removed or not, depending on the template.
    """
    if not has_answer(messages):
        return False
    turns = message_merging.merge_assistant_turns(messages, continues_last=continues_last)
    answers = [turn for turn in turns if has_answer([turn])]
    if all(
        message_merging.is_reasoning_only(turn) and not turn["content"].strip() for turn in answers
    ):
        return None if answers else False
    return True


def has_answer(messages: Iterable[Message]) -> bool:
    return any(
        message.get("role") == "assistant" and not message.get("tool_calls") for message in messages
    )
