"""Merge one file of a diff into the new release, following upstream renames."""

from __future__ import annotations

import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from os.path import basename, splitext

from kpatch.diffs.merge import MergeLabels, MergeResult, merge_versions
from kpatch.diffs.writer import FileRevision, compute_hunks
from kpatch.operations.rebase.patch_stack import PatchStack
from kpatch.paths import is_compiled, split_path
from kpatch.planning.sources import Sources

_RENAME_SIMILARITY = 0.5
"""The minimum similarity for a file to count as a rename. git uses the same threshold."""
_MIN_DISTINCTIVE_LENGTH = 20
_MIN_MOVED_LINES = 3
_DEFINITION = re.compile(rb"^(?:class|def|async def) (\w+)", re.MULTILINE)

_Weights = Counter[bytes]


@dataclass(frozen=True)
class RebasedFile:
    old_revision: FileRevision
    """The diff's change of this file on the old release."""
    source: str
    """The path in the new release that the change is merged into."""
    target: str
    theirs: bytes | None
    merged: MergeResult

    @property
    def revision(self) -> FileRevision:
        """The diff's change of this file on the new release."""
        after = self.merged.content
        old = None if self.theirs is None else self.source
        return FileRevision(old, None if after is None else self.target, self.theirs, after)

    @property
    def files(self) -> dict[str, bytes | None]:
        return {self.source: None, self.target: self.merged.content}

    @property
    def is_renamed_upstream(self) -> bool:
        """Whether upstream renamed the file."""
        return self.source not in (self.old_revision.old, self.old_revision.new)

    def find_move_destinations(self, move_detector: MoveDetector) -> list[str]:
        """Return the other files to which upstream moved or copied the changed code."""
        old_revision = self.old_revision
        if old_revision.old is None or old_revision.new is None or self.is_renamed_upstream:
            return []
        hunks = compute_hunks(old_revision.before, old_revision.after, context=6)
        lines = (line for hunk in hunks for line in hunk.old.splitlines())
        destinations = move_detector.find_move_destinations(old_revision.old, lines)
        return sorted(
            {
                *destinations,
                *move_detector.find_copies(old_revision.old, old_revision.before or b""),
            }
        )

    def format_upstream_changes(self) -> str:
        """Format the upstream hunks next to the changed lines, or all hunks if there are none."""
        if self.theirs is None:
            return ""
        before = self.old_revision.before
        ours = [hunk.span for hunk in compute_hunks(before, self.old_revision.after, context=1)]
        theirs = compute_hunks(before, self.theirs, context=0)
        adjacent_hunks = [
            hunk
            for hunk in theirs
            if any(span.start <= hunk.span.stop and hunk.span.start <= span.stop for span in ours)
        ]
        lines = io.BytesIO(before or b"").readlines()
        for hunk in reversed(adjacent_hunks or theirs):
            lines[hunk.span.start : hunk.span.stop] = [hunk.new]
        upstream_hunks = compute_hunks(before, b"".join(lines))
        return b"".join(hunk.to_bytes() for hunk in upstream_hunks).decode(errors="replace")


def rebase_file(
    old_revision: FileRevision,
    new_stack: PatchStack,
    move_detector: MoveDetector,
    labels: MergeLabels,
) -> RebasedFile:
    """Merge `old_revision` into its file in `new_stack`, or into the file that replaced it."""
    renamed_to = (
        old_revision.new if old_revision.old and old_revision.new != old_revision.old else None
    )

    def merge_into_file(source: str) -> RebasedFile:
        theirs = new_stack.read_file(source)
        merged = merge_versions(old_revision.before, old_revision.after, theirs, labels)
        if renamed_to and renamed_to != source:
            # A rename conflicts if its source file is missing, even if the content is unchanged.
            if theirs is None:
                merged = merge_versions(b"\0", old_revision.after, None, labels)
            elif (
                merged.is_clean
                and (existing_content := new_stack.read_file(renamed_to)) is not None
            ):
                merged = merge_versions(None, merged.content, existing_content, labels)
        return RebasedFile(old_revision, source, renamed_to or source, theirs, merged)

    same_path_result = merge_into_file(old_revision.old or old_revision.path)
    if old_revision.old is None or (
        same_path_result.merged.is_clean and same_path_result.theirs is not None
    ):
        return same_path_result
    if (
        renamed_to
        and same_path_result.theirs is None
        and new_stack.read_file(renamed_to) is not None
    ):
        return merge_into_file(renamed_to)
    before = old_revision.before or b""
    if same_path_result.theirs is not None and not _is_forwarding_stub(
        before, same_path_result.theirs
    ):
        # A copy is not a rename: the diff may be meant for the original, the copies or both.
        return same_path_result
    new_path = move_detector.find_renamed_path(old_revision.old, before)
    return (
        merge_into_file(new_path)
        if new_path and new_stack.read_file(new_path) is not None
        else same_path_result
    )


