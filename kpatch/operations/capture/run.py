"""Save edits as a diff, verify that the diff reproduces them exactly, and apply it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kpatch.diffs.writer import FileRevision, format_section
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import Selection
from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.apply import ApplyResult, apply_to_install
from kpatch.operations.atomic_files import (
    build_duplicate_name_error,
    remove_on_error,
    validate_patch_name,
    write_atomically,
)
from kpatch.operations.capture.dependencies import find_dependencies
from kpatch.operations.capture.from_install import collect_manual_edits
from kpatch.operations.capture.from_script import collect_script_edits, undo_interrupted_script
from kpatch.operations.capture.model import CapturedEdits, CaptureOptions, is_binary
from kpatch.operations.context import OperationContext
from kpatch.store.install import Install
from kpatch.store.lock import lock_directory


class CaptureResult(NamedTuple):
    id: str
    path: Path
    revisions: tuple[FileRevision, ...]
    apply_result: ApplyResult


def capture_edits(
    context: OperationContext, options: CaptureOptions, read_catalog: Callable[[], Catalog]
) -> CaptureResult:
    """Capture the edits as the diff at `options.path`, and apply that diff.

    `read_catalog` reloads the patches, including those in the directory of the new diff.
    """
    with lock_directory(
        context.target.package_directory, exclusive=True, on_wait=context.report_lock_wait
    ):
        undo_interrupted_script(context)
    with context.open_install(exclusive=True) as install:
        context.progress(install.title)
        _validate_options(context, install, options)
        if options.command is None:
            edits = collect_manual_edits(context, install, options)
        else:
            edits = collect_script_edits(context, install, options, options.command)
        revisions = _build_revisions(context, edits)
        if not revisions:
            raise _build_no_edits_error(options)
        texts = list(_iter_diff_candidates(options, edits, revisions))
        if os.path.lexists(options.path) and not _has_same_revisions(options.path, revisions):
            raise build_duplicate_name_error(options.name, context.catalog)
        adopted_install = install.adopt_originals(edits.originals)
        with remove_on_error(options.path) as is_new:
            for text in texts if is_new else [options.path.read_bytes()]:
                write_atomically(options.path, text)
                diff_context = _select_only_diff(context, read_catalog(), options.path)
                if not (
                    error_message := _find_reproduction_error(
                        diff_context, adopted_install, revisions
                    )
                ):
                    break
            else:
                raise CommandFailedError(
                    f"The edits cannot be captured: {error_message}.",
                    hint="Nothing was changed. Fix that problem, and run the command again.",
                )
        if restored_paths := install.get_paths_by_condition("undone"):
            context.warn(
                f"{format_truncated_list(restored_paths)} was restored manually, and will be "
                "patched again."
            )
        try:
            apply_result = apply_to_install(diff_context, adopted_install)
        except KpatchError as error:
            next_command = "this command again" if options.command is None else "`kpatch apply`"
            recovery_hint = f"The edits are saved in {options.path}; to finish, run {next_command}."
            raise KpatchError(error.message, hint=f"{recovery_hint}\n{error.hint}") from None
        return CaptureResult(
            diff_context.selection.only[0], options.path, tuple(revisions), apply_result
        )


def _validate_options(context: OperationContext, install: Install, options: CaptureOptions) -> None:
    """Reject invalid options before running a script or downloading a wheel."""
    name = options.name
    validate_patch_name(name)
    source = context.catalog.sources.get(name)
    # An interrupted run leaves its diff behind. The next run resumes if it finds the same edits.
    may_be_from_interrupted_run = (
        options.command is None and source and source.path.resolve() == options.path.resolve()
    )
    is_name_used = source is not None or os.path.lexists(options.path)
    is_resumed = (
        may_be_from_interrupted_run
        and name not in install.record.applied_ids
        and not install.is_stale
    )
    if not is_resumed and (problems := install.get_problems(include_edits=False)):
        raise CommandFailedError(
            "\n".join(problems), hint="Nothing was changed. Run `kpatch apply` or `revert` first."
        )
    if name in install.record.applied_ids or (is_name_used and not may_be_from_interrupted_run):
        raise build_duplicate_name_error(options.name, context.catalog)


def _build_no_edits_error(options: CaptureOptions) -> CommandFailedError:
    if options.command is None:
        return CommandFailedError(
            "There is no edit to capture.",
            hint="Check the target. For a file added to another package, name it with --package.",
        )
    return CommandFailedError(
        "The script changed nothing, so there is nothing to capture.",
        hint="Check that it edits this install, and that its change is not already applied.",
    )


def _build_revisions(context: OperationContext, edits: CapturedEdits) -> list[FileRevision]:
    if binary_paths := [path for path, sides in edits.changes.items() if is_binary(*sides)]:
        raise KpatchError(
            f"A diff cannot contain a binary file, such as {format_truncated_list(binary_paths)}.",
            hint="Nothing was changed. Omit it with --exclude.",
        )
    revisions, converted_paths = [], []
    for path, (before, after) in sorted(edits.changes.items()):
        if before and after and (normalized := _restore_line_endings(before, after)) != after:
            after = normalized
            converted_paths.append(path)
        if before != after:
            revisions.append(FileRevision.from_contents(path, before, after))
    if converted_paths:
        context.warn(
            f"The change of line endings in {format_truncated_list(converted_paths)} is not "
            "captured."
        )
    return revisions


def _restore_line_endings(before: bytes, after: bytes) -> bytes:
    """Convert `after` to the line endings of `before`.

    Otherwise, every line would count as edited when an editor converts the line endings.
    """
    lf_content = after.replace(b"\r\n", b"\n")
    if b"\r\n" not in before:
        return lf_content
    is_all_crlf = before.count(b"\r\n") == before.count(b"\n")
    return lf_content.replace(b"\n", b"\r\n") if is_all_crlf else after


def _iter_diff_candidates(
    options: CaptureOptions, edits: CapturedEdits, revisions: Sequence[FileRevision]
) -> Iterator[bytes]:
    """Yield the diff with only `Requires:`, then with an `After:` for its files' other patches."""
    patched_revisions = [
        (revision, edits.patched[revision.path])
        for revision in revisions
        if revision.path in edits.patched
    ]
    requires = list(
        dict.fromkeys(
            patch_id
            for revision, change in patched_revisions
            for patch_id in find_dependencies(revision, change)
        )
    )
    other_ids = dict.fromkeys(
        patch_id
        for _, change in patched_revisions
        for patch_id in change.authors
        if patch_id not in requires
    )
    # Indent the message lines that would otherwise be parsed as diff syntax.
    lines = (options.message.strip() or edits.description).splitlines()
    diff_prefixes = ("diff ", "--- ", "+++ ", "@@", "Index: ")
    description = "\n".join(
        f"  {line}" if line.startswith(diff_prefixes) else line for line in lines
    )
    for after in ([], list(other_ids)) if other_ids else ([],):
        fields = [("Requires", requires), ("After", after)]
        header = "".join(f"{key}: {', '.join(ids)}\n" for key, ids in fields if ids)
        preamble = "\n".join(filter(None, [description + "\n", header])) + "\n"
        yield preamble.encode(errors="surrogateescape") + _format_sections(revisions)


