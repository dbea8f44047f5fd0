"""Three-way merge of one file: base, ours (base with a diff) and theirs (the new release)."""

import re
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kpatch.diffs.writer import compute_hunks, find_line_offsets
from kpatch.errors import KpatchError

_CONFLICT_MARKER = re.compile(rb"^(?:(?:<{7}|\|{7}|>{7})(?: .*)?|={7})\r?$", re.MULTILINE)
# No text file contains these lines. They make a hunk at the start or end of a file match only
# there.
_START_SENTINEL, _END_SENTINEL = b"\0start\n", b"\n\0end\n"


class MergeLabels(NamedTuple):
    """The name of each version in the conflict markers."""

    base: str = "base"
    ours: str = "ours"
    theirs: str = "theirs"


class MergeResult(NamedTuple):
    content: bytes | None
    """The merged content, with conflict markers unless `is_clean`. None means no file."""
    is_clean: bool = True


_DEFAULT_LABELS = MergeLabels()


def merge_versions(
    base: bytes | None,
    ours: bytes | None,
    theirs: bytes | None,
    labels: MergeLabels = _DEFAULT_LABELS,
) -> MergeResult:
    """Merge the change from `base` to `ours` into `theirs`. None means that there is no file."""
    if ours in (base, theirs):
        return MergeResult(theirs)
    if theirs == base:
        return MergeResult(ours)
    if ours is None or theirs is None or b"\0" in (base or b"") + ours + theirs:
        return MergeResult(_format_file_conflict(ours, theirs, labels), is_clean=False)
    ours = _convert_line_endings(theirs, ours, base or b"")
    base = _convert_line_endings(theirs, base or b"", base or b"")
    if (exact_result := _merge_by_exact_match(base, ours, theirs)) is not None:
        return MergeResult(exact_result)
    merged = _run_git_merge(base, ours, theirs, labels)
    # With --diff3, git leaves some conflicts that it would otherwise resolve, so use it only after
    # a plain merge has failed.
    return merged if merged.is_clean else _run_git_merge(base, ours, theirs, labels, "--diff3")


def find_conflict_marker(content: bytes, *sides: bytes | None) -> int | None:
    """Return the line number of the first conflict marker in `content`, or None.

    Lines that look like markers but also occur in one of `sides`, such as the underline of a
    heading, do not count.
    """
    markers = list(_CONFLICT_MARKER.finditer(content))
    if len(markers) <= max(
        (len(_CONFLICT_MARKER.findall(side or b"")) for side in sides), default=0
    ):
        return None
    first_marker = next((match for match in markers if not match[0].startswith(b"=")), markers[0])
    return content.count(b"\n", 0, first_marker.start()) + 1


def _merge_by_exact_match(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Apply the hunks of `ours` to `theirs` if each matches exactly once, or else return None.

    This handles code that upstream only moved, for which git would report a conflict.
    """
    base, ours, theirs = (_START_SENTINEL + side + _END_SENTINEL for side in (base, ours, theirs))
    edits = []
    for hunk in compute_hunks(base, ours):
        old_offsets, new_offsets = (
            find_line_offsets(hunk.old, theirs),
            find_line_offsets(hunk.new, theirs),
        )
        new_offsets_in_base = find_line_offsets(hunk.new, base)
        if len(find_line_offsets(hunk.old, base)) != 1:
            return None
        if len(old_offsets) == 1 and len(new_offsets) <= len(new_offsets_in_base):
            edits.append((old_offsets[0], old_offsets[0] + len(hunk.old), hunk.new))
        elif old_offsets or new_offsets_in_base or not new_offsets:
            return None
    edits.sort()
    if any(end > start for (_, end, _), (start, _, _) in pairwise(edits)):
        return None
    for start, end, new in reversed(edits):
        theirs = theirs[:start] + new + theirs[end:]
    return theirs[len(_START_SENTINEL) : -len(_END_SENTINEL)]


def _convert_line_endings(theirs: bytes, side: bytes, base: bytes) -> bytes:
    """Convert `side` to the line endings of `theirs`, if they differ from those of `base`.

    Otherwise, a release that only changed the line endings would conflict on every line.
    """
    if (b"\r\n" in theirs) == (b"\r\n" in base) or not base:
        return side
    lf_content = side.replace(b"\r\n", b"\n")
    return lf_content.replace(b"\n", b"\r\n") if b"\r\n" in theirs else lf_content


def _format_file_conflict(ours: bytes | None, theirs: bytes | None, labels: MergeLabels) -> bytes:
    def ensure_final_newline(side: bytes | None) -> bytes:
        return side + b"\n" if side and not side.endswith(b"\n") else side or b""

    return b"<<<<<<< %s\n%s=======\n%s>>>>>>> %s\n" % (
        labels.ours.encode(),
        ensure_final_newline(ours),
        ensure_final_newline(theirs),
        labels.theirs.encode(),
    )


def _run_git_merge(
    base: bytes, ours: bytes, theirs: bytes, labels: MergeLabels, *style_options: str
) -> MergeResult:
    sides = {"ours": ours, "base": base, "theirs": theirs}
    label_options = [f"-L{label}" for label in (labels.ours, labels.base, labels.theirs)]
    # Override the user's merge.conflictStyle setting, which must not affect the result.
    command = [
        "git",
        "-c",
        "merge.conflictStyle=merge",
        "merge-file",
        "-p",
        *style_options,
        *label_options,
        *sides,
    ]
    with tempfile.TemporaryDirectory(prefix="kpatch-merge-") as temporary_directory:
        for name, content in sides.items():
            Path(temporary_directory, name).write_bytes(content)
        try:
            process = subprocess.run(command, cwd=temporary_directory, capture_output=True)
        except FileNotFoundError:
            raise KpatchError(
                "A three-way merge needs git, which is not on PATH.",
                hint="Install git and run the command again. No diff was changed.",
            ) from None
    # An exit code of up to 127 is the number of conflicts.
    if not 0 <= process.returncode <= 127:
        stderr_text = process.stderr.decode(errors="replace").strip()
        raise KpatchError(f"`git merge-file` failed: {stderr_text}", hint="No diff was changed.")
    return MergeResult(process.stdout, is_clean=process.returncode == 0)
