"""Decode a custom tool's input incrementally. The model generates it as `{"input": "..."}`."""

import json
import re

_INPUT_PREFIX = re.compile(r'\{\s*"input"\s*:\s*"')
_MAX_PREFIX_LENGTH = 64
_HIGH_SURROGATE = r"\\u[dD][89abAB]"
_COMPLETE_CHARACTERS = re.compile(
    rf'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|(?!\\u[dD][89a-fA-F])\\u[0-9a-fA-F]{{4}}'
    rf"|{_HIGH_SURROGATE}[0-9a-fA-F]{{2}}\\u[dD][c-fC-F][0-9a-fA-F]{{2}})*"
)
_MAX_ESCAPE_LENGTH = 12


class CustomInputDecoder:
    """Extracts the `input` string from the argument deltas of one tool call."""

    def __init__(self) -> None:
        self._sent_deltas: list[str] = []
        self._buffer: str | None = ""  # None if no more can be decoded until the call ends
        self._is_in_string = False

    def decode_delta(self, arguments: str) -> str:
        """Return the input text that the delta `arguments` adds."""
        if self._buffer is None:
            return ""
        buffer = self._buffer + arguments
        if not self._is_in_string:
            if not (prefix := _INPUT_PREFIX.match(buffer)):
                self._buffer = buffer if len(buffer) < _MAX_PREFIX_LENGTH else None
                return ""
            self._is_in_string, buffer = True, buffer[prefix.end() :]
        match = _COMPLETE_CHARACTERS.match(buffer)
        end = match.end() if match else 0
        self._buffer = buffer[end:] if len(buffer) - end < _MAX_ESCAPE_LENGTH else None
        self._sent_deltas.append(json.loads(f'"{buffer[:end]}"'))
        return self._sent_deltas[-1]

    def get_remaining_text(self, text: str) -> str:
        """Return the unsent suffix of the final input `text`, or "" if the sent text differs.

        If the arguments are malformed, `text` is the raw arguments.
        """
        sent_text = "".join(self._sent_deltas)
        return text[len(sent_text) :] if text.startswith(sent_text) else ""
