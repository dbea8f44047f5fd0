"""Apply the selected patches in one transaction."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kpatch.operations.context import OperationContext
from kpatch.operations.preconditions import WriteRefusedError, find_blocking_error
from kpatch.planning.status import InstallStatus
from kpatch.result import PatchResult
from kpatch.store.install import Install


class ApplyResult(NamedTuple):
    install_status: InstallStatus
    """The patches' states after the write."""
    written: tuple[str, ...]
    """The ids of the patches that were pending before the write."""
    removed: tuple[str, ...]
    changed: bool


def apply_patches(context: OperationContext, *, force: bool = False) -> ApplyResult:
    with context.open_install(exclusive=True) as install:
        context.progress(install.title)
        return apply_to_install(context, install, force=force)


def apply_to_install(
    context: OperationContext, install: Install, *, force: bool = False
) -> ApplyResult:
    """Apply the selected patches to `install`. The caller must hold the exclusive lock."""
    before = plan_write(context, install, force=force)
    if before.comparison is None:
        return ApplyResult(before, written=(), removed=(), changed=False)
    from kpatch.operations.commit import write_plan

    write_result = write_plan(before, before.comparison, context)
    results = {
        patch_id: _mark_applied(result, write_result.install)
        for patch_id, result in before.results.items()
    }
    after = replace(before, install=write_result.install, results=results, comparison=None)
    written = tuple(result.id for result in before.results.values() if result.status == "pending")
    return ApplyResult(after, written, write_result.removed, write_result.changed)


def plan_write(
    context: OperationContext,
    install: Install,
    *,
    force: bool = False,
    replan: bool = False,
    use_plan_cache: bool = False,
) -> InstallStatus:
    """Plan what `apply` would write. Raise `WriteRefusedError` if a precondition fails."""
    install_status = context.compute_status(
        install, force=force, replan=replan, use_plan_cache=use_plan_cache
    )
    context.report_warnings(install_status.warnings + install.get_problems(include_edits=False))
    if blocking_error := find_blocking_error(install_status, force=force):
        raise WriteRefusedError(blocking_error, install_status)
    return install_status


def _mark_applied(result: PatchResult, install: Install) -> PatchResult:
    if result.status != "pending":
        return result
    recorded = install.record.patches.get(result.id)
    return replace(result, status="applied", reason=recorded.reason if recorded else "")
