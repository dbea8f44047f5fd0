"""Find the earlier patches whose lines a patch would overwrite, and describe the conflict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress, count
from operator import ne

from kpatch.api.file_content import FileContent
from kpatch.api.patch import Patch
from kpatch.api.tree import FileValue
from kpatch.planning.plan import PatchStep
from kpatch.result import State


def can_conflict(patch: Patch, earlier: Patch) -> bool:
    """Return False if `patch` declares its order after `earlier`, or if both are built in."""
    is_named = earlier.id in patch.requires or earlier.id in patch.after
    return not is_named and not (earlier.built_in and patch.built_in)


class LineAuthors:
    """Tracks which patches added each line of one file. Steps are indexed lazily, and once."""

    def __init__(self, original: FileValue) -> None:
        self._value = original
        self._steps_seen = 0
        self._authors: dict[bytes, list[Patch]] = {}

    def find_overwritten_patches(self, steps: Sequence[PatchStep], new: FileValue) -> list[Patch]:
        """Return the patches in `steps` that added a line which `new` removes."""
        for patch, value in steps[self._steps_seen :]:
            for line in _get_removed_lines(value, self._value):
                self._authors.setdefault(line, []).append(patch)
            self._value = value
        self._steps_seen = len(steps)
        removed_lines = _get_removed_lines(self._value, new)
        return [patch for line in removed_lines for patch in self._authors.get(line, ())]


def describe_conflict(
    patch: Patch, status: State, reason: str, conflicts: Collection[tuple[str, str]]
) -> str:
    """Return the drift reason for `conflicts`, which are (patch id, path) pairs."""
    explanations = {"pending": "it rewrites their lines", "upstream": "both make the same change"}
    ids = ", ".join(sorted({patch_id for patch_id, _ in conflicts}))
    paths = ", ".join(sorted({path for _, path in conflicts}))
    return (
        f"{patch.id} conflicts with {ids} in {paths} ({explanations.get(status, reason)}); "
        f"it applies alone, so skip one of them, or write {patch.id} on top of the other"
    )


def _get_removed_lines(old: FileValue, new: FileValue) -> Counter[bytes]:
    """Return the lines of `old` that `new` lacks. Moved or reindented lines do not count."""
    before, after = (
        value.data.splitlines() if isinstance(value, FileContent) else [] for value in (old, new)
    )
    start = get_common_prefix_length(before, after)
    end = get_common_prefix_length(before[start:][::-1], after[start:][::-1])
    counts = [
        Counter(filter(None, map(bytes.strip, lines[start : len(lines) - end])))
        for lines in (before, after)
    ]
    return counts[0] - counts[1]


def get_common_prefix_length(left: list[bytes], right: list[bytes]) -> int:
    return next(compress(count(), map(ne, left, right)), min(len(left), len(right)))
