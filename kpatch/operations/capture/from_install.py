"""Collect the manual edits in an install."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kpatch.environment.wheels import PublishedFiles, open_published_files
from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.capture.model import CapturedEdits, CaptureOptions, is_backup, is_binary
from kpatch.operations.capture.packages import select_edited_packages
from kpatch.operations.context import OperationContext
from kpatch.operations.local_changes import load_manual_edits
from kpatch.paths import VLLM, is_compiled
from kpatch.store.install import Install
from kpatch.store.local_changes import find_changed_files


def collect_manual_edits(
    context: OperationContext, install: Install, options: CaptureOptions
) -> CapturedEdits:
    """Return the manual edits that a diff can represent, with the original of each file."""
    bases = [open_published_files(base, context.progress) for base in options.bases]
    packages = select_edited_packages(install, options.packages)
    changed_files: dict[str, str] = dict(find_changed_files(install, packages))
    for package in packages:
        if package != VLLM and install.environment.find_dist_record_path(package) is None:
            context.warn(
                f"No RECORD lists the files of {package}, as in an editable install, so only "
                "edits to its patched files are captured. For the others, use --run, or save its "
                "`git diff`."
            )
    if install.classifier.is_as_shipped(f"{VLLM}/__init__.py", None) is None:
        changed_files = {**dict(_compare_with_base(install, bases)), **changed_files}
    if excluded_paths := [
        path for path in install.get_paths_by_condition("edited") if options.is_excluded(path)
    ]:
        raise KpatchError(
            f"{format_truncated_list(excluded_paths)} cannot be excluded: kpatch would patch it "
            "again.",
            hint="Nothing was changed. Capture that edit too, or undo it.",
        )
    paths, binary_paths = _select_capturable_paths(install, options, changed_files)
    edits = load_manual_edits(context, install, paths, bases=bases)
    if edits.unknown_reasons:
        paths_by_reason = defaultdict(list)
        for path, reason in edits.unknown_reasons.items():
            paths_by_reason[reason].append(path)
        raise KpatchError(
            "\n".join(
                f"There is no original of {format_truncated_list(affected_paths)}: {reason}."
                for reason, affected_paths in paths_by_reason.items()
            ),
            hint="Nothing was changed. Pass --base with the wheel or a clean copy of the "
            "installed release, pass --patches for every applied directory, or omit the file with "
            "--exclude.",
        )
    if referenced_paths := [
        path for path in binary_paths if _is_referenced(path, edits.changes.values())
    ]:
        raise KpatchError(
            f"The edits mention {format_truncated_list(referenced_paths)}, but a diff cannot "
            "contain a binary file.",
            hint="Nothing was changed. Install it with an [[add]] table, and --exclude it here.",
        )
    if binary_paths:
        context.warn(
            "A diff cannot contain binary files, so it omits "
            f"{format_truncated_list(binary_paths)}."
        )
    if linked_paths := [path for path in paths if _is_linked(install, path)]:
        context.warn(
            f"{format_truncated_list(linked_paths)} is a link, so your edit also changed the "
            "linked file. "
            "If that file is in uv's cache, run `uv cache clean`."
        )
    description = f"Manual edits to vLLM {install.version}."
    return CapturedEdits(edits.changes, edits.originals, edits.patched, description)


def _select_capturable_paths(
    install: Install, options: CaptureOptions, changed_files: dict[str, str]
) -> tuple[list[str], list[str]]:
    """Return the paths to capture and, separately, the paths of new binary files."""
    paths, binary_paths = [], []
    for path, kind in sorted(changed_files.items()):
        is_new = kind == "added" and path not in install.record.files
        if options.is_excluded(path) or install.conditions.get(path) == "undone":
            continue
        if is_new and is_binary(install.environment.read_file(path)):
            binary_paths.append(path)
        elif not (is_new and is_backup(path)):
            paths.append(path)
    return paths, binary_paths


def _compare_with_base(
    install: Install, bases: Sequence[PublishedFiles]
) -> Iterator[tuple[str, str]]:
    """Yield (path, kind) for each edit of an install that has no RECORD.

    A file that exists only in the base is not reported as deleted, because it may be a build
    output.
    """
    base = next((base for base in bases if base.has_package(VLLM)), None)
    if base is None:
        raise CommandFailedError(
            "This vLLM has no RECORD, so kpatch cannot determine which files were edited.",
            hint=f"Nothing was changed. Pass --base with a clean copy of vLLM {install.version}.",
        )
    version_file = f"{VLLM}/_version.py"
    if base.read_file(version_file) != install.environment.read_file(version_file):
        raise KpatchError(
            f"--base is not the build that is installed ({version_file} differs), "
            "and there is no RECORD to verify the files against.",
            hint=f"Nothing was changed. Pass --base with a clean copy of vLLM {install.version}.",
        )
    for path in set(install.list_paths(VLLM)).difference(install.record.files):
        if not is_compiled(path):
            original = base.read_file(path)
            if original != install.environment.read_file(path):
                yield path, "added" if original is None else "changed"


def _is_referenced(path: str, changes: Iterable[tuple[bytes | None, bytes | None]]) -> bool:
    """Return whether `changes` add a mention of the file name of `path`, without its suffix."""
    stem = os.fsencode(Path(path).stem)
    return any(
        (after or b"").count(stem) > (before or b"").count(stem) for before, after in changes
    )


def _is_linked(install: Install, path: str) -> bool:
    location = install.environment.get_absolute_path(path)
    return location.is_symlink() or (location.exists() and location.stat().st_nlink > 1)
