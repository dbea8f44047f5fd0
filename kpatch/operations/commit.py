"""Commit a plan: build its generated files, write them, and read the result back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from kpatch.api.file_content import BuiltFile
from kpatch.api.host import Host
from kpatch.discovery.module_loader import attribute_errors_to
from kpatch.errors import CommandFailedError
from kpatch.operations.context import MessageCallback, OperationContext
from kpatch.paths import get_cache_directory
from kpatch.planning.install_comparison import InstallComparison
from kpatch.planning.plan import compute_patch_digest, compute_recipe_digest
from kpatch.planning.status import InstallStatus
from kpatch.store.install import Install
from kpatch.store.record import Record
from kpatch.store.transaction import ExpectedFile, prepare_transaction
from kpatch.store.writer import commit_transaction


class WriteResult(NamedTuple):
    install: Install
    """The install after the write."""
    changed: bool
    removed: tuple[str, ...]


def create_host(install_status: InstallStatus, progress: MessageCallback) -> Host:
    target = install_status.install.target
    root = target.package_directory.parent
    return Host(target.python, root, get_cache_directory(), install_status.architectures, progress)


def write_plan(
    install_status: InstallStatus, comparison: InstallComparison, context: OperationContext
) -> WriteResult:
    """Build the files of the plan in `comparison`, and write them in one transaction."""
    install, plan = install_status.install, comparison.plan
    files = {path: _get_recorded_file(install, path) for path in comparison.retained_paths}
    for path in sorted(plan.changes.keys() - comparison.retained_paths):
        change = plan.changes[path]
        planned = change.planned_content
        if not isinstance(planned, BuiltFile):
            files[path] = ExpectedFile(planned, change.authors)
        elif comparison.is_on_disk(path):
            files[path] = _get_recorded_file(install, path)._replace(patches=change.authors)
        else:
            with attribute_errors_to(change.steps[-1].patch):
                content = bytes(planned.build(create_host(install_status, context.progress)))
            files[path] = ExpectedFile(content, change.authors, compute_recipe_digest(planned))
    write_result = _write_files(
        install, files, _build_record(install_status, comparison) if files else None, context.warn
    )
    return write_result._replace(
        removed=tuple(
            patch_id for patch_id in write_result.removed if patch_id not in comparison.renamed
        )
    )


def restore_originals(install: Install, warn: MessageCallback) -> WriteResult:
    return _write_files(install, {}, None, warn)


def _write_files(
    before: Install, files: Mapping[str, ExpectedFile], record: Record | None, warn: MessageCallback
) -> WriteResult:
    changed = commit_transaction(prepare_transaction(before, files, record), warn)
    # Read the install again, to report its actual state and not the intended one.
    after = Install(before.target)
    has_stale_module = not after.replicas.aiter_modules.matches_record(after.record)
    if after.get_problems() or after.get_paths_by_condition("undone") or has_stale_module:
        raise CommandFailedError(
            "The install changed while it was being written.", hint="Run `kpatch status`."
        )
    remaining_ids = set(after.record.applied_ids)
    return WriteResult(
        after,
        changed,
        tuple(patch_id for patch_id in before.record.applied_ids if patch_id not in remaining_ids),
    )


def _get_recorded_file(install: Install, path: str) -> ExpectedFile:
    entry = install.record.files[path]
    return ExpectedFile(install.current_contents[path], entry.patches, entry.recipe)


def _build_record(install_status: InstallStatus, comparison: InstallComparison) -> Record:
    old_record, plan = install_status.install.record, comparison.plan
    patches, digests = {}, {}
    for patch_id in install_status.results:
        result = plan.results.get(patch_id)
        if result is None:
            patches[patch_id], digests[patch_id] = (
                old_record.patches[patch_id],
                old_record.digests[patch_id],
            )
        else:
            status = "applied" if result.status == "pending" else result.status
            patches[patch_id] = replace(result, status=status)
            digests[patch_id] = compute_patch_digest(patch_id, plan, install_status.catalog)
    record = Record(
        install_status.install.version,
        patches=patches,
        digests=digests,
        consulted=plan.consulted,
        architectures=plan.architectures,
        packages=plan.packages,
        native_cache=plan.native_cache,
    )
    if not any(old_record.files[path].recipe for path in comparison.retained_paths):
        return record
    # A retained library keeps the inputs that it was built from.
    return replace(
        record,
        architectures=plan.architectures or old_record.architectures,
        packages={**plan.packages, **old_record.packages},
        native_cache=plan.native_cache or old_record.native_cache,
    )
