"""Splits K3's output into lexemes (tags and plain text), using the token ids.

With stop strings, vLLM's text lags behind the token ids, so the two cannot be compared within one
step. However, both contain the same control markers in the same order. For each marker in the ids,
the lexer queues whether it is a control token or a literal in ordinary tokens. The next marker in
the text consumes the entry.
"""

from collections import deque
from collections.abc import Sequence

from ..marker_matching import MarkerVocabulary
from .states import Event
from .tags import (
    CONTROLS,
    END,
    MATCHER,
    OPEN,
    SEPARATOR,
    Tag,
    format_tag,
    get_tag_event,
    is_tag_prefix,
)

Lexeme = str | Tag


def get_text(lexeme: Lexeme) -> str:
    return lexeme if isinstance(lexeme, str) else lexeme.text


class Lexer:
    """An incremental lexer. With `allows_literals`, ordinary tokens can also form a tag."""

    def __init__(self, vocabulary: MarkerVocabulary, *, allows_literals: bool) -> None:
        self._vocabulary = vocabulary
        self._allows_literals = allows_literals
        self._is_token_queue: deque[bool] = deque()
        self._ids_tail = self._text_tail = ""  # suffixes that may be the start of a marker
        self._control = self._head = ""  # the parts of the current incomplete tag
        self._is_literal = False

    def is_plain_text(self, text: str, ids: Sequence[int]) -> bool:
        """Return whether a delta is only text, so that the caller can skip `read_delta`."""
        if self._control or self._text_tail or self._ids_tail or "<" in text:
            return False
        return self._vocabulary.prefix_token_ids.isdisjoint(ids)

    def read_delta(self, text: str, ids: Sequence[int]) -> list[Lexeme]:
        """Consume the `text` and token `ids` of one step, and return the complete lexemes."""
        controls, self._ids_tail = self._vocabulary.find_markers(ids, self._ids_tail)
        self._is_token_queue.extend(is_token for _, is_token in controls)
        segments, self._text_tail = MATCHER.split_text(self._text_tail + text)
        lexemes: list[Lexeme] = []
        for segment in segments:
            is_token = (
                segment in CONTROLS
                and bool(self._is_token_queue)
                and self._is_token_queue.popleft()
            )
            if is_token or (self._allows_literals and segment in CONTROLS and segment != END):
                self._add_control(segment, lexemes, is_literal=not is_token)
            else:
                self._add_text(segment, lexemes)
        return lexemes

    def flush_pending(self, *, is_truncated: bool) -> list[Lexeme]:
        """Remove and return the buffered lexemes. A truncated tag is not returned as text."""
        lexemes: list[Lexeme] = []
        tail, self._text_tail = self._text_tail, ""
        # A stop string can end the output inside the separator.
        if tail and not (is_truncated and self._control):
            self._add_text(tail, lexemes)
        if self._control and (is_truncated or get_tag_event(self._control, self._head)):
            is_call = self._control == OPEN and self._head.split()[:1] == ["call"]
            partial_tag = self._control + self._head
            event = Event.TRUNCATED_CALL_TAG if is_call else Event.TRUNCATED_TAG
            lexemes.append(Tag(event, partial_tag, self._is_literal))
            self._control = self._head = ""
        self._abandon_tag(lexemes)
        return lexemes

    def _add_text(self, text: str, lexemes: list[Lexeme]) -> None:
        if not self._control:
            lexemes.append(text)
            return
        self._head += text
        if not is_tag_prefix(self._control, self._head):
            self._abandon_tag(lexemes)

    def _add_control(self, control: str, lexemes: list[Lexeme], *, is_literal: bool) -> None:
        if (
            control == SEPARATOR
            and self._control
            and (event := get_tag_event(self._control, self._head))
        ):
            text = format_tag(self._control, self._head)
            lexemes.append(Tag(event, text, is_literal or self._is_literal))
            self._control = self._head = ""
            return
        self._abandon_tag(lexemes)
        if control == SEPARATOR:
            lexemes.append(control)
        elif control == END:
            lexemes.append(Tag(Event.MESSAGE, control))
        else:
            self._control, self._is_literal = control, is_literal

    def _abandon_tag(self, lexemes: list[Lexeme]) -> None:
        """Append the incomplete tag to `lexemes` as text, because it cannot become a tag."""
        if self._control:
            lexemes.append(self._control + self._head)
            self._control = self._head = ""
