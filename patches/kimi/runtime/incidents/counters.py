"""The Prometheus counters of repairs and invalid calls."""

import functools
from collections.abc import Collection, Iterable
from typing import Any, get_args

from ..parsing.call_validation import INVALID_REASONS
from ..parsing.parts import RepairKind


class LabeledCounter:
    """A counter with vLLM's label `model_name`, and one more label that has fixed values."""

    def __init__(self, name: str, description: str, label: str, values: Iterable[str]) -> None:
        self._name, self._description, self._label, self._values = name, description, label, values
        self._model_name = ""

    @functools.cached_property
    def _counter(self) -> Any:
        # Import lazily, because vLLM must first configure the multiprocess metrics directory.
        from prometheus_client import Counter

        return Counter(self._name, self._description, ["model_name", self._label])

    def create_series(self, model_name: str) -> None:
        """Export each label value at zero, because `rate` misses the first sample of a series."""
        self._model_name = model_name
        for value in self._values:
            self._counter.labels(model_name, value)

    def increment_series(self, values: Iterable[str]) -> None:
        for value in values:
            self._counter.labels(self._model_name, value).inc()


REPAIRS = LabeledCounter(
    "kpatch_repairs",
    "Responses that kpatch repaired, by kind of repair.",
    "kind",
    get_args(RepairKind),
)
INVALID_CALLS = LabeledCounter(
    "kpatch_invalid_calls",
    "Tool calls that reached the client although they are invalid for its tools, by reason.",
    "reason",
    INVALID_REASONS,
)


def create_counters(model_name: str, active_patches: Collection[str]) -> None:
    """Create both counters. server-info calls this when an API server sets up /metrics."""
    if "kimi-parsers" in active_patches:
        for counter in (REPAIRS, INVALID_CALLS):
            counter.create_series(model_name)
