"""Attribute each hunk of a planned change to the patches that make it."""

import io

from kpatch.diffs.writer import GeneratedHunk, compute_opcodes
from kpatch.planning.conflicts import get_common_prefix_length
from kpatch.planning.plan import PlannedChange

_NO_AUTHORS = frozenset[str]()


class HunkAuthors:
    """Follows each line of one file through the steps of `change`, as `git blame` does."""

    def __init__(self, change: PlannedChange) -> None:
        self._patch_ids = change.authors
        self._lines = io.BytesIO(change.original or b"").readlines()
        self._origins: list[int | frozenset[str]] = list(range(len(self._lines)))
        """For each current line, its index in the original, or else the patches that wrote it."""
        self._removers: dict[int, str] = {}
        """The patch that removed each original line, by index."""
        if change.original is not None and len(self._patch_ids) > 1:
            for step in change.steps:
                self._add_step(step.patch.id, io.BytesIO(step.data or b"").readlines())

    def format_authors(self, hunk: GeneratedHunk) -> str:
        """Return the ids of the patches that make `hunk`, in the order in which they apply."""
        authors = {self._removers[index] for index in hunk.span if index in self._removers}
        authors |= self._get_authors(hunk.new_span.start, hunk.new_span.stop)
        return ", ".join(
            filter(authors.__contains__, self._patch_ids) if authors else self._patch_ids
        )

    def _add_step(self, patch_id: str, new: list[bytes]) -> None:
        old = self._lines
        # A patch changes a small part of the file, so compare only that part.
        start = get_common_prefix_length(old, new)
        end = get_common_prefix_length(old[start:][::-1], new[start:][::-1])
        opcodes = compute_opcodes(old[start : len(old) - end], new[start : len(new) - end])
        for tag, old_start, old_end, new_start, new_end in reversed(opcodes):
            if tag == "equal":
                continue
            span = slice(start + old_start, start + old_end)
            self._removers |= {i: patch_id for i in self._origins[span] if isinstance(i, int)}
            authors = self._get_authors(span.start, span.stop) | {patch_id}
            self._origins[span] = [authors] * (new_end - new_start)
        self._lines = new

    def _get_authors(self, start: int, stop: int) -> frozenset[str]:
        origins = self._origins[start:stop]
        return _NO_AUTHORS.union(*(origin for origin in origins if not isinstance(origin, int)))
