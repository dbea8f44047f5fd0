"""The result of a check, for both local installs and running servers."""

from typing import Literal, NamedTuple

CheckStatus = Literal["passed", "failed", "not run"]


class CheckResult(NamedTuple):
    name: str
    status: CheckStatus
    detail: str
    needed: bool = True
    """False if the check did not run and is not required."""

    @property
    def is_ok(self) -> bool:
        return self.status == "passed" or not self.needed


def check_fingerprint(actual: str, expected: str) -> CheckResult:
    if actual == expected.strip().lower():
        return CheckResult("fingerprint", "passed", actual)
    return CheckResult("fingerprint", "failed", f"expected {expected!r}, found '{actual}'")
