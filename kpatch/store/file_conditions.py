"""Classify each recorded file by comparing it with the record and with its package's RECORD."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from kpatch.environment.dist_record import parse_rows
from kpatch.environment.package_finder import Environment
from kpatch.paths import STORE, split_path
from kpatch.store.record_replicas import RecordReplicas

Condition = Literal["intact", "undone", "edited", "replaced"]
"""A recorded file is as kpatch wrote it, back to its original, edited manually, or reinstalled."""


class FileClassifier:
    """Distinguishes kpatch's writes from manual edits and from an installer's writes."""

    def __init__(self, environment: Environment, replicas: RecordReplicas) -> None:
        self._environment = environment
        self._replicas = replicas
        self._record = replicas.record

    def classify_file(self, path: str, data: bytes | None, digest: str | None) -> Condition:
        """Return the condition of a recorded file. `data` is its content, and `digest` its hash."""
        entry = self._record.files[path]
        package, relative_path = split_path(path)
        if digest == entry.original:
            return "undone"
        is_from_kpatch = digest == entry.written or digest in entry.earlier
        is_same_version = self._has_recorded_version(package)
        is_from_installer = self._has_fresh_dist_record(path) and self.is_as_shipped(path, data)
        if not self._replicas.has_local_entry(path):
            # An installer removed the package's copy of the record, but may have left the patched
            # file.
            is_leftover = (
                is_from_kpatch and data is not None and (is_same_version or not entry.original)
            )
            return "intact" if is_leftover and not is_from_installer else "replaced"
        is_in_store = relative_path.startswith(f"{STORE}/")
        may_be_shipped = not is_in_store and STORE.encode() not in (data or b"")
        # A new release can ship the same bytes as a backport, so check RECORD even if the hash
        # matches what kpatch wrote.
        if may_be_shipped and (is_from_installer or not (is_from_kpatch or is_same_version)):
            return "replaced"
        return "intact" if is_from_kpatch else "edited"

    def is_reinstalled(self, package: str, conditions: Mapping[str, Condition]) -> bool:
        """Return whether `package` was reinstalled, upgraded or removed since it was patched."""

        def get_paths(condition: Condition) -> list[str]:
            paths = (path for path in conditions if conditions[path] == condition)
            return [path for path in paths if split_path(path)[0] == package]

        if not self._has_recorded_version(package) or get_paths("replaced"):
            return True
        is_undone = package not in self._replicas.copies or any(
            map(self._has_fresh_dist_record, get_paths("undone"))
        )
        return is_undone and not self._record.unfinished

    def get_shipped_row(self, path: str) -> str | None:
        """Return the file's line in RECORD before any patch."""
        dist_record, entry = self._environment.find_dist_record(path), self._record.files.get(path)
        package, relative_path = split_path(path)
        if dist_record is None or relative_path.startswith(f"{STORE}/"):
            return None
        if entry and self._replicas.has_local_entry(path) and dist_record.has_kpatch_rows(package):
            return entry.row
        return dist_record.find_row(path)

    def is_as_shipped(self, path: str, data: bytes | None) -> bool | None:
        """Return whether RECORD lists `data` as the file's original, or None without a RECORD."""
        if self._environment.find_dist_record(path) is None:
            return None
        line = self.get_shipped_row(path) or ""
        row = parse_rows(line.encode(errors="surrogateescape")).get(path)
        return row is None if data is None else row is not None and row.matches_content(data)

    def _has_recorded_version(self, package: str) -> bool:
        return self._record.get_version(package) == self._environment.get_version(package)

    def _has_fresh_dist_record(self, path: str) -> bool:
        """Return whether an installer, and not kpatch, last wrote the file's RECORD."""
        dist_record = self._environment.find_dist_record(path)
        return dist_record is not None and not dist_record.has_kpatch_rows(split_path(path)[0])
