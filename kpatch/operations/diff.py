"""Compute the diffs that `kpatch diff` shows."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from kpatch.diffs.file_diffs import FileDiff, build_file_diff, build_file_diffs, build_summary_diff
from kpatch.diffs.writer import GeneratedHunk
from kpatch.errors import CommandFailedError, format_truncated_list
from kpatch.native.installation import LOADER_PATH
from kpatch.operations.apply import plan_write
from kpatch.operations.context import OperationContext
from kpatch.operations.local_changes import find_manual_edits, load_manual_edits
from kpatch.operations.preconditions import MANUAL_EDITS_HINT
from kpatch.paths import STORE, VLLM, split_path
from kpatch.planning.hunk_authors import HunkAuthors
from kpatch.planning.install_comparison import InstallComparison
from kpatch.planning.plan import PlannedChange
from kpatch.planning.status import InstallStatus
from kpatch.store.install import Install, describe_manual_edits
from kpatch.store.local_changes import find_changed_files


class DiffPreview(NamedTuple):
    install_status: InstallStatus
    diffs: tuple[FileDiff, ...]
    has_pending_changes: bool
    """Whether `apply` would change a file. For a diff of manual edits, whether there are any."""
    blocking_error: CommandFailedError | None = None


def preview_patches(
    context: OperationContext, patterns: Sequence[str] = (), *, with_runtime: bool = True
) -> DiffPreview:
    """Return the diffs of the selected patches, or of the manual edits that block `apply`.

    `patterns` restricts the paths. Without `with_runtime`, one line summarizes the run-time files.
    """
    with context.open_install() as install:
        if edited_paths := install.get_paths_by_condition("edited"):
            blocking_error = CommandFailedError(
                f"{describe_manual_edits(edited_paths)}, so this diff shows that edit.",
                hint=MANUAL_EDITS_HINT,
            )
            diffs = _build_edit_diffs(context, install, edited_paths)
            return DiffPreview(
                context.compute_status(install, use_plan_cache=True),
                diffs,
                has_pending_changes=True,
                blocking_error=blocking_error,
            )
        install_status = plan_write(context, install, replan=True, use_plan_cache=True)
        comparison = install_status.comparison
        assert comparison is not None
        if changed_paths := [
            path for path, kind in find_changed_files(install).items() if kind != "deleted"
        ]:
            context.warn(
                f"RECORD does not match {format_truncated_list(changed_paths, 1)}. Run "
                "`kpatch diff --edits` for details."
            )
        selected_paths = {path for result in install_status.selected for path in result.files}
        selected_ids = {result.id for result in install_status.selected}
        native_paths = [
            path
            for path, change in comparison.plan.native_changes.items()
            if selected_ids.intersection(change.authors)
        ]
        libraries = comparison.list_removed_libraries(selected_paths)
        paths = _filter_paths(context, {*selected_paths, *native_paths, *libraries}, patterns)
        removals = [
            build_summary_diff(path, "removed, so that AITER rebuilds it")
            for path in libraries
            if path in paths
        ]
        planned_diffs = _build_planned_diffs(comparison, paths.difference(libraries), with_runtime)
        has_pending_changes = comparison.has_pending_changes and (
            not patterns or _has_pending_path(comparison, patterns, [*native_paths, *libraries])
        )
        return DiffPreview(install_status, (*removals, *planned_diffs), has_pending_changes)


def preview_edits(context: OperationContext, patterns: Sequence[str] = ()) -> DiffPreview:
    """Return the diffs of the manual edits whose paths match `patterns`."""
    with context.open_install() as install:
        paths = sorted(_filter_paths(context, find_manual_edits(context, install), patterns))
        diffs = _build_edit_diffs(context, install, paths)
        install_status = context.compute_status(install, use_plan_cache=True)
        return DiffPreview(install_status, diffs, has_pending_changes=bool(paths))


def _filter_paths(
    context: OperationContext, paths: Collection[str], patterns: Sequence[str]
) -> set[str]:
    """Return the `paths` that match one of `patterns`, or all of them if there is no pattern."""
    matches = set() if patterns else set(paths)
    for pattern in patterns:
        if not (matching_paths := [path for path in paths if _matches_path(path, pattern)]):
            context.warn(f"`{pattern}` matches no changed file. `kpatch diff --stat` lists them.")
        matches.update(matching_paths)
    return matches


def _matches_path(path: str, pattern: str) -> bool:
    """Return whether `pattern` matches `path` or a parent, with or without the package name."""
    pattern = posixpath.normpath(pattern)
    return pattern == "." or any(
        candidate == pattern
        or fnmatchcase(candidate, pattern)
        or fnmatchcase(candidate, f"{pattern}/*")
        for candidate in (path, split_path(path)[1])
    )


def _has_pending_path(
    comparison: InstallComparison, patterns: Sequence[str], indirect_paths: Collection[str]
) -> bool:
    """Return whether `apply` would change a path that matches `patterns`.

    `indirect_paths` are csrc/ sources and AITER libraries, which count if any change is pending.
    """
    paths = {*comparison.plan.changes, *comparison.install.record.files}
    pending_paths = [*(path for path in paths if not comparison.is_on_disk(path)), *indirect_paths]
    return any(_matches_path(path, pattern) for path in pending_paths for pattern in patterns)


def _build_planned_diffs(
    comparison: InstallComparison, paths: Collection[str], with_runtime: bool
) -> list[FileDiff]:
    """Return the diffs of `paths`: summaries, existing files, new files, then run-time files.

    Summaries come first, because git ignores text above the first file header.
    """
    plan, install, expected_files = comparison.plan, comparison.install, comparison.expected_files
    summaries: list[FileDiff] = []
    edits: list[FileDiff] = []
    additions: list[FileDiff] = []
    runtime: list[FileDiff] = []
    for path in sorted(paths):
        if path in comparison.retained_paths:
            change, old, new = None, install.read_original(path), expected_files[path]
            diff = build_file_diff(path, old, new, partial(_format_recorded_authors, install, path))
        else:
            change = plan.changes.get(path) or plan.native_changes[path]
            old, new = change.original, change.planned_content
            diff = build_file_diff(path, old, new, HunkAuthors(change).format_authors)
        if old == new:
            continue
        if diff.summary:
            summaries.append(diff)
        elif old is not None:
            edits.append(diff)
        else:
            (runtime if change and _is_runtime_file(path, change) else additions).append(diff)
    if runtime and not with_runtime:
        return [*summaries, _summarize_runtime(runtime), *edits, *additions]
    return [*summaries, *edits, *additions, *runtime]


def _format_recorded_authors(install: Install, path: str, hunk: GeneratedHunk) -> str:
    """Return all patches of `path`. Without their patch files, `hunk` cannot be attributed."""
    return ", ".join(install.record.files[path].patches)


def _is_runtime_file(path: str, change: PlannedChange) -> bool:
    """Return whether the new file `path` is kpatch's own code, and no user's patch changes it."""
    first_step = change.steps[0]
    is_from_kpatch = first_step.patch.built_in or path == f"{VLLM}/{LOADER_PATH}"
    return (
        is_from_kpatch
        and split_path(path)[1].startswith(f"{STORE}/")
        and all(step.data == first_step.data for step in change.steps)
    )


def _summarize_runtime(diffs: Sequence[FileDiff]) -> FileDiff:
    line_count = sum(diff.added for diff in diffs)
    files = f"{len(diffs)} run-time file{'s' * (len(diffs) != 1)}"
    summary = f"{files} of kpatch with {line_count} lines, omitted by --no-runtime"
    return build_summary_diff(f"{VLLM}/{STORE}/", summary)


def _build_edit_diffs(
    context: OperationContext, install: Install, paths: list[str]
) -> tuple[FileDiff, ...]:
    edits = load_manual_edits(context, install, paths)
    changes, summaries = dict(edits.changes), []
    for path, reason in edits.unknown_reasons.items():
        if install.is_patched(path):
            context.warn(f"{path} is shown with its patches' edits: {reason}.")
            changes[path] = (install.read_original(path), install.environment.read_file(path))
        else:
            summaries.append(build_summary_diff(path, f"edited, but cannot be shown: {reason}"))
    return (*summaries, *build_file_diffs(changes))
