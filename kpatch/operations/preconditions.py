"""Check the preconditions of a write, and build the error for each one that fails."""

from __future__ import annotations

from collections.abc import Sequence

from kpatch.environment.tested_releases import describe_newest_tested
from kpatch.errors import CommandFailedError
from kpatch.planning.status import InstallStatus
from kpatch.result import PatchResult
from kpatch.store.install import INTERRUPTED_CAPTURE_MESSAGE, Install, describe_manual_edits

MANUAL_EDITS_HINT = (
    "Keep the edit with `kpatch capture NAME --patches DIR`, or pass "
    "--force to `apply` or `revert`, which discards it and saves a backup."
)


class WriteRefusedError(CommandFailedError):
    """A precondition of the write failed. `install_status` has the patch states for the report."""

    def __init__(self, error: CommandFailedError, install_status: InstallStatus) -> None:
        super().__init__(error.message, hint=error.hint)
        self.install_status = install_status


def find_blocking_error(
    install_status: InstallStatus, *, force: bool = False
) -> CommandFailedError | None:
    """Return the error that prevents `apply` from writing, or None."""
    if error := find_install_error(install_status.install, force=force):
        return error
    evaluation = install_status.write_evaluation
    if evaluation.can_write:
        return None
    if evaluation.drifted:
        return build_drift_error(evaluation.drifted)
    if evaluation.inapplicable_required:
        return CommandFailedError(
            "\n".join(
                f"{result.id} is required, but inapplicable: {result.reason}"
                for result in evaluation.inapplicable_required
            ),
            hint="Nothing was written.",
        )
    return CommandFailedError(
        "No selected patch applies to this vLLM, and none is upstream.",
        hint="Check the target and the selection: `kpatch status` gives each patch's reason.",
    )


def build_drift_error(drifted: Sequence[PatchResult]) -> CommandFailedError:
    from shlex import quote

    skip_options = " ".join(f"--skip {quote(result.id)}" for result in drifted)
    lines = (
        f"{result.id}: drift: {line}" for result in drifted for line in result.reason.splitlines()
    )
    return CommandFailedError(
        "\n".join(lines),
        hint="Nothing was written. Update kpatch or the patch (`kpatch rebase` moves diffs to "
        f"another release), or skip the patch: {skip_options}\n{describe_newest_tested()}",
    )


def find_install_error(install: Install, *, force: bool) -> CommandFailedError | None:
    """Return the error that prevents any write, regardless of the selected patches, or None."""
    if install.has_interrupted_capture:
        return CommandFailedError(INTERRUPTED_CAPTURE_MESSAGE, hint="Nothing was written.")
    if force or not (edited := install.get_paths_by_condition("edited")):
        return None
    return CommandFailedError(
        f"{describe_manual_edits(edited)}.", hint=f"Nothing was written. {MANUAL_EDITS_HINT}"
    )
