"""Find the patches that an edit depends on: those that changed lines inside its hunks."""

from __future__ import annotations

from kpatch.diffs.writer import FileRevision, GeneratedHunk, compute_hunks, compute_unique_hunks
from kpatch.planning.plan import PlannedChange


def find_dependencies(revision: FileRevision, change: PlannedChange) -> list[str]:
    """Return the ids of the patches in `change` that `revision` depends on, in order.

    `change` has the file content after each patch. The line ranges of the hunks are mapped
    backwards through those versions.
    """
    contents = [change.original, *(step.data for step in change.steps)]
    spans = [hunk.span for hunk in compute_unique_hunks(revision)]
    dependency_ids = []
    for index, step in reversed(list(enumerate(change.steps))):
        before, after = contents[index : index + 2]
        reverse_hunks = compute_hunks(after, before, context=0)
        has_overlap = any(_has_overlap(span, hunk.span) for span in spans for hunk in reverse_hunks)
        if has_overlap or before is None or after is None:
            dependency_ids.append(step.patch.id)
        spans = [
            range(
                _map_line_number(span.start, reverse_hunks),
                _map_line_number(span.stop, reverse_hunks),
            )
            for span in spans
        ]
    return dependency_ids[::-1]


def _has_overlap(first: range, second: range) -> bool:
    """Return whether the ranges overlap. An empty range (a deletion) must be strictly inside."""
    return first.start < second.stop and second.start < first.stop


def _map_line_number(line: int, reverse_hunks: list[GeneratedHunk]) -> int:
    """Return the number that `line` has after `reverse_hunks` have reverted a patch."""
    shift = 0
    for hunk in reverse_hunks:
        if hunk.span.stop <= line:
            shift += len(hunk.lines) - 2 * len(hunk.span)
        elif hunk.span.start < line:
            return hunk.span.start + shift
    return line + shift
