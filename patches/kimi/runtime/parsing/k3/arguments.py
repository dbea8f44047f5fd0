"""Serializes the values of a K3 call incrementally as one JSON object."""

from json.encoder import encode_basestring
from typing import Protocol

from ..json_scanner import INVALID, MemberScanner, parse_json

MAX_BUFFERED_CHARS = 256  # a longer object or array is streamed without validation


class _ValueWriter(Protocol):
    """Serializes one value. Each method returns the JSON text that can be emitted."""

    def write(self, text: str) -> str: ...
    def close(self) -> str: ...
    def truncate(self) -> str: ...


class ArgumentsWriter:
    """Serializes one call's arguments. Each method returns the JSON text that can be emitted."""

    def __init__(self) -> None:
        self.has_dropped_value = False
        self._keys: set[str] = set()
        self._value: _ValueWriter | None = None

    def open_argument(self, key: str, value_type: str) -> str:
        """Start the argument `key`. For a duplicate key the first value is used, as in vLLM."""
        if key in self._keys:
            self.has_dropped_value = True
            return ""
        prefix = f"{', ' if self._keys else '{'}{encode_basestring(key)}: "
        self._keys.add(key)
        self._value = _StringWriter() if value_type == "string" else _JsonWriter()
        return prefix + '"' * (value_type == "string")

    def open_json(self) -> None:
        """Start a `json` element, whose text is the complete arguments object."""
        self._value = _VerbatimWriter()

    def write(self, text: str) -> str:
        return self._value.write(text) if self._value else ""

    def close_value(self) -> str:
        value, self._value = self._value, None
        return value.close() if value else ""

    def close(self) -> str:
        return "}" if self._keys else ""

    def truncate(self) -> str:
        """Return the buffered text of the open value, when the output ends inside it."""
        return self._value.truncate() if self._value else ""


class _VerbatimWriter:
    def write(self, text: str) -> str:
        return text

    def close(self) -> str:
        return ""

    def truncate(self) -> str:
        return ""


class _StringWriter(_VerbatimWriter):
    def write(self, text: str) -> str:
        return encode_basestring(text)[1:-1]

    def close(self) -> str:
        return '"'


class _JsonWriter:
    """Buffers a non-string value, because invalid JSON becomes a string, as in vLLM's parser.

    A long object or array is streamed instead, and a syntax error in it is passed on.
    """

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._char_count = 0
        self._first_char = ""
        self._stream_scanner: MemberScanner | None = None
        self._has_ended = False

    def write(self, text: str) -> str:
        if self._stream_scanner:
            return self._stream_text(text, self._stream_scanner)
        self._pending.append(text)
        self._char_count += len(text)
        self._first_char = self._first_char or text.lstrip()[:1]
        if self._char_count <= MAX_BUFFERED_CHARS or self._first_char not in ("{", "["):
            return ""
        self._stream_scanner = MemberScanner(object_depth=1)
        return self._stream_text(self._take_pending().lstrip(), self._stream_scanner)

    def close(self) -> str:
        text = self._take_pending()
        if self._stream_scanner:
            # Quote any text after the closing bracket, so that it cannot add arguments.
            return encode_basestring(text) if text.strip() else ""
        return encode_basestring(text) if parse_json(text) is INVALID else text.strip()

    def truncate(self) -> str:
        return self.close() if self._stream_scanner else self._take_pending().lstrip()

    def _stream_text(self, text: str, scanner: MemberScanner) -> str:
        output: list[str] = []
        for role, token in scanner.scan_text(text):
            (self._pending if self._has_ended else output).append(token)
            self._has_ended |= role == "end"
        return "".join(output)

    def _take_pending(self) -> str:
        text, self._pending = "".join(self._pending), []
        return text
