"""Errors with HTTP status 400, in the format of each API.

vLLM's errors for a prompt that is too long get the error code that makes agents compact their
history.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_PROMPT_TOO_LONG_PATTERN = re.compile(
    r"This model's maximum context length is|Input length \(\d+\) exceeds"
    r"|The engine prompt length \d+ exceeds|The \w+ prompt \(length \d+\)"
)
# vLLM reports this if the prompt has exactly the context length, so no output token fits.
_ZERO_MAX_TOKENS_MESSAGE = "max_tokens must be at least 1, got 0"
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class InvalidRequestError(Exception):
    """An invalid request. `code` is the official API's error code, which some clients handle."""

    def __init__(self, message: str, *, parameter: str, code: str) -> None:
        super().__init__(message)
        self.parameter, self.code = parameter, code

    def to_openai_body(self) -> dict[str, Any]:
        return {
            "error": {**self._build_common_fields(), "param": self.parameter, "code": self.code}
        }

    def to_anthropic_body(self) -> dict[str, Any]:
        return {
            "type": "error",
            "error": {**self._build_common_fields(), "details": {"error_code": self.code}},
        }

    def _build_common_fields(self) -> dict[str, str]:
        return {"type": "invalid_request_error", "message": str(self)}


def detect_context_overflow(message: str, request: Mapping[str, Any]) -> InvalidRequestError | None:
    """Return a `context_length_exceeded` error if vLLM's `message` reports one, or else None."""
    if message.startswith(_ZERO_MAX_TOKENS_MESSAGE) and all(
        request.get(key) not in (0, "0") for key in _MAX_TOKENS_FIELDS
    ):
        message = "The prompt fills this model's context length, so no output token fits."
    elif not _PROMPT_TOO_LONG_PATTERN.match(message):
        return None
    parameter = "input" if "input" in request else "messages"
    return InvalidRequestError(
        f"prompt is too long: {message}", parameter=parameter, code="context_length_exceeded"
    )


def get_error_message(response_body: bytes) -> str:
    """Return the message from an error body of any of the three APIs, or "" if it has none."""
    try:
        return str(json.loads(response_body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return ""
