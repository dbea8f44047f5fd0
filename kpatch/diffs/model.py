"""The data classes for a parsed diff: `Hunk` and `FileChange`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

_DEFAULT_CONTEXT_LINES = 3


class Hunk(NamedTuple):
    lines: list[tuple[str, str]]
    """The hunk's lines, each with its sign: a space, `+` or `-`."""
    old_start: int
    """The zero-based index of the hunk's first line in the old file."""
    new_start: int
    diff_line_number: int
    """The line number of the hunk's `@@` header in the diff file."""
    heading: str = ""
    """The text after `@@ ... @@`, which names the enclosing class or function."""

    def get_side_lines(self, sign: str) -> list[str]:
        """Return the old lines if `sign` is `-`, or the new lines if it is `+`."""
        return [text for line_sign, text in self.lines if line_sign in (" ", sign)]

    def swap_sides(self) -> "Hunk":
        swapped = [({"+": "-", "-": "+"}.get(sign, sign), text) for sign, text in self.lines]
        return self._replace(lines=swapped, old_start=self.new_start, new_start=self.old_start)

    @property
    def has_context(self) -> bool:
        return any(sign == " " for sign, _ in self.lines)

    @property
    def has_context_below(self) -> bool:
        return self.lines[-1][0] == " "

    @property
    def is_at_file_end(self) -> bool:
        """Whether the hunk ends the file: it has the default context above, and none below."""
        leading_signs = [sign for sign, _ in self.lines[:_DEFAULT_CONTEXT_LINES]]
        return leading_signs == [" "] * _DEFAULT_CONTEXT_LINES and not self.has_context_below


@dataclass(frozen=True)
class FileChange:
    """The section of a diff for one file.

    `old` and `new` are the names as written in the diff, until `resolve_paths` replaces them with
    installed paths.
    """

    old: str | None
    """None means that the file does not exist on that side."""
    new: str | None
    hunks: tuple[Hunk, ...]
    diff_line_number: int
    span: range
    """The section's line indexes in the diff, from its first header to the end of its last hunk."""
    blob_hashes: tuple[str, str] = ("", "")
    """The git blob hashes of the old and new file, if the diff contains them."""
    is_rename: bool = False
    is_copy: bool = False
    is_text: bool = True
    """Whether the file is neither binary nor a link."""
    has_mode_change: bool = False

    @property
    def can_create(self) -> bool:
        """Whether the change may create the file.

        Some tools name a new file on both sides, so that only `@@ -0,0` shows that it is new.
        """
        starts_empty = [(hunk.old_start, hunk.get_side_lines("-")) for hunk in self.hunks[:2]] == [
            (0, [])
        ]
        return self.old is None or (starts_empty and not self.is_rename and not self.is_copy)

    def swap_sides(self) -> "FileChange":
        hunks = tuple(hunk.swap_sides() for hunk in self.hunks)
        blob_hashes = (self.blob_hashes[1], self.blob_hashes[0])
        return replace(self, old=self.new, new=self.old, hunks=hunks, blob_hashes=blob_hashes)
