"""Decides whether a call follows a `tools` or `call` tag, or the tag is stray."""

from .lexer import Lexeme
from .states import Event
from .tags import Tag

MAX_LOOKAHEAD_CHARS = 1024  # longer text after a tag is not filler


class CallLookahead:
    """Buffers the lexemes after `tag` until it is known whether a call follows.

    The result does not depend on how the text is split into lexemes.
    """

    def __init__(self, tag: Tag) -> None:
        self.lexemes: list[Lexeme] = [tag]
        self._tag = tag
        self._char_count = 0
        self._has_text = False

    def read_lexeme(self, lexeme: Lexeme) -> bool | None:
        """Buffer `lexeme`, and return whether a call follows, or None if that is still unknown.

        A result of False does not apply to `lexeme` itself.
        """
        self.lexemes.append(lexeme)
        if isinstance(lexeme, str):
            self._char_count += len(lexeme)
            self._has_text |= not lexeme.isspace()
            return False if self._char_count > MAX_LOOKAHEAD_CHARS else None
        if lexeme.event in (Event.TRUNCATED_TAG, Event.TRUNCATED_CALL_TAG):
            return self.resolve_at_end()
        if self._tag.event == Event.CALL:
            is_inside_call = lexeme.event in (Event.ARGUMENT, Event.JSON, Event.CALL_END)
            return is_inside_call and (bool(self._tag.get_attribute("tool")) or not self._has_text)
        if lexeme.event != Event.CALL:
            return False
        self._tag, self._char_count, self._has_text = lexeme, 0, False
        return True if lexeme.get_attribute("tool") else None

    def resolve_at_end(self) -> bool:
        """Return whether the output ends inside the calls."""
        return not self._has_text
