"""A snapshot of package sources, used to detect and undo the changes that a script makes.

The snapshot is one archive next to the packages, and is created by an atomic rename. While it
exists, the install counts as unfinished, so a killed run is never mistaken for a completed one.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError
from kpatch.paths import SNAPSHOT, compute_sha256, is_compiled, scan_files, split_path
from kpatch.store.writer import replace_links_with_copies, restore_files

_ARCHIVE = "files.zip"
_MANIFEST = "packages.json"
_MAX_SOURCE_BYTES = 20 << 20


class SnapshotPackage(NamedTuple):
    directory: Path
    dist_record_path: Path | None
    """The distribution's RECORD. If it changes, the package was reinstalled after the snapshot."""


class FileDifference(NamedTuple):
    before: bytes | None
    after: bytes | None
    mode: int | None
    """The file's mode before the script."""
    is_link: bool = False


class Snapshot:
    def __init__(self, site_directory: Path) -> None:
        self._site_directory = site_directory
        self._directory = site_directory / SNAPSHOT

    @property
    def exists(self) -> bool:
        return os.path.lexists(self._directory)

    def save_packages(self, packages: Mapping[str, SnapshotPackage]) -> None:
        """Archive the sources of `packages`, and replace linked sources with copies.

        A script could otherwise write through a link into an installer's cache.
        """
        manifest = {
            name: {
                "folder": self._get_relative_path(package.directory),
                "record": self._get_relative_path(package.dist_record_path),
                "record_hash": _hash_record(package.dist_record_path),
                "no_files": sorted(_list_non_files(package.directory)),
            }
            for name, package in packages.items()
        }
        files = {
            f"{name}/{relative_path}": package.directory / relative_path
            for name, package in packages.items()
            for relative_path in _list_sources(package.directory)
        }
        self._directory.mkdir()
        try:
            partial_path = self._directory / f"{_ARCHIVE}.partial"
            with open(partial_path, "wb") as file:
                with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                    archive.writestr(_MANIFEST, json.dumps(manifest))
                    for path, location in files.items():
                        archive.write(location, path)
                file.flush()
                os.fsync(file.fileno())
            partial_path.rename(self._directory / _ARCHIVE)
            replace_links_with_copies(list(files.values()))
        except BaseException:
            self.delete_archive()
            raise

    @contextmanager
    def hold_lock(self) -> Iterator[int]:
        """Lock the snapshot, and yield the descriptor for the script to inherit.

        The lock lasts until all of the script's processes have exited.
        """
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise KpatchError(
                    "The script of an interrupted `capture --run` is still running.",
                    hint="Stop it or wait for it to exit, then run the command again.",
                ) from None
            yield descriptor
        finally:
            os.close(descriptor)

    def restore_packages(
        self, *, backup_directory: Path | None = None
    ) -> tuple[dict[str, FileDifference], list[str]]:
        """Undo all changes since the snapshot, and delete the snapshot.

        Return the changed files, and the names of reinstalled packages, which are not restored. If
        `backup_directory` is set, the changed contents are saved there first.
        """
        if not (self._directory / _ARCHIVE).exists():  # No script has started yet.
            self.delete_archive()
            return {}, []
        try:
            with zipfile.ZipFile(self._directory / _ARCHIVE) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                directories = {
                    name: self._site_directory / entry["folder"]
                    for name, entry in manifest.items()
                    if _hash_record(entry["record"] and self._site_directory / entry["record"])
                    == entry["record_hash"]
                }
                differences = _find_differences(archive, directories)
                new_non_files = {
                    f"{name}/{relative_path}": directory / relative_path
                    for name, directory in directories.items()
                    for relative_path in _list_non_files(directory).difference(
                        manifest[name]["no_files"]
                    )
                }
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise KpatchError(
                f"{self._directory}, the snapshot of `capture --run`, is damaged: {error}.",
                hint="Delete it, and list the script's changes with `kpatch status --edits`.",
            ) from None
        locations = {
            path: directories[split_path(path)[0]] / split_path(path)[1] for path in differences
        }
        if backup_directory is not None:
            restore_files(
                {
                    backup_directory / path: difference.after
                    for path, difference in differences.items()
                    if difference.after is not None
                }
            )
        links = {
            path: location for path, location in new_non_files.items() if location.is_symlink()
        }
        # Removing a file, even a nonexistent one, also removes its empty parent directories.
        absent_files = [
            location / "none" for path, location in new_non_files.items() if path not in links
        ]
        restore_files(dict.fromkeys([*links.values(), *absent_files]))
        restore_files(
            {locations[path]: entry.before for path, entry in differences.items()},
            {locations[path]: entry.mode for path, entry in differences.items() if entry.mode},
        )
        self.delete_archive()
        differences.update(dict.fromkeys(links, FileDifference(None, None, None, is_link=True)))
        return differences, [name for name in manifest if name not in directories]

    def delete_archive(self) -> None:
        shutil.rmtree(self._directory)

    def _get_relative_path(self, path: Path | None) -> str | None:
        return os.path.relpath(path.resolve(), self._site_directory.resolve()) if path else None


def is_source(entry: os.DirEntry[str]) -> bool:
    """Return whether a snapshot includes the file `entry`."""
    is_text = entry.is_file() and not is_compiled(entry.path)
    return is_text and entry.stat().st_size <= _MAX_SOURCE_BYTES


def _list_sources(directory: Path) -> list[str]:
    entries = scan_files(directory, "") if directory.is_dir() else ()
    return [relative_path for relative_path, entry in entries if is_source(entry)]


def _list_non_files(directory: Path) -> set[str]:
    """Return the subdirectories, the symlinks to directories, and the dangling symlinks."""
    paths: set[str] = set()
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        dangling = (name for name in names if not os.path.exists(f"{parent}/{name}"))
        paths.update(
            os.path.relpath(f"{parent}/{name}", directory) for name in (*subdirectories, *dangling)
        )
    return paths


def _find_differences(
    archive: zipfile.ZipFile, directories: Mapping[str, Path]
) -> dict[str, FileDifference]:
    saved = {member.filename: member for member in archive.infolist()}
    differences = {}
    for package, directory in directories.items():
        current_paths = {f"{package}/{relative_path}" for relative_path in _list_sources(directory)}
        for path in sorted(
            current_paths.union(name for name in saved if name.startswith(f"{package}/"))
        ):
            location = directory / split_path(path)[1]
            before = archive.read(path) if path in saved else None
            mode = stat.S_IMODE(saved[path].external_attr >> 16) if path in saved else None
            after = location.read_bytes() if location.is_file() else None
            mode_after = None if after is None else stat.S_IMODE(location.stat().st_mode)
            if (before, mode) != (after, mode_after):
                differences[path] = FileDifference(before, after, mode, location.is_symlink())
    return differences


def _hash_record(record: Path | None) -> str | None:
    return compute_sha256(record.read_bytes()) if record and record.is_file() else None
