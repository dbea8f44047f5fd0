"""Decides whether a call follows a section, call or argument marker, or the marker is stray."""

import re
from collections.abc import Sequence

from ..tools import Tool
from .call_ids import extract_tool_name, is_opaque_id, parse_native_name
from .lexer import Lexeme, Marker, get_text
from .markers import ARGUMENTS, CALL, CALL_END, OPENERS, SECTION, THINK_TAGS

MAX_LOOKAHEAD_CHARS = 1024  # longer text after a marker is neither filler nor an id
ID_PREFIX = "functions."
# A malformed id with no whitespace between its markers. Prose has a space there, or no letter.
_COMPACT_ID = re.compile(r"(?=.*[A-Za-z0-9])[!-~]+")
_OBJECT_STARTS = ("{", '"{')  # the second form starts arguments that are encoded twice


class CallLookahead:
    """Buffers the lexemes after `marker` until it is known whether a call follows.

    The result does not depend on how the text is split into lexemes. `filler` is the text that
    precedes the marker in an open section, or None outside a section.
    """

    def __init__(self, marker: Marker, tools: Sequence[Tool] = (), filler: str | None = None):
        self.lexemes: list[Lexeme] = [marker]
        self._tools = tools
        self._is_in_section = filler is not None or marker.kind == SECTION
        self._has_call_marker = marker.kind == CALL
        self._has_think_tag = False
        # A call end directly after the id, with its index in `lexemes`.
        self._call_end: tuple[int, Marker] | None = None
        self._id = (filler or "") if marker.kind == ARGUMENTS else ""
        self._arguments: str | None = "" if marker.kind == ARGUMENTS else None

    @property
    def has_id_prefix(self) -> bool:
        """Whether the text after the last marker is one word that starts with `functions.`."""
        return _has_id_prefix(self._id)

    def read_lexeme(self, lexeme: Lexeme) -> bool | None:
        """Buffer `lexeme`, and return whether a call follows, or None if that is still unknown.

        If `lexeme` is a section or call marker, the result does not apply to `lexeme` itself.
        """
        self.lexemes.append(lexeme)
        if self._call_end:
            return self._read_after_call_end(lexeme, *self._call_end)
        if self._arguments is not None:
            return self._read_arguments(lexeme, self._arguments)
        return self._read_text(lexeme) if isinstance(lexeme, str) else self._read_marker(lexeme)

    def resolve_at_end(self, *, is_truncated: bool) -> bool:
        """Return whether the output ends inside a call."""
        if self._call_end:
            return True
        if self._arguments is not None:
            return self._is_known_id(self._id)
        if is_partial_id(self._id, is_truncated=is_truncated):
            return True
        call_id = self._id.strip() if self._is_in_section else self._id
        return is_truncated and self._has_call_marker and bool(_COMPACT_ID.fullmatch(call_id))

    def _read_text(self, text: str) -> bool | None:
        if self._has_think_tag and not text.isspace():
            return False
        had_brace, text = "{" in self._id, self._id + text
        self._id = text[:MAX_LOOKAHEAD_CHARS]
        call_id, brace, _ = self._id.partition("{")
        if brace and not had_brace:  # the argument marker may be missing
            if self._has_call_marker:
                return self._is_known_id(call_id) or self._is_compact_id(call_id)
            if parse_native_name(call_id.strip()):
                return True
        return False if len(text) > MAX_LOOKAHEAD_CHARS else None

    def _read_marker(self, marker: Marker) -> bool | None:
        kind, is_known = marker.kind, self._is_known_id(self._id)
        if kind in OPENERS:
            ends_filler = kind == CALL and not self._has_call_marker
            if not (ends_filler or is_partial_id(self._id, is_truncated=False)):
                return False
            self._is_in_section |= kind == SECTION
            self._id, self._has_call_marker, self._has_think_tag = "", kind == CALL, False
            return None
        if kind in THINK_TAGS:
            self._has_think_tag = True
            return None if is_known else False
        if is_known or (kind in (ARGUMENTS, CALL_END) and self._is_compact_id(self._id)):
            if kind != CALL_END:
                return True
            self._call_end = len(self.lexemes) - 1, marker
            return None
        if kind != ARGUMENTS:
            return False
        self._arguments = ""
        return None

    def _read_after_call_end(self, lexeme: Lexeme, index: int, call_end: Marker) -> bool | None:
        """Accept a call without arguments. If arguments follow, mark `call_end` as stray."""
        if isinstance(lexeme, Marker) and lexeme.kind == ARGUMENTS:
            self.lexemes[index] = call_end._replace(begins_call=False)
        return None if get_text(lexeme).isspace() else True

    def _read_arguments(self, lexeme: Lexeme, arguments: str) -> bool | None:
        """Decide after the argument marker. An id that could be prose requires a JSON object."""
        if self._is_known_id(self._id):
            return True
        arguments += get_text(lexeme)
        self._arguments = arguments[:MAX_LOOKAHEAD_CHARS]
        stripped, call_id = self._arguments.lstrip(), self._id.strip()
        if stripped.startswith(_OBJECT_STARTS):
            return (
                self._has_call_marker
                or is_opaque_id(call_id)
                or bool(extract_tool_name(call_id, ()))
            )
        is_undecided = stripped in ("", '"') and isinstance(lexeme, str)
        return None if is_undecided and len(arguments) <= MAX_LOOKAHEAD_CHARS else False

    def _is_known_id(self, text: str) -> bool:
        """Return whether `text` is a native id, possibly after filler, or names a declared tool."""
        _, prefix, suffix = text.rstrip().rpartition(ID_PREFIX)
        if _has_id_prefix(text) or (
            not self._has_call_marker and parse_native_name(prefix + suffix)
        ):
            return True
        name = extract_tool_name(text.strip(), self._tools)
        return any(tool.name == name for tool in self._tools)

    def _is_compact_id(self, text: str) -> bool:
        return self._has_call_marker and bool(_COMPACT_ID.fullmatch(text))


def is_partial_id(text: str, *, is_truncated: bool) -> bool:
    """Return whether `text` is blank or the start of a native id."""
    stripped = text.strip()
    return (
        not stripped
        or _has_id_prefix(stripped)
        or (is_truncated and ID_PREFIX.startswith(stripped))
    )


def _has_id_prefix(text: str) -> bool:
    words = text.split(maxsplit=1)
    return len(words) == 1 and words[0].startswith(ID_PREFIX)
