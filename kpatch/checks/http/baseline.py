"""Compare the results of `--requests` with those in an earlier JSON report."""

import json
import math
from pathlib import Path

from kpatch.checks.http.workload import WorkloadSummary
from kpatch.checks.result import CheckResult
from kpatch.errors import KpatchError

_SIGNIFICANCE_LEVEL = 0.01
_Share = tuple[int, int]
"""A count, and the total that it is a part of."""


def read_baseline(path: Path) -> WorkloadSummary:
    """Return the summary in the report at `path`."""
    try:
        fields = json.loads(path.read_bytes())["requests"]
        summary = WorkloadSummary(*(fields[key] for key in WorkloadSummary._fields))
        summary.format_rows()
        if all(0 <= count <= total for count, total in _get_fault_shares(summary).values()):
            return summary
        problem = "its counts under `requests` are inconsistent"
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno} is not JSON ({error.msg})"
    except (ValueError, TypeError, KeyError, RecursionError):
        problem = "it has no results of --requests"
    raise KpatchError(
        f"{path} is not a baseline: {problem}.",
        hint="Create one with `kpatch verify --url URL --requests FILE --json > REPORT`.",
    )


def check_baseline(baseline: WorkloadSummary, current: WorkloadSummary) -> CheckResult:
    """Fail if a share in `current` is worse than in `baseline` by more than sampling error."""
    baseline_shares = _get_fault_shares(baseline)
    regressions = [
        fault
        for fault, share in _get_fault_shares(current).items()
        if compute_p_value(baseline_shares[fault], share) < _SIGNIFICANCE_LEVEL
    ]
    lines = [
        f"more {' and more '.join(regressions)} than in the baseline"
        if regressions
        else "no share is worse than in the baseline by more than sampling error"
    ]
    baseline_rows = {"": "BASELINE", **baseline.format_rows()}
    current_rows = {"": "NOW", **current.format_rows()}
    label_width, width = max(map(len, baseline_rows)), max(map(len, baseline_rows.values()))
    lines += (
        f"{label:{label_width}}  {text:{width}}  {current_rows[label]}"
        for label, text in baseline_rows.items()
    )
    if baseline.digest != current.digest:
        lines.append("the baseline was measured with other requests")
    return CheckResult("baseline", "failed" if regressions else "passed", "\n".join(lines))


def _get_fault_shares(summary: WorkloadSummary) -> dict[str, _Share]:
    """Return the shares for which a higher value is worse.

    The calls of one reply are not independent samples, so invalid calls are counted by reply.
    """
    return {
        "errors": (summary.errors, summary.requests),
        "cut replies": (summary.cut_replies, summary.replies),
        "replies without calls": (summary.replies - summary.replies_with_calls, summary.replies),
        "invalid calls": (summary.replies_with_invalid_calls, summary.replies_with_calls),
    }


def compute_p_value(baseline: _Share, current: _Share) -> float:
    """Return the p-value of Fisher's one-sided exact test that `current` is the higher share."""
    (baseline_count, baseline_total), (count, total) = baseline, current
    combined_count = baseline_count + count
    log_denominator = _compute_log_binomial(baseline_total + total, combined_count)
    return sum(
        math.exp(
            _compute_log_binomial(total, extreme_count)
            + _compute_log_binomial(baseline_total, combined_count - extreme_count)
            - log_denominator
        )
        for extreme_count in range(count, int(min(total, combined_count)) + 1)
    )


def _compute_log_binomial(total: int, count: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
