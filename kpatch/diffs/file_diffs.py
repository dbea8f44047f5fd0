"""Build the diff and line counts, or a summary, that reports show for each changed file."""

from collections.abc import Mapping
from typing import NamedTuple

from kpatch.api.file_content import BuiltFile
from kpatch.diffs.writer import FileRevision, HunkCommenter, format_section


class FileDiff(NamedTuple):
    path: str
    text: bytes
    added: int = 0
    removed: int = 0
    summary: str = ""
    """The text that is shown instead of the lines of a built or binary file."""


def build_file_diffs(
    changes: Mapping[str, tuple[bytes | None, bytes | BuiltFile | None]],
) -> list[FileDiff]:
    """Build a diff for each path in `changes` whose old and new content differ.

    Summaries are sorted first, because git ignores text above the first file header.
    """
    diffs = [build_file_diff(path, old, new) for path, (old, new) in changes.items() if old != new]
    return sorted(diffs, key=lambda diff: (not diff.summary, diff.path))


def build_file_diff(
    path: str,
    old: bytes | None,
    new: bytes | BuiltFile | None,
    get_comment: HunkCommenter | None = None,
) -> FileDiff:
    if isinstance(new, BuiltFile):
        return build_summary_diff(path, new.summary)
    if b"\0" in (old or b"") or b"\0" in (new or b""):
        return build_summary_diff(
            path, "binary file, deleted" if new is None else f"{len(new)} binary bytes"
        )
    text = format_section(FileRevision.from_contents(path, old, new), get_comment)
    signs = [line[:1] for line in text.partition(b"\n@@ ")[2].split(b"\n")[1:]]
    return FileDiff(path, text, signs.count(b"+"), signs.count(b"-"))


def build_summary_diff(path: str, summary: str) -> FileDiff:
    """Build a one-line comment that describes a file whose content cannot be shown."""
    summary = "".join(character if character.isprintable() else " " for character in summary)
    return FileDiff(path, f"# {path}: {summary}\n".encode(), summary=summary)
