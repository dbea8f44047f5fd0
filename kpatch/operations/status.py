"""Compute the state of each patch on an install."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from kpatch.errors import CommandFailedError
from kpatch.operations.context import OperationContext
from kpatch.operations.preconditions import find_blocking_error
from kpatch.planning.status import InstallStatus

if TYPE_CHECKING:
    from kpatch.store.local_changes import EditKind


class StatusResult(NamedTuple):
    install_status: InstallStatus
    blocking_error: CommandFailedError | None
    """The error that would prevent `apply` from writing."""
    edits: Mapping[str, EditKind] | None
    """The manually edited files, or None if they were not requested."""


def get_status(context: OperationContext, *, with_edits: bool = False) -> StatusResult:
    with context.open_install() as install:
        install_status = context.compute_status(install, use_plan_cache=True)
        context.report_warnings(install_status.warnings + install.get_problems(include_edits=False))
        edits = None
        if with_edits:
            from kpatch.operations.local_changes import find_manual_edits

            edits = find_manual_edits(context, install)
        return StatusResult(install_status, find_blocking_error(install_status), edits)
