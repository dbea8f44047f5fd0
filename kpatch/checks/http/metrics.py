"""Read a server's fingerprint, patches and speculative decoding counters from /metrics."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kpatch.checks.http.endpoint import Endpoint, RequestFailedError
from kpatch.checks.result import CheckResult, check_fingerprint
from kpatch.discovery.selection import matches_any_pattern
from kpatch.errors import suggest_name

_SAMPLE = re.compile(r"^([\w:]+)(?:\{(.*)\})? ([-+\d.eE]+)(?: \d+)?\r?$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class DraftCounts(NamedTuple):
    """Counts of draft tokens since the server started."""

    drafted: int
    accepted: int

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted > 0 else None


class Metrics(NamedTuple):
    patches_by_fingerprint: dict[str, list[str]]
    drafts: DraftCounts
    error_message: str = ""
    """Why the metrics could not be read."""
    inactive: tuple[str, ...] = ()
    """One line for each reason why patches are inactive in this server, with their ids."""


def read_metrics(endpoint: Endpoint) -> Metrics:
    """Fetch and parse /metrics. A failure is returned in `error_message`, and is not raised."""
    try:
        response = endpoint.send("/metrics")
    except RequestFailedError as error:
        return Metrics({}, DraftCounts(0, 0), str(error))
    if response.status != 200 or response.is_html:
        return Metrics({}, DraftCounts(0, 0), f"/metrics returned {response.summary}")
    samples = _SAMPLE.findall(response.text)
    info_labels = [
        dict(_LABEL.findall(labels)) for name, labels, _ in samples if name == "kpatch_info"
    ]

    def sum_token_counter(kind: str) -> int:
        metric_name = f"vllm:spec_decode_num_{kind}_tokens_total"
        try:
            return int(sum(float(value) for name, _, value in samples if name == metric_name))
        except (ValueError, OverflowError):
            return 0

    return Metrics(
        {info.get("fingerprint", ""): info.get("patches", "").split(",") for info in info_labels},
        DraftCounts(sum_token_counter("draft"), sum_token_counter("accepted")),
        inactive=tuple(filter(None, info_labels[0].get("inactive", "").split(" | ")))
        if info_labels
        else (),
    )


def check_server_fingerprint(readings: tuple[Metrics, ...], expected: str | None) -> CheckResult:
    """Check that all `readings` have the same fingerprint, and that it equals `expected`.

    Behind a load balancer, each reading may come from a different server.
    """
    for metrics in readings:
        if not metrics.patches_by_fingerprint:
            message = metrics.error_message or (
                "/metrics has no kpatch_info: this vLLM is stock or lacks the patch server-info, "
                "or the server was not restarted after `kpatch apply`"
            )
            return CheckResult("fingerprint", "failed", message)
    patches_by_fingerprint = {
        fingerprint_label: patch_ids
        for metrics in readings
        for fingerprint_label, patch_ids in metrics.patches_by_fingerprint.items()
    }
    if len(patches_by_fingerprint) > 1:
        return CheckResult(
            "fingerprint", "failed", f"the servers differ: {', '.join(patches_by_fingerprint)}"
        )
    ((fingerprint, patches),) = patches_by_fingerprint.items()
    result = check_fingerprint(fingerprint, fingerprint if expected is None else expected)
    lines = [f"{result.detail}, with {', '.join(patches)}"]
    lines += (f"not active: {line}" for line in readings[0].inactive)
    return result._replace(detail="\n".join(lines))


def check_required_patches(readings: tuple[Metrics, ...], patterns: Sequence[str]) -> CheckResult:
    """Check that each id or glob in `patterns` matches active patches, and only those."""
    errors = [
        error
        for metrics in readings
        for pattern in patterns
        for error in _find_requirement_errors(metrics, pattern)
    ]
    if errors:
        return CheckResult("require", "failed", "\n".join(dict.fromkeys(errors)))
    return CheckResult("require", "passed", f"active: {', '.join(patterns)}")


def _find_requirement_errors(metrics: Metrics, pattern: str) -> list[str]:
    if not metrics.patches_by_fingerprint:
        return [f"{pattern} is not active: the server reports no patches"]
    errors = [
        f"{patch_id} is not active: {reason}"
        for patch_ids, _, reason in (line.partition(": ") for line in metrics.inactive)
        for patch_id in patch_ids.split(",")
        # An entry with a colon is a skipped hook of an active patch.
        if ":" not in patch_id and matches_any_pattern(patch_id, [pattern])
    ]
    return errors or [
        f"{pattern} is not applied in the server. {suggest_name(pattern, patch_ids)}"
        for patch_ids in metrics.patches_by_fingerprint.values()
        if not any(matches_any_pattern(patch_id, [pattern]) for patch_id in patch_ids)
    ]
