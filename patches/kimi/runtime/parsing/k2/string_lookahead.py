"""Decides whether a marker inside a JSON string is text, or ends a call with an unclosed string."""

from typing import NamedTuple

from ..json_scanner import StringScanner
from .lexer import Lexeme, Marker, get_text
from .markers import ARGUMENTS, CALL_END, CLOSERS, OPENERS

MAX_LOOKAHEAD_CHARS = 256  # limit after a marker that does not look like the end of a call
_VALID_AFTER_STRING = frozenset(",:}]")


class StringLookaheadResult(NamedTuple):
    text: str  # text that belongs to the arguments
    is_unclosed: bool  # if true, `remaining` starts with the marker that ends the call
    remaining: list[Lexeme]  # lexemes to parse after `text`


class StringLookahead:
    """Buffers the lexemes after `marker` until the next quote shows whether the string is closed.

    The string is closed if valid JSON can continue after that quote. Otherwise the quote belongs to
    later text, and the call ended at the first marker that follows a `}` or precedes another
    marker.
    """

    def __init__(self, marker: Lexeme, previous_char: str) -> None:
        self._pending: list[Lexeme] = []  # markers and single characters
        self._string_scanner = StringScanner(in_string=True)
        self._last_lexeme: Lexeme = previous_char  # the last lexeme that is not whitespace
        self._last_index = 0
        self._likely_end_index: int | None = None
        self._buffer_lexeme(marker)

    def read_lexeme(self, lexeme: Lexeme) -> StringLookaheadResult | None:
        """Consume `lexeme`, and return the result, or None if it is still unknown."""
        if isinstance(lexeme, Marker):
            if not self._string_scanner.in_string:
                return self._build_result(lexeme, is_unclosed=False)
            self._buffer_lexeme(lexeme)
            return None
        for index, character in enumerate(lexeme):
            if not self._string_scanner.in_string and not character.isspace():
                return self._build_result(
                    lexeme[index:], is_unclosed=character not in _VALID_AFTER_STRING
                )
            self._buffer_lexeme(character)
            if self._likely_end_index is None and len(self._pending) > MAX_LOOKAHEAD_CHARS:
                return self._build_result(lexeme[index + 1 :], is_unclosed=False)
        return None

    def resolve_at_end(self, *, is_truncated: bool, has_grammar: bool) -> StringLookaheadResult:
        """Return the result at the end of the output.

        With `has_grammar`, the model cannot have left the string unclosed unless `is_truncated`.
        """
        self._record_closing_marker()
        has_likely_end = self._likely_end_index is not None and not has_grammar
        # A section or call marker that no call follows is text, and the turn ends in the string.
        has_end = self._likely_end_index is not None or any(
            _is_marker_token(lexeme, *CLOSERS, ARGUMENTS) for lexeme in self._pending
        )
        is_unclosed = has_likely_end or (has_end and not is_truncated)
        return self._build_result("", is_unclosed=self._string_scanner.in_string and is_unclosed)

    def _buffer_lexeme(self, lexeme: Lexeme) -> None:
        self._string_scanner.scan_text(get_text(lexeme))
        if isinstance(lexeme, Marker):
            self._record_closing_marker()
            if (
                self._likely_end_index is None
                and self._last_lexeme == "}"
                and _is_marker_token(lexeme, *CLOSERS, *OPENERS)
            ):
                self._likely_end_index = len(self._pending)
        if not get_text(lexeme).isspace():
            self._last_lexeme, self._last_index = lexeme, len(self._pending)
        self._pending.append(lexeme)

    def _record_closing_marker(self) -> None:
        """Record a likely call end if the last lexeme is a closing marker.

        Call this only when a marker or the end of the output follows that lexeme.
        """
        if self._likely_end_index is None and _is_marker_token(self._last_lexeme, *CLOSERS):
            self._likely_end_index = max(self._find_call_ends(), default=self._last_index)

    def _find_call_ends(self) -> list[int]:
        return [
            index
            for index, lexeme in enumerate(self._pending)
            if _is_marker_token(lexeme, CALL_END)
        ]

    def _build_result(self, remaining: Lexeme, *, is_unclosed: bool) -> StringLookaheadResult:
        if not is_unclosed:
            end = len(self._pending)
        elif self._likely_end_index is not None:
            end = self._likely_end_index
        else:
            end = min(self._find_call_ends(), default=0)
        text = "".join(map(get_text, self._pending[:end]))
        return StringLookaheadResult(
            text, is_unclosed, [*self._pending[end:], *([remaining] if remaining else [])]
        )


def _is_marker_token(lexeme: Lexeme, *kinds: str) -> bool:
    return isinstance(lexeme, Marker) and not lexeme.is_literal and lexeme.kind in kinds
