"""Find the patch files in the user's directories, and assign an id to each file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError, format_truncated_list

DIFF_SUFFIXES = (".patch", ".diff")
_SUFFIXES = (".py", *DIFF_SUFFIXES, ".toml")
_IGNORED_NAMES = ("conftest.py", "setup.py", "kpatch.toml", "pyproject.toml", "ruff.toml")
# `--patches .` may contain a whole checkout. The scan is limited so that `status` stays fast.
_MAX_SUBDIRECTORIES = 200


class PatchSource(NamedTuple):
    """The id and location of a patch that may not be loaded yet."""

    id: str
    path: Path
    module: str = ""
    """The import name of the patch, if it is part of an installed package."""
    built_in: bool = False

    @property
    def is_diff(self) -> bool:
        return self.path.suffix.lower() in DIFF_SUFFIXES


class PatchFiles(NamedTuple):
    files: list[Path]
    warnings: list[str]


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def expand_glob(pattern: str, base: Path = Path()) -> list[Path]:
    """Return the sorted directories and patch files that match `pattern`, relative to `base`.

    A path that exists is used literally, even if it contains glob characters.
    """
    pattern = os.path.expanduser(pattern)
    if not is_glob(pattern) or os.path.lexists(base / pattern):
        return [base / pattern]
    from glob import glob

    matches = sorted(base / name for name in glob(pattern, root_dir=base, recursive=True))
    usable = [path for path in matches if path.is_dir() or _is_patch_name(path.name)]
    return [path for path in usable if path.name != "__pycache__"] or [base / pattern]


def find_patch_files(locations: Sequence[Path]) -> PatchFiles:
    """Find the patch files in `locations`, which are files or directories, without recursion."""
    resolved = [
        location.resolve() if location.is_dir() else _resolve_parent(location)
        for location in locations
    ]
    files, warnings = [], []
    for location in dict.fromkeys(resolved):
        if location.is_file() and location.suffix.lower() in _SUFFIXES:
            files.append(location)
        elif location.is_dir():
            scan = _scan_directory(location)
            files += scan.files
            warnings += scan.warnings
            if not scan.files and not any(other.parent == location for other in resolved):
                warnings.append(f"{location} contains no patch file ({', '.join(_SUFFIXES)}).")
        elif is_glob(str(location)):
            raise KpatchError(
                f"{location} matches no directory and no patch file.", hint="Check --patches."
            )
        else:
            raise KpatchError(
                f"{location} is not a directory.",
                hint="Pass the directory that contains your patch files.",
            )
    warnings += _describe_unread_diffs(resolved, set(files))
    return PatchFiles(list(dict.fromkeys(files)), warnings)


def assign_ids(files: Sequence[Path]) -> list[PatchSource]:
    """Assign each file its stem as id, prefixed with enough parent names to make it unique."""
    parents_by_stem = defaultdict(set)
    for path in files:
        parents_by_stem[path.stem].add(path.parent.parts)
    sources = []
    for path in files:
        parents, depth = parents_by_stem[path.stem], 0
        while len({parts[max(len(parts) - depth, 0) :] for parts in parents}) < len(parents):
            depth += 1
        names = path.parent.parts[1:][-depth:] if depth else ()
        sources.append(PatchSource("/".join([*names, path.stem]), path))
    return sources


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _is_ignored(name: str) -> bool:
    is_test = name.startswith("test_") and name.endswith(".py")
    return name[:1] in "._" or name in _IGNORED_NAMES or is_test


def _is_patch_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not _is_ignored(name)


def _scan_directory(directory: Path) -> PatchFiles:
    scan = PatchFiles([], [])
    for name in sorted(os.listdir(directory)):
        path = directory / name
        if _is_ignored(name) or path.is_dir():
            continue
        if _is_patch_name(name):
            scan.files.append(path)
        elif {"patch", "diff", "mbox", "eml"}.intersection(name.lower().split(".")[1:]):
            scan.warnings.append(
                f"{path} is not used: the name of a diff must end in .patch or .diff."
            )
        elif name.endswith((".sh", ".sed")):
            scan.warnings.append(
                f"{path} is a script, which is never run. If it patches vLLM, convert it to a "
                "diff with `kpatch capture --run`; otherwise start its name with `_`."
            )
    return scan


def _describe_unread_diffs(locations: Iterable[Path], used: Collection[Path]) -> Iterator[str]:
    """Yield a warning if subdirectories of `locations` contain diffs that are not in `used`."""
    unread = []
    for location in locations:
        for index, (parent, directories, names) in enumerate(os.walk(location)):
            is_code = index and ("__init__.py" in names or "pyvenv.cfg" in names)
            directories[:] = (
                [] if is_code else sorted(name for name in directories if name[0] not in "._")
            )
            for name in sorted(names) if index else ():
                is_diff = name.lower().endswith(DIFF_SUFFIXES) and not _is_ignored(name)
                if is_diff and Path(parent, name) not in used:
                    unread.append(f"{parent}/{name}")
            if index == _MAX_SUBDIRECTORIES:
                break
    if unread:
        yield (
            "Subdirectories are not searched, so these diffs are ignored: "
            f"{format_truncated_list(unread, 10)}. Pass their directories with --patches, which "
            "accepts a glob, or start the directory names with `_`."
        )
