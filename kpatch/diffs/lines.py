"""`FileLines`, which searches the lines of a file and splices hunks into them."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from kpatch.diffs.model import Hunk

NormalizedLines = tuple[str, ...]
"""Lines without their line endings, in the form that is used for comparison."""
_INDEX_WINDOW_LINES = 6
_SCANS_BEFORE_INDEX = 16
_DEFINITION = re.compile(r"(\s*)(?:async +)?((?:class|def) +\w+)")


def split_lines(data: bytes) -> list[str]:
    return io.StringIO(data.decode(errors="surrogateescape"), newline="\n").readlines()


class FileLines:
    """The lines of one file, with cached searches for line sequences and sections."""

    def __init__(self, data: bytes, *, ignore_trailing_space: bool) -> None:
        self._lines = split_lines(data)
        self._ignored_trailing_characters = " \t\r\n" if ignore_trailing_space else "\r\n"
        self.normalized_lines = self.normalize_lines(self._lines)
        self._occurrences: dict[NormalizedLines, list[int]] = {}
        self._indexes: dict[int, dict[NormalizedLines, list[int]]] = {}
        self._sections: dict[str, list[range]] = {}

    def normalize_lines(self, lines: Sequence[str]) -> NormalizedLines:
        normalized = [line.rstrip(self._ignored_trailing_characters) for line in lines]
        if normalized:
            normalized[-1] += "" if lines[-1].endswith("\n") else " (no newline)"
        return tuple(normalized)

    def has_lines_at(self, start: int, expected_lines: NormalizedLines) -> bool:
        return (
            0 <= start <= len(self.normalized_lines)
            and self.normalized_lines[start : start + len(expected_lines)] == expected_lines
        )

    def find_occurrences(self, expected_lines: NormalizedLines) -> list[int]:
        """Return the sorted start indexes of every occurrence of `expected_lines`.

        The first searches scan the file, and later ones use an index. The index keeps the time
        linear for many hunks, but costs more than it saves for a few.
        """
        if expected_lines and expected_lines not in self._occurrences:
            should_scan = len(self._occurrences) < _SCANS_BEFORE_INDEX
            starts = (
                self._scan_candidates(expected_lines)
                if should_scan
                else self._look_up_candidates(expected_lines)
            )
            self._occurrences[expected_lines] = [
                start for start in starts if self.has_lines_at(start, expected_lines)
            ]
        return self._occurrences.get(expected_lines, [])

    def find_sections(self, heading: str) -> list[range]:
        """Return the line range of each class, function or top-level block named by `heading`."""
        if heading and heading not in self._sections:
            definition = _DEFINITION.match(heading)
            title = definition[2] if definition else heading
            # diff and git truncate headings, and the signature may have changed since the diff was
            # made.
            is_name_complete = definition and definition.end() < len(heading)
            titles = (
                [title]
                if is_name_complete
                else [
                    candidate
                    for candidate in self._sections_by_title
                    if candidate.startswith(title)
                ]
            )
            self._sections[heading] = [
                span for candidate in titles for span in self._sections_by_title.get(candidate, ())
            ]
        return self._sections.get(heading, [])

    def splice_hunks(self, located_hunks: Sequence[tuple[int, Hunk]]) -> bytes:
        """Return the file content with `located_hunks`, sorted (start, hunk) pairs, applied.

        Added lines get the line ending of the file, unless the hunk matches byte for byte.
        """
        newline = "\r\n" if self._lines and self._lines[0].endswith("\r\n") else "\n"
        result: list[str] = []
        position = 0
        for start, hunk in located_hunks:
            old = hunk.get_side_lines("-")
            is_verbatim = self._lines[start : start + len(old)] == old and (old or newline == "\n")
            result += self._lines[position:start]
            position = start
            for sign, text in hunk.lines:
                if sign == " ":
                    result.append(self._lines[position])
                elif sign == "+":
                    result.append(text if is_verbatim else re.sub(r"\r?\n", newline, text))
                position += sign != "+"
        result += self._lines[position:]
        return "".join(result).encode(errors="surrogateescape")

    def _scan_candidates(self, expected_lines: NormalizedLines) -> Iterable[int]:
        longest_line = max(expected_lines, key=len)
        offset = expected_lines.index(longest_line)
        return [
            line_index - offset
            for line_index, line in enumerate(self.normalized_lines)
            if line == longest_line
        ]

    def _look_up_candidates(self, expected_lines: NormalizedLines) -> Iterable[int]:
        window_size = min(len(expected_lines), _INDEX_WINDOW_LINES)
        if window_size not in self._indexes:
            index = self._indexes[window_size] = defaultdict(list)
            for start, window in enumerate(
                zip(*(self.normalized_lines[shift:] for shift in range(window_size)), strict=False)
            ):
                index[window].append(start)
        candidates = (
            (
                self._indexes[window_size].get(expected_lines[offset : offset + window_size], []),
                offset,
            )
            for offset in range(len(expected_lines) - window_size + 1)
        )
        positions, offset = min(candidates, key=lambda candidate: len(candidate[0]))
        return (position - offset for position in positions)

    @cached_property
    def _sections_by_title(self) -> dict[str, list[range]]:
        """The line ranges by title.

        As in git, a section ends at the next one that is not nested.
        """
        sections = defaultdict(list)
        open_sections: list[tuple[int, str, int]] = []
        for line_index, line in enumerate((*self.normalized_lines, "end")):
            definition = _DEFINITION.match(line)
            if definition or line[:1].isalpha() or line[:1] in ("_", "$"):
                depth = len(definition[1]) if definition else 0
                while open_sections and open_sections[-1][0] >= depth:
                    _, title, start = open_sections.pop()
                    sections[title].append(range(start, line_index + 1))
                open_sections.append((depth, definition[2] if definition else line, line_index))
        return sections
