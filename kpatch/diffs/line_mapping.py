"""Map the line number of a hunk to a file that earlier patches may have changed."""

from difflib import Match, SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from kpatch.diffs.header import DiffHeader
from kpatch.diffs.hunks import MappedPosition
from kpatch.diffs.lines import FileLines, split_lines
from kpatch.diffs.model import FileChange, Hunk
from kpatch.paths import VLLM, compute_git_hash, is_native_path, split_path

_UNKNOWN_BASE_MESSAGE = (
    "the base release is unknown; add a `Base: VERSION` line at the top of the diff, or "
    "regenerate the diff with context"
)


class FileHistory(NamedTuple):
    """The original content of a file, and the ids of the patches that have changed it."""

    version: str
    """The version of the package that contains the file."""
    original: bytes | None
    built_in_authors: frozenset[str] = frozenset()
    other_authors: frozenset[str] = frozenset()


def matches_git_hash(data: bytes, abbreviated_hash: str) -> bool:
    """Return whether the git blob hash of `data` starts with `abbreviated_hash`.

    A match with the `index` line of a diff proves that its line numbers refer to this content.
    """
    return len(abbreviated_hash) >= 7 and compute_git_hash(data).startswith(abbreviated_hash)


class LineMapper:
    """Maps the line number of a hunk. It compares entire files, so call it only when necessary."""

    def __init__(
        self,
        header: DiffHeader,
        change: FileChange,
        current_file: FileLines,
        history: FileHistory | None,
    ) -> None:
        self._header = header
        self._change = change
        self._current_file = current_file
        self._history = history

    def __call__(self, hunk: Hunk) -> MappedPosition:
        history = self._history
        if history is None:
            return MappedPosition(hunk.old_start, uncertainty_reason=_UNKNOWN_BASE_MESSAGE)
        uncertainty_reason = self._uncertainty_reason
        if not history.built_in_authors and not history.other_authors:
            return MappedPosition(hunk.old_start, not uncertainty_reason, uncertainty_reason)
        if self._has_stock_hash or not history.other_authors:
            return self._map_from_stock(hunk, uncertainty_reason)
        required_names = {patch_id.rpartition("/")[2] for patch_id in self._header.requires}
        authors = history.built_in_authors | history.other_authors
        if all(patch_id.rpartition("/")[2] in required_names for patch_id in authors):
            return MappedPosition(hunk.old_start, not uncertainty_reason, uncertainty_reason)
        # The line number may refer to the stock file or to the patched file. Running `git apply` on
        # each diff in turn would assume the patched file.
        mapped_position = self._map_from_stock(hunk, uncertainty_reason)
        if mapped_position.start == hunk.old_start:
            return mapped_position
        uncertainty_reason = uncertainty_reason or (
            f"{', '.join(sorted(authors))} shifted the line numbers; regenerate the diff with "
            "context"
        )
        old = self._current_file.normalize_lines(hunk.get_side_lines("-"))
        return MappedPosition(
            hunk.old_start
            if self._current_file.has_lines_at(hunk.old_start, old)
            else mapped_position.start,
            uncertainty_reason=uncertainty_reason,
        )

    @cached_property
    def _has_stock_hash(self) -> bool:
        return bool(self._history) and matches_git_hash(
            self._stock_content, self._change.blob_hashes[0]
        )

    @property
    def _stock_content(self) -> bytes:
        return (self._history and self._history.original) or b""

    @cached_property
    def _uncertainty_reason(self) -> str:
        """Why the installed release may not be the base of the diff. Empty if it is the base."""
        base, version = self._header.base, self._history.version if self._history else ""
        if self._has_stock_hash:
            return ""
        path = self._change.old or ""
        if base and base.package == (VLLM if is_native_path(path) else split_path(path)[0]):
            if not base.matches_version(version):
                return f"the base release is {base.version}, not {version}; run `kpatch rebase`"
            if not self._change.blob_hashes[0].strip("0"):
                return ""
        if self._change.blob_hashes[0].strip("0"):
            return "the `index` hash does not match the file; run `kpatch rebase`"
        return _UNKNOWN_BASE_MESSAGE

    def _map_from_stock(self, hunk: Hunk, uncertainty_reason: str) -> MappedPosition:
        """Map the position of `hunk` in the stock file to its position in the current file."""
        start, line_count = hunk.old_start, len(hunk.get_side_lines("-"))
        for block in self._unchanged_blocks:
            if block.size and block.a <= start and start + line_count <= block.a + block.size:
                return MappedPosition(
                    start - block.a + block.b, not uncertainty_reason, uncertainty_reason
                )
        return MappedPosition(
            None,
            uncertainty_reason=uncertainty_reason or "an earlier patch has changed those lines",
        )

    @cached_property
    def _unchanged_blocks(self) -> list[Match]:
        stock_lines = self._current_file.normalize_lines(split_lines(self._stock_content))
        return SequenceMatcher(
            None, stock_lines, self._current_file.normalized_lines
        ).get_matching_blocks()
