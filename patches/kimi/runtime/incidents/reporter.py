"""Count, log and save each response that has a repair or an invalid tool call.

The counters and the log lines contain no response text. `recorder` saves it, if that is enabled.
"""

import functools
import json
import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..parsing.call_validation import VALID, validate_calls
from ..parsing.parts import ParserDelta, merge_deltas
from ..parsing.tools import Tool
from . import counters
from .background import BackgroundQueue

logger = logging.getLogger(__name__)

MAX_LINES_PER_MINUTE = 60
_MAX_ID_LENGTH = 200  # the client can set the request id
_PROBE_ID_MARKER = "kpatch-probe-"  # in the id of each request of `kpatch verify --url`
_MAX_QUEUED_CHOICES = 512
# Validation starts this long after a choice ends, so that the event loop sends the response first.
_VALIDATION_DELAY_SECONDS = 0.05

IncidentSaver = Callable[[Sequence[str]], None]
"""Saves a choice in the incident file, given the reason for each of its invalid calls."""


class FinishedChoice(NamedTuple):
    request_id: str
    repair_kinds: Collection[str]
    call_deltas: Sequence[ParserDelta]
    tools: Sequence[Tool]
    is_truncated: bool
    save_incident: IncidentSaver | None


def report_choice(choice: FinishedChoice) -> None:
    """Report the repairs of `choice` now, and its invalid calls later, on another thread."""
    if _PROBE_ID_MARKER in choice.request_id:
        return
    if choice.repair_kinds:
        counters.REPAIRS.increment_series(choice.repair_kinds)
        _REPAIR_LOG.log_response(choice.request_id, choice.repair_kinds)
    if choice.call_deltas:
        start_time = time.monotonic() + _VALIDATION_DELAY_SECONDS
        task = functools.partial(_report_invalid_calls, choice, start_time)
        if get_validation_queue().submit_task(task, "validation is slower than generation"):
            return
    if choice.repair_kinds and choice.save_incident:
        choice.save_incident(())


@functools.cache
def get_validation_queue() -> BackgroundQueue:
    return BackgroundQueue(
        "kpatch-validation", _MAX_QUEUED_CHOICES, "some tool calls are not validated"
    )


def _report_invalid_calls(choice: FinishedChoice, start_time: float) -> None:
    time.sleep(max(start_time - time.monotonic(), 0))
    results = validate_calls(
        [(call.name, call.text) for call in merge_deltas(choice.call_deltas)],
        {tool.name: tool.parameters for tool in choice.tools},
        choice.is_truncated,
    )
    if reasons := [result for result in results if result != VALID]:
        counters.INVALID_CALLS.increment_series(reasons)
        _INVALID_CALL_LOG.log_response(choice.request_id, set(reasons))
    if choice.save_incident and (reasons or choice.repair_kinds):
        choice.save_incident(reasons)


class RateLimitedLog:
    """Logs at most `MAX_LINES_PER_MINUTE` lines per minute, and counts the suppressed lines."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._window_end = 0.0
        self._logged_count = self._suppressed_count = 0

    def log_response(self, request_id: str, labels: Collection[str]) -> None:
        if (now := time.monotonic()) >= self._window_end:
            self._window_end, self._logged_count = now + 60, 0
        if self._logged_count == MAX_LINES_PER_MINUTE:
            self._suppressed_count += 1
            return
        suffix = (
            f" ({self._suppressed_count} before it were not logged)"
            if self._suppressed_count
            else ""
        )
        self._logged_count, self._suppressed_count = self._logged_count + 1, 0
        quoted_id = json.dumps(request_id[:_MAX_ID_LENGTH])
        logger.warning(
            "kpatch: %s %s: %s%s", self._subject, quoted_id, ", ".join(sorted(labels)), suffix
        )


_REPAIR_LOG = RateLimitedLog("repaired reply")
_INVALID_CALL_LOG = RateLimitedLog("invalid call in reply")
