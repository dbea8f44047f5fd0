"""Revert some or all patches of an install."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kpatch.discovery.selection import Selection
from kpatch.environment.package import get_display_name
from kpatch.errors import KpatchError
from kpatch.operations.commit import WriteResult, restore_originals, write_plan
from kpatch.operations.context import OperationContext
from kpatch.operations.preconditions import build_drift_error, find_install_error
from kpatch.paths import split_path
from kpatch.planning.record_cache import find_renamed_diffs
from kpatch.result import PatchResult
from kpatch.store.install import Install
from kpatch.store.local_changes import EditKind, find_changed_files


class RevertResult(NamedTuple):
    install: Install
    """The install after the revert."""
    changed: bool
    removed: tuple[str, ...]
    is_partial: bool
    """Whether the selection excluded some of the applied patches."""
    differences: Mapping[str, Mapping[str, EditKind] | None]
    """After a full revert, each package's files that differ from its RECORD; None if it has none.
    """


def revert_patches(context: OperationContext, *, force: bool = False) -> RevertResult:
    with context.open_install(exclusive=True) as install:
        context.progress(install.title)
        applied_ids = install.record.applied_ids
        selected_ids = context.selection.get_selected_ids(context.catalog, applied_ids)
        renamed = find_renamed_diffs(install.record, context.catalog)
        selected_ids += [
            old_id
            for old_id, new_id in renamed.items()
            if new_id in selected_ids and context.selection.only
        ]
        remaining_ids = tuple(patch_id for patch_id in applied_ids if patch_id not in selected_ids)
        if error := find_install_error(install, force=force):
            raise error
        for package in map(get_display_name, install.reinstalled_packages):
            if remaining_ids:
                raise KpatchError(
                    f"{package} was reinstalled since the last apply, so a partial revert is not "
                    "possible.",
                    hint="Run `kpatch revert` to clear the stale record, or `kpatch apply`.",
                )
            context.warn(
                f"{package} was reinstalled since the last apply; its files are not modified."
            )
        if not remaining_ids:
            write_result = restore_originals(install, context.warn)
        elif len(remaining_ids) == len(applied_ids) and not install.is_interrupted:
            write_result = WriteResult(install, changed=False, removed=())
        else:
            remaining_context = context._replace(selection=Selection(only=remaining_ids))
            install_status = remaining_context.compute_status(
                install, remove=selected_ids, force=force, replan=True
            )
            # A patch that requires a reverted patch is now inapplicable, and is reverted too.
            if drifted := install_status.write_evaluation.drifted:
                raise build_drift_error(drifted)
            assert install_status.comparison is not None
            write_result = write_plan(install_status, install_status.comparison, context)
        restored_packages = (
            install.replicas.patched_packages if write_result.changed and not remaining_ids else ()
        )
        differences = (
            _find_record_differences(write_result.install, restored_packages)
            if restored_packages
            else {}
        )
        return RevertResult(
            write_result.install,
            write_result.changed,
            write_result.removed,
            bool(remaining_ids),
            differences,
        )


def _find_record_differences(
    install: Install, packages: Sequence[str]
) -> dict[str, Mapping[str, EditKind] | None]:
    changed = find_changed_files(install, packages)
    return {
        package.name: {
            path: kind for path, kind in changed.items() if split_path(path)[0] == package.name
        }
        if package.dist_records
        else None
        for package in filter(None, map(install.environment.find_package, packages))
    }


def compute_states_after_revert(
    context: OperationContext, revert_result: RevertResult
) -> tuple[PatchResult, ...]:
    """Return the state of every patch. This plans all patches, so `revert_patches` omits it."""
    install = revert_result.install
    offline_options = context.source_options._replace(can_download=False)
    context = context._replace(selection=Selection(), source_options=offline_options)
    try:
        return context.compute_status(install).selected
    except KpatchError as error:  # An invalid patch file must not fail a completed revert.
        context.warn(str(error))
        return tuple(install.record.patches[patch_id] for patch_id in install.record.applied_ids)
