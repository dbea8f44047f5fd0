"""Insert separator messages into a conversation, and split the rendered result at them."""

import itertools
import operator
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from ..message_merging import Message

Rendered = TypeVar("Rendered", str, list[int])

# The text is random, so that no request contains it.
SEPARATOR_TEXT = f"kpatch{secrets.token_hex(8)}"
_PARSED_CONTENTS = (SEPARATOR_TEXT, [{"type": "text", "text": SEPARATOR_TEXT}])


class UnsupportedFormatError(Exception):
    """The model's format, or vLLM's renderer, does not have a property that the cache requires."""


class Section(NamedTuple):
    """The rendered form of consecutive messages."""

    messages: list[Message]
    token_ids: list[int]
    text: str


class Separator:
    """A user message in the format of one tokenizer, whose messages end with `end_token`."""

    def __init__(self, tokenizer: Any, end_token: str) -> None:
        self._end_token, self._end_id = end_token, tokenizer.convert_tokens_to_ids(end_token)
        self._text_ids = list(tokenizer.encode(SEPARATOR_TEXT))

    @staticmethod
    def join_sections(sections: list[list[Message]]) -> list[Message]:
        messages = list(sections[0])
        for section in sections[1:]:
            messages += [{"role": "user", "content": SEPARATOR_TEXT}, *section]
        return messages

    def split_sections(
        self, messages: list[Message], token_ids: list[int], text: str | None
    ) -> list[Section]:
        """Return the sections of a rendered conversation. They contain no part of a separator."""
        message_lists: list[list[Message]] = [[]]
        for message in messages:
            if message.get("content") in _PARSED_CONTENTS:
                message_lists.append([])
            else:
                message_lists[-1].append(message)
        id_lists = _remove_markup(list(self._split_ids(token_ids)), self._end_id, 1)
        # The size of a cache entry does not include its integers.
        if len({id(ids[-1]) for ids in id_lists[:-1] if ids}) > 1:
            raise UnsupportedFormatError("the tokenizer creates a new integer for each token")
        texts = [""] * len(id_lists)
        if text is not None:
            parts = text.split(SEPARATOR_TEXT)
            texts = _remove_markup(parts, self._end_token, len(self._end_token))
        if not len(message_lists) == len(id_lists) == len(texts):
            raise UnsupportedFormatError("a message is not rendered exactly once")
        return list(map(Section, message_lists, id_lists, texts))

    def _split_ids(self, ids: list[int]) -> Iterator[list[int]]:
        start = index = 0
        while True:
            try:
                index = ids.index(self._text_ids[0], index)
            except ValueError:
                yield ids[start:]
                return
            if ids[index : index + len(self._text_ids)] == self._text_ids:
                yield ids[start:index]
                start = index + len(self._text_ids)
            index += 1


def _remove_markup(parts: list[Rendered], end: Any, end_length: int) -> list[Rendered]:
    """Remove from `parts` the markup of the separators between them, which must all be equal."""
    sections: list[Rendered] = []
    markups, start = [], 0
    try:
        for part, next_part in itertools.pairwise(parts):
            stop = _find_last(part, end) + end_length
            sections.append(part[start:stop])
            start = next_part.index(end) + end_length
            markups.append((part[stop:], next_part[:start]))
    except ValueError:
        markups = []
    if not markups or markups.count(markups[0]) < len(markups):
        raise UnsupportedFormatError("not every message ends with the same token")
    sections.append(parts[-1][start:])
    return sections


def _find_last(part: Rendered, end: Any) -> int:
    if isinstance(part, str):
        return part.rindex(end)
    return len(part) - 1 - operator.indexOf(reversed(part), end)
