"""Apply the file changes of a diff in memory, in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kpatch.diffs.hunks import HunkMismatch, PatchedFile, apply_hunks
from kpatch.diffs.line_mapping import FileHistory, LineMapper, matches_git_hash
from kpatch.diffs.lines import FileLines
from kpatch.diffs.model import FileChange
from kpatch.diffs.parser import Diff
from kpatch.errors import Drift

FileReader = Callable[[str], bytes | None]


class AppliedChanges(NamedTuple):
    files: dict[str, bytes | None]
    """The new content of each changed file, or None if deleted.

    Empty if the diff is applied already.
    """
    already_applied_count: int


def apply_changes(
    diff: Diff,
    changes: Sequence[FileChange],
    read_file: FileReader,
    *,
    is_base: bool = False,
    get_history: Callable[[str], FileHistory] | None = None,
) -> AppliedChanges:
    """Apply `changes` in order, or raise Drift with a list of every hunk that does not apply.

    `is_base` means that `read_file` returns exactly the files that the line numbers refer to.
    `get_history` describes what earlier patches did to a file, for mapping those line numbers.
    """
    changed_paths = [path for change in changes for path in {change.old, change.new} if path]
    if len(changed_paths) > len(set(changed_paths)) and not is_base:
        # A later commit can overwrite the lines of an earlier one. To detect a series that is
        # already applied, try to revert it, starting with the last commit.
        with suppress(Drift):
            reversed_changes = [change.swap_sides() for change in reversed(changes)]
            reverted = _ChangeApplier(diff, read_file, False, None).apply_changes(reversed_changes)
            if not reverted.already_applied_count:
                return AppliedChanges({}, len(changes))
    return _ChangeApplier(diff, read_file, is_base, get_history).apply_changes(changes)


def can_apply_change(diff: Diff, change: FileChange, data: bytes) -> bool:
    """Return whether each hunk of `change` applies to `data`, or is already applied to it."""
    return not _patch_file(diff, change, data, is_base=False, history=None).mismatches


class _ChangeApplier:
    """Applies file changes in order, so that each one sees the results of the earlier ones."""

    def __init__(
        self,
        diff: Diff,
        read_file: FileReader,
        is_base: bool,
        get_history: Callable[[str], FileHistory] | None,
    ) -> None:
        self._diff = diff
        self._read_file = read_file
        self._is_base = is_base
        self._get_history = get_history
        self._files: dict[str, bytes | None] = {}
        self._already_applied_count = 0

    def apply_changes(self, changes: Sequence[FileChange]) -> AppliedChanges:
        error_messages = [
            f"{self._diff.path.name}:{line} does not apply to {change.old or change.new}: {message}"
            for change in changes
            for line, message in self._apply_change(change)
        ]
        if error_messages:
            raise Drift("; ".join(error_messages))
        files = {path: data for path, data in self._files.items() if data != self._read_file(path)}
        return AppliedChanges(files, self._already_applied_count)

    def _apply_change(self, change: FileChange) -> Iterator[HunkMismatch]:
        old, new = self._read_current(change.old), self._read_current(change.new)
        is_moved = change.old not in (None, change.new) and new is not None
        if change.old is None and new is not None:
            self._already_applied_count += 1
            if not self._matches_deletion(new, change.swap_sides()):
                yield HunkMismatch(
                    change.diff_line_number,
                    "cannot create the file: it exists with different content",
                )
        elif change.new is None:
            self._already_applied_count += old is None
            self._files[change.old or ""] = None
            if old is not None and not self._matches_deletion(old, change):
                yield HunkMismatch(
                    change.diff_line_number,
                    "cannot delete the file: its content differs from the diff",
                )
        elif is_moved and old is not None and not change.is_copy:
            yield HunkMismatch(
                change.diff_line_number, f"cannot rename the file: {change.new} already exists"
            )
        elif old is None and not is_moved and not change.can_create:
            yield HunkMismatch(change.diff_line_number, "the file does not exist")
        else:
            history = (
                self._get_history(change.old)
                if self._get_history and change.old and not is_moved
                else None
            )
            # The line numbers refer to the file after the earlier commits of this diff.
            if history and change.old in self._files:
                history = None if history.built_in_authors or history.other_authors else history
            data = (new if is_moved else old) or b""
            patched = _patch_file(self._diff, change, data, is_base=self._is_base, history=history)
            if change.old and not change.is_copy:
                self._files[change.old] = None
            self._files[change.new] = patched.data
            self._already_applied_count += patched.already_applied_count + is_moved
            yield from patched.mismatches

    def _matches_deletion(self, data: bytes, deletion: FileChange) -> bool:
        """Return whether `data` is exactly the content that `deletion` deletes."""
        # The file is empty, or the diff is from `git diff -D`, which gives only the hash.
        if not deletion.hunks:
            return not data or matches_git_hash(data, deletion.blob_hashes[0])
        return _patch_file(self._diff, deletion, data, is_base=True, history=None) == (b"", 0, [])

    def _read_current(self, path: str | None) -> bytes | None:
        if path is None:
            return None
        return self._files[path] if path in self._files else self._read_file(path)


def _has_new_lines(data: bytes, change: FileChange) -> bool:
    """Return whether `data` has each hunk's result at its line. An edited diff keeps its hashes."""
    lines = [line.rstrip() for line in data.decode(errors="surrogateescape").split("\n")]
    return all(
        lines[hunk.new_start : hunk.new_start + len(new_lines)] == new_lines
        for hunk in change.hunks
        for new_lines in [[line.rstrip() for line in hunk.get_side_lines("+")]]
    )


def _patch_file(
    diff: Diff, change: FileChange, data: bytes, *, is_base: bool, history: FileHistory | None
) -> PatchedFile:
    if (
        matches_git_hash(data, change.blob_hashes[1])
        and not matches_git_hash(data, change.blob_hashes[0])
        and _has_new_lines(data, change)
    ):
        return PatchedFile(data, len(change.hunks), [])
    file = FileLines(data, ignore_trailing_space=diff.may_be_stripped)
    line_mapper = LineMapper(diff.header, change, file, history)
    is_base = is_base or matches_git_hash(data, change.blob_hashes[0])
    return apply_hunks(file, change.hunks, line_mapper, is_base=is_base)
