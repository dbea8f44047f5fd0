"""Write a file change as a git-format diff in which each hunk matches exactly one position."""

import difflib
import io
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from kpatch.paths import compute_git_hash

_CONTEXT_SIZES = (3, 6, 12, 24)
_NO_NEWLINE = b"\n\\ No newline at end of file\n"


class FileRevision(NamedTuple):
    """One file before and after a diff. If it does not exist, its path and content are None."""

    old: str | None
    new: str | None
    before: bytes | None
    after: bytes | None

    @classmethod
    def from_contents(cls, path: str, before: bytes | None, after: bytes | None) -> "FileRevision":
        return cls(None if before is None else path, None if after is None else path, before, after)

    @property
    def path(self) -> str:
        return self.new or self.old or ""

    @property
    def is_empty(self) -> bool:
        return (self.old, self.before) == (self.new, self.after)


class GeneratedHunk(NamedTuple):
    span: range
    """The zero-based range of lines that the hunk covers in the old file."""
    new_span: range
    lines: list[bytes]
    """The hunk's lines, each with its sign."""

    @property
    def old(self) -> bytes:
        return b"".join(line[1:] for line in self.lines if not line.startswith(b"+"))

    @property
    def new(self) -> bytes:
        return b"".join(line[1:] for line in self.lines if not line.startswith(b"-"))

    def to_bytes(self, heading: bytes = b"") -> bytes:
        body = (line if line.endswith(b"\n") else line + _NO_NEWLINE for line in self.lines)
        header = b"@@ -%s +%s @@ %s" % (
            _format_line_range(self.span),
            _format_line_range(self.new_span),
            heading,
        )
        return header.rstrip() + b"\n" + b"".join(body)


HunkCommenter = Callable[[GeneratedHunk], str]
"""Returns the comment for the end of a hunk's `@@` line."""


def compute_opcodes(old: list[bytes], new: list[bytes]) -> Sequence[tuple[str, int, int, int, int]]:
    """Return the operations that change `old` into `new`, as `SequenceMatcher.get_opcodes` does."""
    return _AnchoredMatcher(old, new).get_opcodes()


def compute_hunks(
    before: bytes | None, after: bytes | None, context: int = 3
) -> list[GeneratedHunk]:
    """Return the hunks that change `before` into `after`, with `context` lines around each."""
    old, new = _split_lines(before), _split_lines(after)
    hunks = []
    for group in _AnchoredMatcher(old, new).get_grouped_opcodes(context):
        first, last = group[0], group[-1]
        lines = []
        for tag, old_start, old_end, new_start, new_end in group:
            sign = b" " if tag == "equal" else b"-"
            lines += [sign + line for line in old[old_start:old_end]]
            if tag != "equal":
                lines += [b"+" + line for line in new[new_start:new_end]]
        hunks.append(GeneratedHunk(range(first[1], last[2]), range(first[3], last[4]), lines))
    return hunks


def find_line_offsets(lines: bytes, content: bytes) -> list[int]:
    """Return the byte offset of each occurrence of the complete `lines` in `content`."""
    offsets, padded = [], b"\n" + content
    offset = padded.find(b"\n" + lines)
    while offset >= 0:
        offsets.append(offset)
        offset = padded.find(b"\n" + lines, offset + 1)
    return offsets


def format_section(revision: FileRevision, get_comment: HunkCommenter | None = None) -> bytes:
    return format_git_header(revision) + format_hunks(revision, get_comment)


def format_git_header(revision: FileRevision) -> bytes:
    old, new = revision.old or revision.path, revision.path
    lines = [f"diff --git {_quote_name('a/' + old)} {_quote_name('b/' + new)}"]
    if revision.old is None or revision.new is None:
        lines.append(f"{'deleted' if revision.old else 'new'} file mode 100644")
    elif old != new:
        lines += [f"rename from {_quote_name(old)}", f"rename to {_quote_name(new)}"]
    if revision.before != revision.after:
        lines.append(f"index {format_blob_range(revision)}")
    if (revision.before or b"") != (revision.after or b""):
        for marker, side, path in (("---", "a/", revision.old), ("+++", "b/", revision.new)):
            name = _quote_name(side + path) if path else "/dev/null"
            lines.append(f"{marker} {name}\t" if " " in name else f"{marker} {name}")
    return "".join(line + "\n" for line in lines).encode()


