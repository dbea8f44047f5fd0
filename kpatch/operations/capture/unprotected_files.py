"""Detect a script's changes to the files that its snapshot does not include."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kpatch.diffs.repository_layout import SOURCE_ROOTS, is_ignorable_path
from kpatch.environment.compiled_extensions import is_native_source
from kpatch.operations.capture.model import is_backup
from kpatch.paths import CSRC, is_compiled
from kpatch.store.snapshot import is_source

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


class UnprotectedChanges(NamedTuple):
    installed_paths: list[str]
    """Files of other packages, libraries and .pth files, relative to their import root."""
    checkout_paths: list[str]
    """The absolute paths of the sources beside an editable package, such as those in csrc/."""
    ignorable_paths: list[str]
    """The absolute paths of a checkout's files that no server reads, such as tests and logs."""


class UnprotectedFiles:
    """The sizes and modification times of those files, at the time of construction."""

    def __init__(self, import_roots: Iterable[Path], saved_directories: Collection[Path]) -> None:
        self._roots = list(dict.fromkeys(root.resolve() for root in import_roots))
        checkouts = (checkout for root in self._roots if (checkout := _find_checkout(root)))
        self._checkouts = list(dict.fromkeys(checkouts))
        self._saved_prefixes = tuple(f"{directory.resolve()}/" for directory in saved_directories)
        self._signatures = self._stat_files()

    def find_changes(self) -> UnprotectedChanges:
        changes = UnprotectedChanges([], [], [])
        signatures = self._stat_files()
        for location in sorted({path for path, _ in self._signatures.items() ^ signatures.items()}):
            path = Path(location)
            root = _find_parent(path, self._roots)
            checkout = _find_parent(path, self._checkouts)
            parts = path.relative_to(root).parts if root else ()
            is_ignorable = checkout is not None and (
                is_ignorable_path(path.relative_to(checkout).parts)
                or is_backup(location)
                or not (location in self._signatures or _is_code(location))
            )
            is_in_package = (
                root is not None and parts[0] != CSRC and (root / parts[0] / "__init__.py").exists()
            )
            if is_ignorable:
                changes.ignorable_paths.append(location)
            elif is_in_package or not checkout:
                changes.installed_paths.append("/".join(parts))
            else:
                changes.checkout_paths.append(location)
        return changes

    def _stat_files(self) -> dict[str, tuple[int, int]]:
        signatures = {}
        for entry in self._iter_files():
            with suppress(OSError):
                if not (entry.path.startswith(self._saved_prefixes) and is_source(entry)):
                    signatures[entry.path] = (entry.stat().st_size, entry.stat().st_mtime_ns)
        return signatures

    def _iter_files(self) -> Iterator[os.DirEntry[str]]:
        for checkout in self._checkouts:
            yield from _walk_files(checkout)
        for root in self._roots:
            for entry in () if _find_checkout(root) else _list_entries(root):
                if entry.name.isidentifier() and entry.is_dir():
                    is_saved = f"{entry.path}/" in self._saved_prefixes
                    files = _walk_files(entry.path)
                    yield from (file for file in files if is_saved or _is_code(file.name))
                elif entry.name.endswith((".py", ".pth")):
                    yield entry


def _find_checkout(import_root: Path) -> Path | None:
    """Return the project directory of an editable install, or None for a site directory."""
    if import_root.name.endswith("-packages"):  # Some wheels install a stray pyproject.toml.
        return None
    parents = [import_root.parent] if import_root.name in SOURCE_ROOTS else []
    for directory in (*parents, import_root):
        if any(os.path.exists(directory / name) for name in _PROJECT_FILES):
            return directory
    return None


def _find_parent(path: Path, directories: Iterable[Path]) -> Path | None:
    """Return the innermost of `directories` that contains `path`."""
    parents = filter(path.is_relative_to, directories)
    return max(parents, key=lambda parent: len(parent.parts), default=None)


def _is_code(path: str) -> bool:
    return path.endswith(".py") or is_compiled(path) or is_native_source(path)


def _walk_files(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    """Yield the files in `directory`, except bytecode, hidden directories and environments."""
    entries = _list_entries(directory)
    for entry in () if any(entry.name == "pyvenv.cfg" for entry in entries) else entries:
        if not entry.is_dir(follow_symlinks=False):
            if not entry.name.endswith(".pyc"):
                yield entry
        elif not entry.name.startswith((".", "__pycache__")):
            yield from _walk_files(entry.path)


def _list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError:
        return []
