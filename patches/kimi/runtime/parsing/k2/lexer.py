"""Splits K2's output into lexemes (markers and plain text), using the token ids.

With stop strings, vLLM's text lags behind the token ids, so the two cannot be compared within one
step. However, the ids never lag, and both contain the same markers in the same order. For each
marker in the ids, the lexer queues whether it is a marker token or a literal in ordinary tokens.
The next occurrence of that marker in the text consumes the entry.
"""

from collections import defaultdict, deque
from collections.abc import Sequence, Set
from typing import NamedTuple

from ..marker_matching import MarkerVocabulary
from .markers import (
    MARKER_LITERALS,
    MARKERS,
    MATCHER,
    OPENERS,
    SECTION,
    SINGULAR_MARKERS,
    THINK_TAGS,
)


class Marker(NamedTuple):
    kind: str  # one of MARKERS
    text: str  # the original text, which is emitted if the marker turns out to be text
    is_literal: bool = False  # written in ordinary tokens, so it is a marker only in some states
    begins_call: bool | None = None  # the result of `CallLookahead`, or None before that has run


Lexeme = str | Marker


def get_text(lexeme: Lexeme) -> str:
    return lexeme if isinstance(lexeme, str) else lexeme.text


class Lexer:
    """An incremental lexer. If `vocabulary` is None, every marker text counts as its token."""

    def __init__(
        self, vocabulary: MarkerVocabulary | None, *, parses_think_tags: bool, allows_literals: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._prefix_token_ids: Set[int] = (
            vocabulary.prefix_token_ids if vocabulary else frozenset()
        )
        self._missing_markers = vocabulary.missing_markers if vocabulary else MARKERS
        self._ignored_markers = frozenset() if parses_think_tags else THINK_TAGS
        self._allows_literals = allows_literals
        self._is_token_queues: dict[str, deque[bool]] = defaultdict(deque)
        self._ids_tail = self._text_tail = ""  # suffixes that may be the start of a marker
        self._pending_section: list[str] = []  # a literal section begin and the whitespace after it

    def is_plain_text(self, text: str, ids: Sequence[int]) -> bool:
        """Return whether a delta is only text, so that the caller can skip `read_delta`."""
        if self._text_tail or self._ids_tail or self._pending_section or "<" in text:
            return False
        return self._prefix_token_ids.isdisjoint(ids)

    def read_delta(self, text: str, ids: Sequence[int]) -> list[Lexeme]:
        """Consume the `text` and token `ids` of one step, and return the complete lexemes."""
        if self._vocabulary:
            markers, self._ids_tail = self._vocabulary.find_markers(ids, self._ids_tail)
            for marker, is_token in markers:
                self._is_token_queues[marker].append(is_token)
        segments, self._text_tail = MATCHER.split_text(self._text_tail + text)
        lexemes: list[Lexeme] = []
        for segment in segments:
            self._append_lexeme(
                self._build_lexeme(segment) if segment in MARKER_LITERALS else segment, lexemes
            )
        return lexemes

    def flush_pending(self) -> list[Lexeme]:
        """Remove and return the buffered text as lexemes."""
        pending, tail = "".join(self._pending_section), self._text_tail
        self._pending_section, self._text_tail = [], ""
        if self._allows_literals and pending.startswith(SECTION):
            return [Marker(SECTION, pending + tail, is_literal=True)]
        return [pending + tail] if pending or tail else []

    def _build_lexeme(self, literal: str) -> Lexeme:
        if literal in SINGULAR_MARKERS:
            return Marker(SINGULAR_MARKERS[literal], literal, is_literal=True)
        queue = self._is_token_queues[literal]
        is_token = (bool(queue) and queue.popleft()) or literal in self._missing_markers
        if literal in self._ignored_markers:
            return literal
        if is_token or (self._allows_literals and literal not in THINK_TAGS):
            return Marker(literal, literal, is_literal=not is_token)
        return literal

    def _append_lexeme(self, lexeme: Lexeme, lexemes: list[Lexeme]) -> None:
        """Append `lexeme` to `lexemes`. A literal section begin is a marker only before a call."""
        pending = self._pending_section
        if isinstance(lexeme, Marker) and lexeme.is_literal and lexeme.kind == SECTION:
            pending.append(lexeme.text)
        elif not pending:
            lexemes.append(lexeme)
        elif isinstance(lexeme, str) and lexeme.isspace():
            pending.append(lexeme)
        else:
            text, self._pending_section = "".join(pending), []
            if isinstance(lexeme, Marker) and lexeme.kind in OPENERS:
                lexemes += (Marker(SECTION, text, lexeme.is_literal), lexeme)
            else:
                lexemes += (text, lexeme)