def format_blob_range(revision: FileRevision) -> str:
    """Return `OLD..NEW`, the abbreviated git blob hashes for the `index` line."""
    sides = revision.before, revision.after
    return "..".join("0" * 10 if side is None else compute_git_hash(side)[:10] for side in sides)


def compute_unique_hunks(revision: FileRevision) -> list[GeneratedHunk]:
    """Return the hunks, with extra context if a hunk would otherwise match more than once."""
    before = revision.before or b""
    counts = Counter(_split_lines(before))

    def has_unique_match(hunk: GeneratedHunk) -> bool:
        """Check the cheap conditions before the slow search.

        A hunk with no context below can only match at the end of the file.
        """
        return (
            not hunk.lines[-1].startswith(b" ")
            or any(counts[line] == 1 for line in _split_lines(hunk.old))
            or len(find_line_offsets(hunk.old, before)) < 2
        )

    candidates = (compute_hunks(before, revision.after, context) for context in _CONTEXT_SIZES)
    unique_candidates = (hunks for hunks in candidates if all(map(has_unique_match, hunks)))
    return next(unique_candidates, None) or compute_hunks(before, revision.after)


def format_hunks(revision: FileRevision, get_comment: HunkCommenter | None = None) -> bytes:
    """Format the hunks. As in git, a heading is the last earlier line that starts with a name."""
    lines = _split_lines(revision.before)
    texts, heading, position = [], b"", 0
    for hunk in compute_unique_hunks(revision):
        for line in lines[position : hunk.span.start]:
            if line[:1].isalpha() or line[:1] == b"_":
                heading = line
        position = hunk.span.start
        text = heading[:80].decode(errors="ignore")
        if get_comment:
            text = f"{text.rstrip()}  # {get_comment(hunk)}".lstrip()
        texts.append(hunk.to_bytes(text.encode()))
    return b"".join(texts)


def _format_line_range(span: range) -> bytes:
    return b"%d,%d" % (span.start + bool(span), len(span))


def _split_lines(content: bytes | None) -> list[bytes]:
    return io.BytesIO(content or b"").readlines()


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '\\"') + '"' if '"' in name else name


class _AnchoredMatcher(difflib.SequenceMatcher[bytes]):
    """A SequenceMatcher that compares only the gaps between lines that are unique in both files.

    Plain difflib takes time that is quadratic in the number of hunks.
    """

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])  # The index that it would build of `new` is never read.
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        pairs: list[tuple[int, int]] = []
        old_index = new_index = 0
        for old_anchor, new_anchor in [*self._find_anchors(), (len(old), len(new))]:
            if old_anchor > old_index and new_anchor > new_index:
                gap = difflib.SequenceMatcher(
                    None, old[old_index:old_anchor], new[new_index:new_anchor]
                )
                for old_start, new_start, size in gap.get_matching_blocks():
                    pairs += [
                        (old_index + old_start + offset, new_index + new_start + offset)
                        for offset in range(size)
                    ]
            pairs.append((old_anchor, new_anchor))
            old_index, new_index = old_anchor + 1, new_anchor + 1
        blocks: list[difflib.Match] = []
        for old_index, new_index in pairs[:-1]:
            if (
                blocks
                and (old_index - blocks[-1].a, new_index - blocks[-1].b) == (blocks[-1].size,) * 2
            ):
                blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + 1)
            else:
                blocks.append(difflib.Match(old_index, new_index, 1))
        return [*blocks, difflib.Match(len(old), len(new), 0)]

    def _find_anchors(self) -> list[tuple[int, int]]:
        """Return the longest sequence of unique lines that has the same order in both files."""
        old_counts, new_counts = Counter(self._old), Counter(self._new)
        new_indexes = {
            line: new_index
            for new_index, line in enumerate(self._new)
            if old_counts[line] == new_counts[line] == 1
        }
        tails: list[tuple[int, int]] = []
        predecessors: dict[tuple[int, int], tuple[int, int] | None] = {}
        for pair in (
            (old_index, new_indexes[line])
            for old_index, line in enumerate(self._old)
            if line in new_indexes
        ):
            length = bisect_left(tails, pair[1], key=itemgetter(1))
            predecessors[pair] = tails[length - 1] if length else None
            tails[length : length + 1] = [pair]
        anchors = tails[-1:]
        while anchors and (predecessor := predecessors[anchors[-1]]):
            anchors.append(predecessor)
        return anchors[::-1]
