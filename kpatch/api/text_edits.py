"""Plain-text replacements, which are applied after the edits to the syntax tree."""

import re
from itertools import pairwise
from typing import NamedTuple


class _Replacement(NamedTuple):
    old: str
    ordinal: int
    """The index of the occurrence of `old` to replace, counted in the whole file."""
    occurrence_count: int


def find_occurrences(text: str, code: str) -> list[int]:
    """Return every offset of `text` in `code`, including overlaps, which are also ambiguous."""
    return [match.start() for match in re.finditer(f"(?={re.escape(text)})", code)]


class TextEdits:
    """The queue of one patch's text replacements in one file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._replacements: dict[_Replacement, str] = {}

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def add_replacement(self, code: str, start: int, old: str, new: str) -> None:
        """Queue the replacement of `old` at offset `start` of `code`, the unedited file."""
        starts = find_occurrences(old, code)
        if (
            self._replacements.setdefault(_Replacement(old, starts.index(start), len(starts)), new)
            != new
        ):
            raise ValueError(f"two edits give different replacements for {old!r} in {self._path}")

    def apply_replacements(self, code: str, *, is_reordered: bool) -> str:
        """Return `code` with all replacements made. Raise ValueError if one is now ambiguous.

        `is_reordered` is True if statements were moved, which invalidates occurrence indexes.
        """
        spans = []
        for (old, ordinal, occurrence_count), new in self._replacements.items():
            starts = find_occurrences(old, code)
            if len(starts) != occurrence_count or (is_reordered and occurrence_count > 1):
                raise ValueError(
                    f"another edit of {self._path} changes, repeats or moves the text {old!r}, "
                    "which is also replaced; combine them into one edit"
                )
            spans.append((starts[ordinal], starts[ordinal] + len(old), new))
        spans.sort()
        for (start, end, _), (next_start, _, _) in pairwise(spans):
            if next_start < end:
                raise ValueError(
                    f"two text replacements overlap at {code[start:end]!r} in {self._path}; "
                    "combine them into one edit"
                )
        for start, end, new in reversed(spans):
            code = code[:start] + new + code[end:]
        return code
