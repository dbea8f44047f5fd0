"""K3's tags. A tag is a control token, a head (name and attributes), and the separator token."""

import re
from typing import NamedTuple

from ..marker_matching import MarkerMatcher
from .states import Event

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
END = "<|end_of_msg|>"
CONTROLS = frozenset({OPEN, CLOSE, SEPARATOR, END})
MATCHER = MarkerMatcher(CONTROLS)

MAX_HEAD_CHARS = 2048
_EVENTS: dict[str, dict[str, Event]] = {
    OPEN: {
        "think": Event.THINK,
        "response": Event.RESPONSE,
        "tools": Event.TOOLS,
        "call": Event.CALL,
        "argument": Event.ARGUMENT,
        "json": Event.JSON,
        "message": Event.MESSAGE,
    },
    CLOSE: {
        "think": Event.THINK_END,
        "response": Event.RESPONSE_END,
        "tools": Event.TOOLS_END,
        "call": Event.CALL_END,
        "argument": Event.VALUE_END,
        "json": Event.VALUE_END,
        "message": Event.MESSAGE,
    },
}
_TAGS_WITH_ATTRIBUTES = frozenset({"call", "argument", "json", "message"})
_HEAD = re.compile(r"\s*(\S*)(.*)", re.DOTALL)
_FIRST_ATTRIBUTE = re.compile(r"\s+\w+\s*=")
_PARTIAL_ATTRIBUTE_NAME = re.compile(r"\s+\w+\s*")
_ATTRIBUTE = re.compile(r'\b(\w+)="([^"]*)"')


class Tag(NamedTuple):
    event: Event
    text: str  # the original text, which is emitted if the tag turns out to be text
    is_literal: bool = (
        False  # written in ordinary tokens, so it is a tag only where a grammar forces it
    )
    begins_call: bool | None = None  # the result of `CallLookahead`, or None before that has run

    def get_attribute(self, name: str) -> str | None:
        value = dict(_ATTRIBUTE.findall(self.text)).get(name)
        return None if value is None else value.replace("&quot;", '"').replace("&amp;", "&")


def format_tag(control: str, head: str) -> str:
    return control + head + SEPARATOR


def get_tag_event(control: str, head: str) -> Event | None:
    """Return the event of the tag with this `control` and complete `head`, or None if unknown."""
    name, attributes = _split_head(head)
    is_well_formed = not attributes.strip() or (
        _has_attributes(control, name) and _FIRST_ATTRIBUTE.match(attributes)
    )
    return _EVENTS[control].get(name) if is_well_formed and len(head) <= MAX_HEAD_CHARS else None


def is_tag_prefix(control: str, head: str) -> bool:
    """Return whether a tag can start with `control` and `head`.

    If the result is False, it is also False for every longer `head`.
    """
    name, attributes = _split_head(head)
    if len(head) > MAX_HEAD_CHARS:
        return False
    if _PARTIAL_ATTRIBUTE_NAME.fullmatch(attributes):
        return _has_attributes(control, name)
    if attributes:
        return get_tag_event(control, head) is not None
    return any(tag_name.startswith(name) for tag_name in _EVENTS[control])


def _has_attributes(control: str, name: str) -> bool:
    return control == OPEN and name in _TAGS_WITH_ATTRIBUTES


def _split_head(head: str) -> tuple[str, str]:
    match = _HEAD.match(head)
    return (match[1], match[2]) if match else ("", "")
