"""Count kpatch's parser invocations in vLLM's tool parser metric."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kpatch.api.hooks.declared import exists, real

from ..parsing.parts import ParserDelta
from ..surface.parsers import record_invocation

_last_counter: Any = None
"""The counter that vLLM selected last. It stays None if the hook that sets it is skipped."""


def capture_counter(counter: Any) -> Any:
    """Save and return `counter`, which vLLM has selected by its labels."""
    global _last_counter
    _last_counter = counter
    return counter


class InvocationRecorder:
    """Counts the invocations for one choice. vLLM looks up each set of labels only once."""

    def __init__(self, request: object) -> None:
        self._request = request
        self._counters: dict[tuple[bool, bool], Any] = {}

    def record_invocation(self, has_call: bool, is_streaming: bool) -> None:
        """Count a complete output, or a delta after the reasoning."""
        if counter := self._counters.get((has_call, is_streaming)):
            counter.inc()
        elif record := _get_invocation_recorder():
            capture_counter(None)
            record(is_tool_called=has_call, is_streaming=is_streaming, request=self._request)
            self._counters[has_call, is_streaming] = _last_counter


def record_parser_invocation(
    parts: list[ParserDelta], request: object, *, is_streaming: bool
) -> None:
    """Count one invocation that returned `parts`, for a caller that has no recorder."""
    has_call = any(part.kind == "call" for part in parts)
    InvocationRecorder(request).record_invocation(has_call, is_streaming)


@cache
def _get_invocation_recorder() -> Callable[..., None] | None:
    """Return vLLM's function that increments the metric, or None if the release has none."""
    return real(record_invocation) if exists(record_invocation) else None
