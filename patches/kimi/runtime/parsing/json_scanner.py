"""Incremental scanners and helpers for JSON that may be invalid. They never raise an exception."""

import json
import math
import re
from collections.abc import Iterator
from typing import Literal

# The role of a JSON token in the objects at one nesting depth.
TokenRole = Literal["other", "colon", "value", "comma", "end"]

INVALID = object()

_ESCAPE_OR_QUOTE = re.compile(r'\\.?|"', re.DOTALL)
_COMPLETE_STRING_CONTENT = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_TOKEN = re.compile(r'[\\"{}\[\],:]|[^\\"{}\[\],:]+')
_TYPES_BY_FIRST_CHAR = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
    **dict.fromkeys("-0123456789", "number"),
}


class StringScanner:
    """Tracks whether the text scanned so far ends inside a JSON string."""

    __slots__ = ("in_string", "is_escaped")

    def __init__(self, in_string: bool = False) -> None:
        self.in_string = in_string
        self.is_escaped = False

    def is_affected_by(self, text: str) -> bool:
        """Return whether scanning `text` can change the state of this scanner."""
        if self.is_escaped:
            return True
        return not _COMPLETE_STRING_CONTENT.fullmatch(text) if "\\" in text else '"' in text

    def scan_text(self, text: str) -> None:
        if text and self.is_affected_by(text):
            matches = _ESCAPE_OR_QUOTE.findall(text, 1 if self.is_escaped else 0)
            self.in_string ^= matches.count('"') % 2 == 1
            self.is_escaped = bool(matches) and matches[-1] == "\\"


class MemberScanner:
    """Tracks the keys and values of the JSON objects at `object_depth` (1 is the top level)."""

    def __init__(self, object_depth: int) -> None:
        self.string_scanner = StringScanner()
        self.key = ""  # the current member's key, which is set at its colon
        self.in_value = False
        self._object_depth = object_depth
        self._depth = 0
        self._key_text: list[str] = []

    @property
    def is_open(self) -> bool:
        """Whether the text so far ends inside a string, an object or an array."""
        return self._depth > 0 or self.string_scanner.in_string

    def scan_text(self, text: str) -> Iterator[tuple[TokenRole, str]]:
        """Split all of `text` into JSON tokens, and yield each token with its role."""
        for token in _TOKEN.findall(text):
            delimiter = "" if self.string_scanner.in_string else token
            self.string_scanner.scan_text(token)
            depth = self._depth
            self._depth += (delimiter in ("{", "[")) - (delimiter in ("}", "]"))
            if depth < self._object_depth:
                yield "other", token
            elif depth == self._object_depth and delimiter in (",", "}", "]"):
                self.in_value = False
                self._key_text.clear()
                yield ("comma" if delimiter == "," else "end"), token
            elif self.in_value:
                yield "value", token
            elif depth == self._object_depth and delimiter == ":":
                self.in_value, self.key = True, unquote_string("".join(self._key_text))
                yield "colon", token
            else:
                self._key_text.append(token)
                yield "other", token


def infer_type_from_prefix(text: str) -> str | None:
    """Return the JSON type of a value that starts with `text`. An integer counts as a number."""
    return _TYPES_BY_FIRST_CHAR.get(text[:1])


def parse_json(text: str) -> object:
    """Parse `text` as JSON, or return `INVALID`.

    NaN and infinity are invalid, because not every client can parse them.
    """
    try:
        return json.loads(text, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)
    except (ValueError, RecursionError):
        return INVALID


def extract_embedded_json(literal: str) -> str | None:
    """Return the content of the string literal `literal` if it is valid JSON, otherwise None."""
    text = parse_json(literal)
    if not isinstance(text, str) or parse_json(text) is INVALID:
        return None
    has_lone_surrogate = text.encode(errors="ignore").decode() != text
    return None if has_lone_surrogate else text


def unquote_string(literal: str) -> str:
    """Return the value of a string literal. If it is invalid, return its text without quotes."""
    literal = literal.strip()
    value = parse_json(literal)
    return value if isinstance(value, str) else literal.strip("\"'")


def _parse_finite_float(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(literal)
    return number
