"""Write the conflict files of one diff for the user to edit, and read the resolutions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from kpatch.api.file_content import find_new_syntax_error
from kpatch.diffs.merge import MergeLabels, MergeResult, find_conflict_marker, merge_versions
from kpatch.diffs.writer import FileRevision
from kpatch.operations.atomic_files import write_atomically
from kpatch.operations.rebase.patch_stack import PatchStack
from kpatch.operations.rebase.rebase_file import MoveDetector, RebasedFile
from kpatch.operations.rebase.results import Conflict
from kpatch.operations.rebase.saved_state import RebaseState
from kpatch.paths import compute_sha256, is_patchable, list_files, split_path
from kpatch.planning.binding_check import find_binding_errors

_BACKUP_FILE = re.compile(r"(~|#|\.(orig|rej|bak|pyc))$")
_DIFF_HASH_FILE = ".diff-hash"
_BASE_DIRECTORY = ".started-from"
_MISSING_FILE_MARKER = b"\0no file"


class ConflictFiles:
    """The conflict files of one diff, stored at their install paths, such as DIR/vllm/envs.py.

    The base content of each file is stored too. If the base changes, for example because an earlier
    conflict is resolved, the user's edit is merged onto the new base.
    """

    def __init__(self, state: RebaseState, patch_id: str, diff: bytes) -> None:
        self.directory = state.get_conflict_directory(patch_id)
        self._state = state
        self._diff_hash = compute_sha256(diff).encode()

    def list_paths(self) -> list[str]:
        if not self._is_for_this_diff():
            return []
        paths = (path for path in list_files(self.directory) if "/" in path)
        return [
            path
            for path in paths
            if is_patchable(split_path(path)[1]) and not _BACKUP_FILE.search(path)
        ]

    def read_resolution(self, path: str) -> bytes:
        return (self.directory / path).read_bytes()

    def merge_resolution(
        self,
        path: str,
        edited: bytes | None,
        current: bytes | None,
        read_stock_file: Callable[[str], bytes | None],
    ) -> MergeResult:
        """Merge the user's `edited` content onto `current`.

        The base of a file that the user added is the stock file.
        """
        base_path = self.directory / _BASE_DIRECTORY / path
        base_content = base_path.read_bytes() if base_path.is_file() else read_stock_file(path)
        labels = MergeLabels("what you started from", "your resolution", "the patches before it")
        return merge_versions(
            None if base_content == _MISSING_FILE_MARKER else base_content, edited, current, labels
        )

    def write_conflict_file(self, path: str, content: bytes, base_content: bytes | None) -> None:
        """Write `content` for the user to edit, and store `base_content` for later merges."""
        if not self._is_for_this_diff():
            self._state.save_state()
            # Keep the directory, which may contain resolutions for an earlier version of the diff.
            if self.directory.exists():
                self.directory.rename(
                    next(name for name in self._iter_backup_paths() if not name.exists())
                )
            write_atomically(self.directory / _DIFF_HASH_FILE, self._diff_hash)
        writes = [
            (
                self.directory / _BASE_DIRECTORY / path,
                _MISSING_FILE_MARKER if base_content is None else base_content,
            ),
            (self.directory / path, content),
        ]
        # Order the writes so that an interruption never pairs an edited file with a base whose
        # changes the file does not include.
        for destination, data in reversed(writes) if (self.directory / path).exists() else writes:
            write_atomically(destination, data)

    def _is_for_this_diff(self) -> bool:
        marker = self.directory / _DIFF_HASH_FILE
        return marker.is_file() and marker.read_bytes() == self._diff_hash

    def _iter_backup_paths(self) -> Iterator[Path]:
        return (self.directory.with_name(f"{self.directory.name}~{number}") for number in count(1))


class ConflictResolver:
    """Combines the merge results of one diff with the user's resolutions."""

    def __init__(
        self, files: ConflictFiles, new_stack: PatchStack, move_detector: MoveDetector
    ) -> None:
        self._files = files
        self._new_stack = new_stack
        self._move_detector = move_detector

    def resolve_merges(
        self, merges: Sequence[RebasedFile]
    ) -> tuple[list[RebasedFile], list[Conflict]]:
        """Return every file, including any that the user added, and the remaining conflicts."""
        files_by_path = {file.target: file for file in merges}
        edited_paths = self._files.list_paths()
        for path in edited_paths:
            files_by_path.setdefault(path, self._create_unchanged_file(path))
        resolved_files, conflicts = [], []
        for path, rebased_file in files_by_path.items():
            if path in edited_paths:
                resolved_file, problem = self._apply_resolution(rebased_file)
            else:
                resolved_file, problem = rebased_file, self._find_merge_problem(rebased_file)
                if problem:
                    self._files.write_conflict_file(
                        path, rebased_file.merged.content or b"", rebased_file.theirs
                    )
            resolved_files.append(resolved_file)
            if problem:
                notes = "; ".join(
                    [problem, *self._iter_conflict_notes(rebased_file, files_by_path)]
                )
                upstream = rebased_file.format_upstream_changes()
                conflicts.append(Conflict(path, self._files.directory / path, notes, upstream))
        return resolved_files, conflicts

    def _find_merge_problem(self, rebased_file: RebasedFile) -> str:
        """Return why the automatic merge needs the user's attention, or an empty string."""
        path, (content, is_clean) = rebased_file.target, rebased_file.merged
        if not is_clean:
            line = find_conflict_marker(
                content or b"", rebased_file.old_revision.after, rebased_file.theirs
            )
            return f"conflict markers at line {line or 1}"
        if content is None or content == rebased_file.theirs:
            return ""
        if not (error_message := _find_source_error(path, content, rebased_file.theirs)):
            return ""
        # A diff may leave a file invalid for a later diff to fix. The merge did not cause that
        # error.
        if _find_source_error(
            path, rebased_file.old_revision.after or b"", rebased_file.old_revision.before
        ):
            return ""
        return f"the merged file {error_message}"

    def _apply_resolution(self, rebased_file: RebasedFile) -> tuple[RebasedFile, str]:
        """Return the file with the user's resolution, and any problem with that resolution."""
        path, old_revision = rebased_file.target, rebased_file.old_revision
        edited = self._files.read_resolution(path)
        if line := find_conflict_marker(edited, old_revision.after, rebased_file.theirs):
            return rebased_file, f"conflict markers at line {line}"
        is_emptied = not edited.strip() and bool(
            (rebased_file.theirs or old_revision.after or b"").strip()
        )
        if is_emptied and None not in (old_revision.after, rebased_file.theirs):
            return rebased_file, "the file is empty; delete it to start again"
        current = (
            rebased_file.theirs
            if self._find_merge_problem(rebased_file)
            else rebased_file.merged.content
        )
        read_stock_file = self._new_stack.release.read_original
        merged = self._files.merge_resolution(
            path, None if is_emptied else edited, current, read_stock_file
        )
        if not merged.is_clean:
            self._files.write_conflict_file(path, merged.content or b"", current)
            return (
                rebased_file,
                "an earlier patch now changes these lines, so the file has new conflict markers",
            )
        if merged.content is not None and (
            error_message := _find_source_error(path, merged.content, rebased_file.theirs)
        ):
            return rebased_file, f"the file {error_message}"
        return replace(rebased_file, merged=merged), ""

    def _iter_conflict_notes(
        self, rebased_file: RebasedFile, files_by_path: dict[str, RebasedFile]
    ) -> Iterator[str]:
        """Yield notes that explain the conflict, and write the files that the code has moved to."""
        old_revision = rebased_file.old_revision
        if rebased_file.is_renamed_upstream:
            yield f"upstream renamed {old_revision.old} to {rebased_file.source}"
        if old_revision.old and rebased_file.theirs is None:
            yield "upstream deleted this file: make it empty to accept the deletion"
        elif old_revision.old and old_revision.new is None:
            yield "the diff deletes this file, which upstream changed: make it empty to delete it"
        elif old_revision.old is None and old_revision.new and rebased_file.theirs is not None:
            yield "the diff adds this file, and so does upstream"
        if authors := self._new_stack.authors.get(rebased_file.source):
            yield f"the new side includes the edits of {', '.join(authors)}"
        destinations = rebased_file.find_move_destinations(self._move_detector)
        for destination in set(destinations).difference(self._files.list_paths()):
            destination_file = files_by_path.get(destination) or self._create_unchanged_file(
                destination
            )
            if not self._find_merge_problem(destination_file):
                self._files.write_conflict_file(
                    destination,
                    destination_file.merged.content or b"",
                    destination_file.merged.content,
                )
        if destinations:
            copies = ", ".join(
                str(self._files.directory / destination) for destination in destinations
            )
            yield f"upstream moved or copied this code, so the change may belong in {copies}"

    def _create_unchanged_file(self, path: str) -> RebasedFile:
        content = self._new_stack.read_file(path)
        return RebasedFile(
            FileRevision.from_contents(path, content, content),
            path,
            path,
            content,
            MergeResult(content),
        )


def _find_source_error(path: str, content: bytes, original: bytes | None) -> str:
    """Return the error for which `apply` would reject `content`, or an empty string."""
    if syntax_error := find_new_syntax_error(path, content, original):
        return f"does not compile ({syntax_error})"
    binding_errors = find_binding_errors(path, original, [content], only_certain=True)
    return f"reads an unbound name ({binding_errors[0][1]})" if binding_errors else ""