class MoveDetector:
    """Detects the files and lines that upstream moved between two releases."""

    def __init__(self, old_release: Sources, new_release: Sources) -> None:
        self._old_release, self._new_release = old_release, new_release
        self._get_old_paths = cache(partial(_list_paths_by_suffix, old_release))
        self._get_new_paths = cache(partial(_list_paths_by_suffix, new_release))
        self._get_changed_paths = cache(self._list_changed_paths)
        self._get_old_weights = cache(
            lambda path: _compute_line_weights(old_release.read_original(path))
        )
        self._get_new_weights = cache(
            lambda path: _compute_line_weights(new_release.read_original(path))
        )

    def find_copies(self, path: str, content: bytes) -> list[str]:
        """Return the new files that contain most of the file at `path`.

        `content` is used if the old release has no such file, because a patch added it.
        """
        package, suffix = split_path(path)[0], splitext(path)[1]
        weights = self._get_old_weights(path) or _compute_line_weights(content)
        old_paths = self._get_old_paths(package)[suffix]
        added_paths = sorted(self._get_new_paths(package)[suffix] - old_paths)

        def is_copy_of_path(copy: str) -> bool:
            """Require `path` to be the closest old file, because related models are similar."""
            rank = _rank_candidate(path, weights, copy, self._get_new_weights(copy))
            return all(
                _rank_candidate(
                    other, self._get_old_weights(other), copy, self._get_new_weights(copy)
                )
                < rank
                for other in old_paths - {path}
            )

        threshold = max(weights.total() * _RENAME_SIMILARITY, 1)
        return [
            candidate
            for candidate in added_paths
            if _compute_common_weight(weights, self._get_new_weights(candidate)) >= threshold
            and is_copy_of_path(candidate)
        ]

    def find_renamed_path(self, path: str, content: bytes) -> str | None:
        """Return the new path of a removed file, or None unless it has exactly one similar copy."""
        copies = self.find_copies(path, content)
        weights = self._get_old_weights(path) or _compute_line_weights(content)
        is_renamed = (
            len(copies) == 1
            and _compute_similarity(weights, self._get_new_weights(copies[0])) >= _RENAME_SIMILARITY
        )
        return copies[0] if is_renamed else None

    def find_move_destinations(self, path: str, lines: Iterable[bytes]) -> list[str]:
        """Return the files that gained most of the `lines` that upstream removed from `path`."""
        distinctive_lines = {
            line.strip() for line in lines if len(line.strip()) >= _MIN_DISTINCTIVE_LENGTH
        }
        removed_lines = distinctive_lines.difference(self._get_new_weights(path))
        threshold = max(_MIN_MOVED_LINES, len(removed_lines) / 2)
        if len(removed_lines) < threshold:
            return []

        def has_gained_lines(other: str) -> bool:
            lines = removed_lines & self._get_new_weights(other).keys()
            return (
                len(lines) >= threshold
                and len(lines - self._get_old_weights(other).keys()) >= threshold
            )

        changed_paths = self._get_changed_paths(split_path(path)[0], splitext(path)[1])
        return list(filter(has_gained_lines, changed_paths))

    def _list_changed_paths(self, package: str, suffix: str) -> list[str]:
        return [
            path
            for path in sorted(self._get_new_paths(package)[suffix])
            if self._new_release.read_original(path) != self._old_release.read_original(path)
        ]


def _is_forwarding_stub(before: bytes, after: bytes) -> bool:
    """Return whether the file has been reduced to a stub that forwards to its new location."""
    common_definitions = set(_DEFINITION.findall(before)).intersection(_DEFINITION.findall(after))
    return (
        not common_definitions
        and _compute_similarity(_compute_line_weights(before), _compute_line_weights(after))
        < _RENAME_SIMILARITY / 3
    )


def _list_paths_by_suffix(release: Sources, package: str) -> defaultdict[str, set[str]]:
    paths_by_suffix = defaultdict(set)
    for path in release.list_paths(package):
        if not is_compiled(path):
            paths_by_suffix[splitext(path)[1]].add(path)
    return paths_by_suffix


def _rank_candidate(
    path: str, weights: _Weights, other_path: str, other_weights: _Weights
) -> tuple[float, bool]:
    return round(_compute_similarity(weights, other_weights), 2), basename(path) == basename(
        other_path
    )


def _compute_common_weight(first: _Weights, second: _Weights) -> int:
    return sum(min(first[line], second[line]) for line in first.keys() & second.keys())


def _compute_similarity(first: _Weights, second: _Weights) -> float:
    return _compute_common_weight(first, second) / max(first.total(), second.total(), 1)


def _compute_line_weights(content: bytes | None) -> _Weights:
    """Return the total number of bytes that each distinct line contributes to `content`."""
    lines = Counter(map(bytes.strip, (content or b"").splitlines()))
    return Counter({line: count * len(line) for line, count in lines.items()})