def _format_sections(revisions: Sequence[FileRevision]) -> bytes:
    return b"".join(map(format_section, revisions))


def _has_same_revisions(path: Path, revisions: Sequence[FileRevision]) -> bool:
    return path.is_file() and path.read_bytes().endswith(b"\n\n" + _format_sections(revisions))


def _select_only_diff(context: OperationContext, catalog: Catalog, path: Path) -> OperationContext:
    """Return a context that selects only the diff at `path`. Other patches keep their state."""
    ids = [
        source.id for source in catalog.sources.values() if source.path.resolve() == path.resolve()
    ]
    return context._replace(read_catalog=lambda: catalog, selection=Selection(only=tuple(ids[:1])))


def _find_reproduction_error(
    context: OperationContext, install: Install, revisions: Sequence[FileRevision]
) -> str:
    """Return why applying the diff would not reproduce the edits, or else an empty string."""
    install_status = context.compute_status(install, replan=True)
    (patch_id,) = context.selection.only
    for result in install_status.results.values():
        if result.status == "drift" or (result.id == patch_id and result.status != "pending"):
            return f"{result.id} would have the state {result.status}: {result.reason}"
    changes = install_status.comparison.plan.changes if install_status.comparison else {}
    for revision in revisions:
        planned = (
            changes[revision.path].planned_content
            if revision.path in changes
            else install.read_original(revision.path)
        )
        if planned != revision.after:
            return f"applying all patches would not reproduce the edited {revision.path}"
    return ""
