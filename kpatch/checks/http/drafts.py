"""Check the acceptance rate of draft tokens.

A broken draft model does not change responses, so the rate is its only symptom.
"""

from kpatch.checks.http.metrics import DraftCounts, Metrics
from kpatch.checks.result import CheckResult

DEFAULT_MIN_ACCEPTANCE = 0.05
"""Below this rate, speculative decoding only slows the server down."""
_MIN_DRAFTED_TOKENS = 300


def check_drafts(before: Metrics, after: Metrics, min_acceptance: float | None) -> CheckResult:
    """Check the rate since the server started, and the rate between `before` and `after`.

    If `min_acceptance` is None, the default applies, and too few draft tokens are not a failure.
    """
    total = after.drafts
    if total.acceptance_rate is None:
        message = (
            after.error_message
            or "/metrics counts no draft tokens: speculative decoding or statistics are off"
        )
        if min_acceptance:
            return CheckResult("drafts", "failed", f"{message}; expected {min_acceptance:.1%}")
        return CheckResult("drafts", "not run", message, needed=False)
    rates = [total.acceptance_rate]
    detail = f"acceptance rate {rates[0]:.1%}, of {total.drafted} drafted tokens since the start"
    recent = DraftCounts(
        total.drafted - before.drafts.drafted, total.accepted - before.drafts.accepted
    )
    if recent.acceptance_rate is not None and 0 <= recent.acceptance_rate <= 1:
        detail += f"; {recent.acceptance_rate:.1%} of {recent.drafted} during these checks"
        if recent.drafted >= _MIN_DRAFTED_TOKENS:
            rates.append(recent.acceptance_rate)
    threshold = DEFAULT_MIN_ACCEPTANCE if min_acceptance is None else min_acceptance
    if min(rates) >= threshold:
        return CheckResult("drafts", "passed", detail)
    if min_acceptance is None and total.drafted < _MIN_DRAFTED_TOKENS:
        message = f"{detail}; a result needs {_MIN_DRAFTED_TOKENS} drafted tokens"
        return CheckResult("drafts", "not run", message, needed=False)
    message = f"fewer than {threshold:.1%} of the draft tokens are accepted: {detail}"
    return CheckResult("drafts", "failed", message)
