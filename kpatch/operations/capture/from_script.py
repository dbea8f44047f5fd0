"""Collect the changes that a script makes to an install, then restore the install."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.capture.model import CapturedEdits, CaptureOptions, is_backup
from kpatch.operations.capture.packages import select_packages
from kpatch.operations.capture.script import collect_identifiers, run_script
from kpatch.operations.capture.unprotected_files import UnprotectedChanges, UnprotectedFiles
from kpatch.operations.context import OperationContext
from kpatch.operations.local_changes import replan_applied_changes
from kpatch.paths import is_patchable, split_path
from kpatch.store.install import Install, describe_manual_edits
from kpatch.store.snapshot import FileDifference, Snapshot, SnapshotPackage


def collect_script_edits(
    context: OperationContext, install: Install, options: CaptureOptions, command: str
) -> CapturedEdits:
    """Run `command` on a snapshot-protected install, restore the install, and return the edits."""
    if edited_paths := install.get_paths_by_condition("edited"):
        raise CommandFailedError(
            f"{describe_manual_edits(edited_paths)}.",
            hint="The script was not run. Capture that edit first, without --run.",
        )
    site = install.target.package_directory.parent
    identifiers = collect_identifiers(command, install.environment.is_in_package)
    packages = select_packages(install, options.packages, identifiers)
    snapshot_packages = {
        package: _prepare_snapshot_package(install, package) for package in packages
    }
    context.progress(f"Saving a snapshot of {', '.join(packages)}")
    snapshot = Snapshot(site)
    unprotected_files = UnprotectedFiles(
        install.environment.list_import_roots(),
        [package.directory for package in snapshot_packages.values()],
    )
    snapshot.save_packages(snapshot_packages)
    try:
        with snapshot.hold_lock() as lock_descriptor:
            failure = run_script(command, install.target, context.progress, lock_descriptor)
    finally:
        differences, reinstalled = snapshot.restore_packages()
    unprotected_changes = unprotected_files.find_changes()
    if unprotected_changes.ignorable_paths:
        context.warn(
            "These changes to a checkout were neither captured nor undone: "
            f"{format_truncated_list(unprotected_changes.ignorable_paths)}."
        )
    if reinstalled or unprotected_changes.installed_paths or unprotected_changes.checkout_paths:
        raise _build_out_of_scope_error(failure, reinstalled, unprotected_changes)
    if failure:
        raise CommandFailedError(
            f"The script {failure}.", hint="The install was restored, and nothing was captured."
        )
    changes = _select_capturable_changes(context, options, differences)
    if modified_paths := [
        path
        for path, (before, _) in changes.items()
        if path not in install.record.files
        and install.classifier.is_as_shipped(path, before) is False
    ]:
        context.warn(
            f"{format_truncated_list(modified_paths)} differed from RECORD before the script ran. "
            "The diff starts from that content, and `revert` returns to it."
        )
    description = (
        f"Changes made by this command to vLLM {install.version}: {' '.join(command.split())}"
    )
    return CapturedEdits(
        changes, {}, replan_applied_changes(context, install, changes), description
    )


def undo_interrupted_script(context: OperationContext) -> None:
    """Restore the snapshot that an interrupted `capture --run` left, if there is one."""
    site = context.target.package_directory.parent
    snapshot = Snapshot(site)
    if snapshot.exists:
        # Back up the files first. They may contain later manual edits, which cannot be
        # distinguished from those of the script.
        names = (f"script-{number}" for number in range(1, 1 << 20))
        directory = site / "vllm-kpatch-edits"
        backup_directory = next(
            directory / name for name in names if not (directory / name).exists()
        )
        with snapshot.hold_lock():
            differences, _ = snapshot.restore_packages(backup_directory=backup_directory)
        backup_note = (
            f" The modified files are backed up in {backup_directory}."
            if backup_directory.exists()
            else ""
        )
        restored_files = format_truncated_list(list(differences)) or "no file had changed"
        context.warn(f"Rolled back an interrupted `capture --run`: {restored_files}.{backup_note}")


def _prepare_snapshot_package(install: Install, package: str) -> SnapshotPackage:
    directory = install.environment.find_directory(package)
    assert directory is not None
    for parent, subdirectories, _ in os.walk(directory):
        for path in (Path(parent), *(Path(parent, name) for name in subdirectories)):
            if path.is_symlink() and not path.resolve().is_relative_to(directory.parent.resolve()):
                raise KpatchError(
                    f"{path} is a symlink that points outside the install, to {path.resolve()}.",
                    hint="The script was not run, because other environments may share that "
                    "directory. "
                    "Replace the link with a copy.",
                )
    return SnapshotPackage(directory, install.environment.find_dist_record_path(package))


def _build_out_of_scope_error(
    failure: str, reinstalled: list[str], changes: UnprotectedChanges
) -> KpatchError:
    failure_prefix = f"{failure}, and " if failure else ""
    if reinstalled:
        return KpatchError(
            f"The script {failure_prefix}reinstalled {format_truncated_list(reinstalled)}, which a "
            "diff cannot represent.",
            hint="The reinstallation was not undone, but all other changes were. Remove that step "
            "from the script.",
        )
    if changes.checkout_paths:
        paths = format_truncated_list([*changes.checkout_paths, *changes.installed_paths])
        return KpatchError(
            f"The script {failure_prefix}changed {paths}, in the checkout of an editable install. "
            "kpatch patches only the package's own directory there.",
            hint="That change was not undone, but all other changes were. Nothing was captured. "
            "Restore the checkout with git. Then remove that step from the script, and commit its "
            "change to the checkout instead.",
        )
    packages = dict.fromkeys(
        split_path(path)[0]
        for path in changes.installed_paths
        if "/" in path and path.endswith(".py")
    )
    package_options = "".join(f" --package {package}" for package in packages)
    return KpatchError(
        f"The script {failure_prefix}changed {format_truncated_list(changes.installed_paths)}, "
        "which the snapshot does not include.",
        hint="That change was not undone, but all other changes were. Nothing was captured. "
        + (
            f"Reinstall or restore the package, and run the command again with{package_options}."
            if packages
            else "A diff can contain only the text files of a package. Remove that step from the "
            "script."
        ),
    )


def _select_capturable_changes(
    context: OperationContext, options: CaptureOptions, differences: Mapping[str, FileDifference]
) -> dict[str, tuple[bytes | None, bytes | None]]:
    changes, skipped_changes = {}, []
    for path, difference in differences.items():
        if options.is_excluded(path) or not is_patchable(split_path(path)[1]):
            continue
        if difference.is_link:
            raise KpatchError(
                f"The script made {path} a link, which a diff cannot represent.",
                hint="The install was restored. Make the script copy the file, or use --exclude.",
            )
        if difference.before == difference.after:
            skipped_changes.append(f"the mode of {path}")
        elif difference.before is None and is_backup(path):
            skipped_changes.append(path)
        else:
            changes[path] = (difference.before, difference.after)
    if skipped_changes:
        context.warn(
            "These changes were reverted and not captured: "
            f"{format_truncated_list(skipped_changes)}."
        )
    return changes
