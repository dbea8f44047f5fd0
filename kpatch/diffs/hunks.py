"""Locate and apply hunks. A hunk may be at an offset, but must match exactly and unambiguously."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from kpatch.diffs.lines import FileLines, NormalizedLines
from kpatch.diffs.model import Hunk

_MAX_REPORTED_POSITIONS = 8


class HunkMismatch(NamedTuple):
    line: int
    """The line number in the diff file."""
    message: str


class MappedPosition(NamedTuple):
    """The position in the current file that corresponds to the line number of a hunk."""

    start: int | None
    is_certain: bool = False
    uncertainty_reason: str = "the base release is unknown"


class PatchedFile(NamedTuple):
    data: bytes
    already_applied_count: int
    mismatches: list[HunkMismatch]


def apply_hunks(
    file: FileLines,
    hunks: Sequence[Hunk],
    map_position: Callable[[Hunk], MappedPosition],
    *,
    is_base: bool,
) -> PatchedFile:
    """Apply every hunk that can be located in `file`, and report the others as mismatches.

    `map_position` maps the line number of a hunk to the current file. `is_base` means that the line
    numbers refer to exactly this file.
    """
    locator = _HunkLocator(file, hunks, map_position, is_base)
    locations = [(locator.locate_hunk(hunk), hunk) for hunk in hunks]
    mismatches = [
        HunkMismatch(hunk.diff_line_number, location)
        for location, hunk in locations
        if isinstance(location, str)
    ]
    located_hunks = [(location, hunk) for location, hunk in locations if isinstance(location, int)]
    located_hunks.sort(key=lambda entry: (entry[0], entry[1].diff_line_number))
    overlapping = {
        next_hunk.diff_line_number: HunkMismatch(
            next_hunk.diff_line_number,
            f"the hunk overlaps the hunk at line {hunk.diff_line_number}",
        )
        for (start, hunk), (next_start, next_hunk) in pairwise(located_hunks)
        if start + len(hunk.get_side_lines("-")) > next_start
    }
    data = file.splice_hunks(
        [(start, hunk) for start, hunk in located_hunks if hunk.diff_line_number not in overlapping]
    )
    already_applied_count = sum(location is None for location, _ in locations)
    return PatchedFile(data, already_applied_count, sorted([*mismatches, *overlapping.values()]))


class _HunkLocator:
    """Finds the position of each hunk in one file."""

    def __init__(
        self,
        file: FileLines,
        hunks: Sequence[Hunk],
        map_position: Callable[[Hunk], MappedPosition],
        is_base: bool,
    ) -> None:
        self._file = file
        self._map_position = map_position
        self._is_base = is_base
        self._matches: dict[
            tuple[NormalizedLines, NormalizedLines], tuple[list[int], list[int]]
        ] = {}
        self._identical_hunks: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
        for hunk in hunks:
            self._identical_hunks[tuple(hunk.lines)].append(hunk.diff_line_number)

    def locate_hunk(self, hunk: Hunk) -> int | str | None:
        """Return the hunk's start index, None if it is already applied, or an error message."""
        file = self._file
        old, new = (file.normalize_lines(hunk.get_side_lines(sign)) for sign in "-+")
        if self._is_base and file.has_lines_at(hunk.old_start, old):
            return hunk.old_start
        if not hunk.has_context:
            return self._locate_by_line_number(hunk, old, new)
        old_starts, new_starts = self._find_matches(old, new)
        if hunk.is_at_file_end:
            end = len(file.normalized_lines) - len(old)
            if old_starts and old_starts[-1] != end and not new_starts:
                return "expected the hunk at the end of the file, found more lines after it"
            old_starts = [end] if old_starts[-1:] == [end] else []
        if not old_starts:
            return None if new_starts else self._describe_closest_match(old)
        if len(old_starts) == 1 and (not new_starts or old == new):
            return old_starts[0]
        return self._choose_position(hunk, old_starts, [] if old == new else new_starts, len(old))

    def _locate_by_line_number(
        self, hunk: Hunk, old: NormalizedLines, new: NormalizedLines
    ) -> int | str | None:
        """Locate a hunk that has no context lines. The result is the same as for `locate_hunk`."""
        file = self._file
        if old == file.normalized_lines:
            return 0
        start, is_certain, uncertainty_reason = self._map_position(hunk)
        is_match = start is not None and file.has_lines_at(start, old)
        if new == file.normalized_lines or (
            any(new) and file.has_lines_at(hunk.new_start, new) and not (old and is_match)
        ):
            return None
        is_at_file_end = bool(old) and start == len(file.normalized_lines) - len(old)
        if start is not None and is_match and (is_certain or is_at_file_end):
            return start
        if not is_certain and any(old) and len(positions := file.find_occurrences(old)) == 1:
            # The removed lines are unique, so they identify the position as context would.
            return positions[0]
        if is_certain and old:
            return f"expected {old[0][:100]!r} at line {hunk.old_start + 1}, found other lines"
        if is_certain:
            return f"cannot insert after line {hunk.old_start}: the file has fewer lines"
        return f"the hunk has no context lines, and {uncertainty_reason}"

    def _choose_position(
        self, hunk: Hunk, old_starts: list[int], new_starts: list[int], line_count: int
    ) -> int | str | None:
        """Choose a position when the old lines match more than once, or the new lines match too."""
        sections = self._file.find_sections(hunk.heading)
        old_in_section, new_in_section = (
            _filter_by_sections(old_starts, sections),
            _filter_by_sections(new_starts, sections),
        )
        mapped_start = self._map_position(hunk).start
        if mapped_start is not None and _contains_position(old_starts, mapped_start):
            # If the heading points to a different match, the match at this line is a coincidence.
            if any(mapped_start in section for section in sections) or not (
                old_in_section or new_in_section
            ):
                return mapped_start
        elif len(old_in_section) == 1 and not new_in_section:
            return old_in_section[0]
        elif new_in_section and not old_in_section:
            return None
        elif not hunk.has_context_below and old_starts[-1] + line_count == len(
            self._file.normalized_lines
        ):
            return old_starts[-1]
        elif (
            len(identical_hunks := self._identical_hunks[tuple(hunk.lines)]) == len(old_starts)
            and not new_starts
        ):
            return old_starts[bisect_left(identical_hunks, hunk.diff_line_number)]
        elif len(old_starts) == 1:
            expected_start = hunk.old_start if mapped_start is None else mapped_start
            if all(
                abs(old_starts[0] - expected_start) < abs(start - expected_start)
                for start in new_starts
            ):
                return old_starts[0]
        positions = sorted(
            {*old_starts[:_MAX_REPORTED_POSITIONS], *new_starts[:_MAX_REPORTED_POSITIONS]}
        )
        line_numbers = ", ".join(str(start + 1) for start in positions[:_MAX_REPORTED_POSITIONS])
        return f"expected one match for the hunk, found several (lines {line_numbers})"

    def _find_matches(
        self, old: NormalizedLines, new: NormalizedLines
    ) -> tuple[list[int], list[int]]:
        """Return the start indexes of `old` and of `new`, except matches inside the other side."""
        if (old, new) not in self._matches:
            old_starts, new_starts = (
                self._file.find_occurrences(old),
                self._file.find_occurrences(new),
            )
            if len(new) > len(old):
                old_starts = _exclude_contained_matches(old_starts, new_starts, len(new) - len(old))
            elif len(old) > len(new):
                new_starts = _exclude_contained_matches(new_starts, old_starts, len(old) - len(new))
            self._matches[old, new] = old_starts, new_starts
        return self._matches[old, new]

    def _describe_closest_match(self, old: NormalizedLines) -> str:
        for offset, line in enumerate(old):
            positions = self._file.find_occurrences((line,)) if line.strip() else []
            if len(positions) == 1 and positions[0] >= offset:
                start = positions[0] - offset
                actual_lines = [
                    *self._file.normalized_lines[start : start + len(old)],
                    "(the end of the file)",
                ]
                for line_number, (expected_line, actual_line) in enumerate(
                    zip(old, actual_lines, strict=False), start + 1
                ):
                    if expected_line != actual_line:
                        return (
                            f"expected {expected_line[:100]!r} at line {line_number}, found "
                            f"{actual_line[:100]!r}"
                        )
        first_line = next(filter(str.strip, old), "")
        return f"expected a block that starts with {first_line[:100]!r}, found no similar lines"


def _contains_position(starts: list[int], start: int) -> bool:
    index = bisect_left(starts, start)
    return starts[index : index + 1] == [start]


def _filter_by_sections(starts: list[int], sections: list[range]) -> list[int]:
    """Return the `starts` that are inside `sections`.

    At most two per section are returned, which is enough to distinguish one match from several.
    """
    matches: set[int] = set()
    for section in sections:
        index = bisect_left(starts, section.start)
        matches.update(start for start in starts[index : index + 2] if start in section)
    return sorted(matches)


def _exclude_contained_matches(
    short_starts: list[int], long_starts: list[int], length_difference: int
) -> list[int]:
    """Return the `short_starts` whose match is not inside a match at one of `long_starts`."""
    return [
        start
        for start in short_starts
        if bisect_left(long_starts, start - length_difference)
        == bisect_left(long_starts, start + 1)
    ]
