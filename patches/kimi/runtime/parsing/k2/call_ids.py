"""Parses, repairs and allocates K2's tool call ids.

A *native* id has Kimi's form `functions.NAME:N`. An *opaque* id contains no tool name: it is a
number, hex digits, a UUID, `call_...` or similar.
"""

import re
from collections.abc import Iterable, Sequence

from ..tools import Tool

_NATIVE_ID = re.compile(r"functions\.(\S+):[0-9]+")
_INVALID_IN_MESSAGES_ID = re.compile("[^A-Za-z0-9_-]")
_NON_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]")
_NAME_PREFIX = re.compile(r"functions ?[.:] ?|function\.")
_TOOL_NAME = re.compile(r"(?=.*[^\W\d_])[\w./:-]+")
_PUNCTUATIONS = (re.compile(r"[^A-Za-z0-9_-]"), re.compile(r"[^A-Za-z0-9]"))
_MAX_ID_LENGTH = 512
# Hex digits count as opaque only if they look like a number: `add` and `b64` are names.
_OPAQUE_ID = re.compile(
    r"[\W\d_]*|(?:0x)?(?=\d|(?=.{4})(?:[a-f-]*\d){2}|.{8})[0-9a-f-]+"
    r"|(?:call|toolu|functions)\d*|(?:call[_-]|toolu_|tooluse_|chatcmpl-tool-)[\w-]*",
    re.IGNORECASE,
)
_COMPOUND_NAME = re.compile(r"[a-z]+(?:[_-][a-z]+)+")


def format_native_id(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"


def parse_native_name(call_id: str) -> str | None:
    """Return the tool name in `call_id` if it is a native id, otherwise None."""
    match = _NATIVE_ID.fullmatch(call_id)
    return match[1] if match else None


class CallIdAllocator:
    """Allocates ids for new calls that are unique in the conversation."""

    def __init__(self, previous_ids: Sequence[str]) -> None:
        self._used_ids = set(map(_to_messages_id, previous_ids))
        self._used_numbers = {call_id.rpartition(":")[2] for call_id in previous_ids}
        self._call_count = self._next_number = len(previous_ids)

    def allocate_id(self, call_id: str, name: str) -> str:
        """Return `call_id` if it is native and unused, otherwise a new native id for `name`."""
        if not parse_native_name(call_id) or _to_messages_id(call_id) in self._used_ids:
            self._next_number = max(self._next_number, self._call_count)
            while str(self._next_number) in self._used_numbers:
                self._next_number += 1
            call_id = format_native_id(name, self._next_number)
        self._call_count += 1
        self._used_ids.add(_to_messages_id(call_id))
        self._used_numbers.add(call_id.rpartition(":")[2])
        return call_id


def _to_messages_id(call_id: str) -> str:
    """Return `call_id` as /v1/messages writes it. Ids must also be unique in that form."""
    return _INVALID_IN_MESSAGES_ID.sub("_", call_id)


def assign_native_ids(calls: Iterable[tuple[str, str]]) -> list[str]:
    """Return a unique native id for each (id, name) pair in a conversation's `calls`.

    The first call that has a native id retains it, and an id that only lost its punctuation is
    restored. Any other call gets the first unused number, counting up from the call's index.
    """
    calls = list(calls)
    indexes_by_id: dict[str, int] = {}
    for index, (call_id, _) in enumerate(calls):
        if parse_native_name(call_id):
            indexes_by_id.setdefault(call_id, index)
    if len(indexes_by_id) == len(calls):
        return list(indexes_by_id)
    for index, (call_id, name) in enumerate(calls):
        if not parse_native_name(call_id) and (restored := _restore_native_id(call_id, name)):
            indexes_by_id.setdefault(restored, index)

    ids = {index: call_id for call_id, index in indexes_by_id.items()}
    last_numbers: dict[str, int] = {}
    for index, (_, name) in enumerate(calls):
        if index not in ids:
            number = max(index, last_numbers.get(name, -1) + 1)
            while format_native_id(name, number) in indexes_by_id:
                number += 1
            last_numbers[name] = number
            ids[index] = format_native_id(name, number)
    return [ids[index] for index in range(len(calls))]


def _restore_native_id(call_id: str, name: str) -> str | None:
    """Return the native id that `call_id` was before it lost its punctuation, or None."""
    if not call_id.startswith("functions"):
        return None
    number = _NON_ALPHANUMERIC.sub("", call_id).removeprefix(
        _NON_ALPHANUMERIC.sub("", f"functions{name}")
    )
    return format_native_id(name, number) if number.isdigit() else None


def extract_tool_name(call_id: str, tools: Sequence[Tool]) -> str | None:
    """Return the tool name in `call_id`, which may be malformed, or None if it has no name.

    The name is returned even if it is not in `tools`. It is never replaced with a similar declared
    name, because the client would then run a different tool.
    """
    if len(call_id) > _MAX_ID_LENGTH:
        return None
    if name := parse_native_name(call_id):
        return name
    declared_names = {tool.name for tool in tools}
    name = _strip_prefix_and_number(call_id, declared_names)
    if name in declared_names:
        return name
    return name if _TOOL_NAME.fullmatch(name) and not is_opaque_id(call_id) else None


def is_opaque_id(call_id: str) -> bool:
    """Return whether `call_id` is a number, hex digits, `call_...` or a similar id with no name."""
    if len(call_id) > _MAX_ID_LENGTH:
        return False
    name = _strip_prefix_and_number(call_id, set())
    has_prefix_or_number = name != call_id
    return bool(_OPAQUE_ID.fullmatch(name)) and not (
        has_prefix_or_number and _COMPOUND_NAME.fullmatch(name)
    )


def _strip_prefix_and_number(call_id: str, declared_names: set[str]) -> str:
    """Return `call_id` without its `functions` prefix and its call number."""
    text = call_id.strip("\"'` ")
    if text in declared_names:
        return text
    name, colon, number = text.rpartition(":")
    is_numbered = bool(colon and _OPAQUE_ID.fullmatch(number.strip()))
    if is_numbered:
        text = name.rstrip()
    if text in declared_names:
        return text
    if prefix := _NAME_PREFIX.match(text):
        return text[prefix.end() :]
    if not text.startswith("functions") or text == "functions":
        return text
    text = text.removeprefix("functions")
    separator = "_" if text[0] in "_-" else ""
    return _restore_tool_name(
        text[len(separator) :], separator, declared_names, has_number=not is_numbered
    )


def _restore_tool_name(
    text: str, separator: str, declared_names: set[str], *, has_number: bool
) -> str:
    """Return the tool name in an id whose punctuation was replaced with `separator`.

    Clients and /v1/messages rewrite ids in this way. `text` is the id without its prefix.
    """
    stem = text.rstrip("0123456789") if has_number else text
    if not separator:  # the boundary between the number and a name that ends in digits is ambiguous
        candidates = [text[:end] for end in range(len(text) - 1, len(stem) - 1, -1)] or [text]
    else:
        candidates = [stem[:-1] if stem != text and stem.endswith(("_", "-")) else text]
    for candidate in (*candidates, text):
        if candidate in declared_names:
            return candidate
    for punctuation in _PUNCTUATIONS:
        matches = [
            name for name in declared_names if punctuation.sub(separator, name) in candidates
        ]
        if len(matches) == 1:
            return matches[0]
    return candidates[-1]
