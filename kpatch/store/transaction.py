"""Compute the writes that bring an install to an expected state. `writer` performs them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kpatch.environment.aiter_sources import AITER
from kpatch.environment.dist_record import DistRecord, format_row
from kpatch.environment.package import Package
from kpatch.paths import (
    ORIGINALS,
    RECORD,
    VLLM,
    compute_optional_sha256,
    compute_sha256,
    list_files,
    split_path,
)
from kpatch.store.aiter_modules import MANIFEST, ModuleUpdate
from kpatch.store.install import Install
from kpatch.store.record import FileEntry, Record

_EDIT_BACKUP_DIRECTORY = "vllm-kpatch-edits"


class ExpectedFile(NamedTuple):
    content: bytes | None
    patches: tuple[str, ...]
    recipe: str | None = None


@dataclass(frozen=True)
class Transaction:
    edit_backups: Mapping[Path, bytes]
    """Backups of the manual edits that the transaction discards."""
    journal_writes: tuple[tuple[Path, bytes], ...]
    """The first writes, in order. They create a journal in each package, starting with vLLM.

    A journal is an unfinished record that describes every intermediate state of the transaction.
    """
    writes: Mapping[Path, bytes | None]
    """The main writes, in order. None deletes a file.

    Unchanged files are included, so that their leftover staged files and bytecode are removed.
    """
    records: Mapping[Path, bytes | None]
    """The final record that replaces each journal. vLLM's is last, and commits the transaction."""
    modes: Mapping[Path, int]
    """The modes of the deleted files that the transaction restores."""
    package_directories: Mapping[Path, Path]
    """Maps each path of the transaction to the directory of its package."""
    module_update: ModuleUpdate
    """The deletions and renames of AITER's modules, which follow the main writes."""


def prepare_transaction(
    install: Install, files: Mapping[str, ExpectedFile], record: Record | None
) -> Transaction:
    """Return the transaction that writes `files` and `record` to `install`.

    If `record` is None and `files` is empty, the transaction restores all original files.
    """
    patched_packages = _get_package_names(files) | ({VLLM} if record else set())
    currently_patched = _get_package_names(filter(install.is_patched, install.record.files))
    module_update = install.plan_aiter_update({path: file.content for path, file in files.items()})
    patched_packages |= {AITER} if module_update.manifest else set()
    currently_patched |= {AITER} if module_update.journal else set()
    package_names = [
        VLLM,
        *sorted({*patched_packages, *currently_patched, *install.replicas.stores} - {VLLM}),
    ]
    recorded = (path for path in install.record.files if split_path(path)[0] in package_names)
    entries = {
        path: _build_file_entry(install, path, files.get(path)) for path in {*recorded, *files}
    }
    contents = {
        path: files[path].content if path in files else install.read_original(path)
        for path in entries
    }
    originals = {path: data for path in files if (data := install.read_original(path)) is not None}
    final_record = None
    if record:
        final_entries = {path: replace(entries[path], earlier=()) for path in files}
        final_record = _add_package_versions(
            install, replace(record, files=final_entries), patched_packages
        ).to_bytes()
    journal = replace(record or Record(install.version), unfinished=True, files=entries)

    def get_write_order(path: str) -> tuple[bool, bool, str]:
        # Add files first and delete files last, so that no module ever imports a missing one.
        return contents[path] is None, entries[path].original is not None, path

    # vLLM's journal is written first, and its final record is written last.
    records = {
        f"{name}/{RECORD}": final_record if name in patched_packages else None
        for name in package_names[::-1]
    }
    if AITER in package_names:
        records = {MANIFEST: module_update.manifest, **records}
    saved_originals = {_get_original_path(path, data): data for path, data in originals.items()}
    ordered = {
        **saved_originals,
        **{path: contents[path] for path in sorted(entries, key=get_write_order)},
    }
    stored_paths = (
        f"{name}/{ORIGINALS}/{file}"
        for name in package_names
        for file in list_files(install.environment.get_package(name).directory / ORIGINALS)
    )
    obsolete_paths = [path for path in stored_paths if path not in saved_originals]
    package_directories = {
        install.environment.get_absolute_path(path): install.environment.get_package(
            split_path(path)[0]
        ).directory
        for path in (*records, *ordered, *obsolete_paths)
    }
    dist_records: dict[Path, DistRecord] = {}
    for package in map(install.environment.get_package, package_names):
        record_data = records[f"{package.name}/{RECORD}"]
        update = _DistRecordUpdate(entries, files, originals, record_data, module_update)
        for dist_record in package.dist_records:
            # One distribution can contain several packages.
            latest = dist_records.get(dist_record.path, dist_record)
            dist_records[dist_record.path] = update.update_dist_record(latest, package)
            package_directories[dist_record.path] = package.directory
    edit_backups = _collect_edit_backups(install)
    journal_writes = _build_journal_writes(
        install, _add_package_versions(install, journal, package_names), package_names
    )
    if module_update.journal:
        journal_writes.append((MANIFEST, module_update.journal))
    return Transaction(
        edit_backups,
        tuple((install.environment.get_absolute_path(path), data) for path, data in journal_writes),
        {
            **{install.environment.get_absolute_path(path): data for path, data in ordered.items()},
            **{path: dist_record.data for path, dist_record in dist_records.items()},
            **dict.fromkeys(map(install.environment.get_absolute_path, obsolete_paths)),
        },
        {install.environment.get_absolute_path(path): data for path, data in records.items()},
        {
            install.environment.get_absolute_path(path): entry.mode
            for path, entry in entries.items()
            if entry.mode
        },
        {**package_directories, **dict.fromkeys(edit_backups, install.target.package_directory)},
        module_update,
    )


def _get_package_names(paths: Iterable[str]) -> set[str]:
    return {split_path(path)[0] for path in paths}


def _get_original_path(path: str, original: bytes) -> str:
    return f"{split_path(path)[0]}/{ORIGINALS}/{compute_sha256(original)}"


def _add_package_versions(install: Install, record: Record, packages: Iterable[str]) -> Record:
    versions = {name: install.get_version(name) for name in packages if name != VLLM}
    return replace(record, packages={**record.packages, **versions})


def _build_journal_writes(
    install: Install, journal: Record, package_names: list[str]
) -> list[tuple[str, bytes]]:
    """Return the writes that create the journal in each package.

    An adopted file no longer has its original content on disk, so its original is saved before any
    journal lists the file.
    """

    def build_replica_writes(record: Record) -> list[tuple[str, bytes]]:
        data = record.to_bytes()
        return [(f"{name}/{RECORD}", data) for name in package_names]

    adopted = {path for path in install.newly_adopted if path in journal.files}
    unsaved = [
        (path, data)
        for path in sorted(adopted)
        if (data := install.read_original(path)) is not None
    ]
    if not unsaved:
        return build_replica_writes(journal)
    old_record = install.record
    versions = {**journal.packages, **old_record.packages}
    initial_journal = replace(
        old_record, vllm=old_record.vllm or journal.vllm, unfinished=True, packages=versions
    )
    originals = [(_get_original_path(path, data), data) for path, data in unsaved]
    return [*build_replica_writes(initial_journal), *originals, *build_replica_writes(journal)]


def _build_file_entry(install: Install, path: str, expected: ExpectedFile | None) -> FileEntry:
    old_entry = install.record.files.get(path)
    original = compute_optional_sha256(install.read_original(path))
    written = compute_optional_sha256(expected.content) if expected else original
    is_changed = install.is_patched(path) or path in install.newly_adopted
    location, mode = install.environment.get_absolute_path(path), None
    if original and not location.exists():
        mode = old_entry.mode if old_entry and (not expected or expected.content is None) else None
    elif original and written is None:
        mode = stat.S_IMODE(os.stat(location).st_mode)
    return FileEntry(
        original,
        written,
        expected.patches if expected else (),
        (install.hashes[path],) if is_changed else (),
        expected.recipe if expected else None,
        mode,
        install.classifier.get_shipped_row(path),
    )


class _DistRecordUpdate(NamedTuple):
    """The rows that RECORD must contain so that an uninstall removes all of kpatch's files."""

    entries: Mapping[str, FileEntry]
    files: Mapping[str, ExpectedFile]
    originals: Mapping[str, bytes]
    record: bytes | None
    module_update: ModuleUpdate

    def update_dist_record(self, dist_record: DistRecord, package: Package) -> DistRecord:
        def is_in_dist_record(path: str) -> bool:
            owner = package.find_dist_record(path) if split_path(path)[0] == package.name else None
            return owner is not None and owner.path == dist_record.path

        contents = {
            path: expected.content
            for path, expected in self.files.items()
            if is_in_dist_record(path)
        }
        contents.update(
            (_get_original_path(path, data), data)
            for path, data in self.originals.items()
            if is_in_dist_record(path)
        )
        added = {}
        if self.record and dist_record.path == package.dist_records[0].path:
            contents[f"{package.name}/{RECORD}"] = self.record
            if package.name == AITER and self.module_update.manifest:
                contents[MANIFEST] = self.module_update.manifest
                added.update(self.module_update.rows)
        if not contents and not dist_record.has_kpatch_rows(package.name):
            return dist_record
        changed = {
            path: entry.row for path, entry in self.entries.items() if is_in_dist_record(path)
        }
        for path, data in contents.items():
            if changed.get(path):
                changed[path] = format_row(path, data)
            else:
                added[path] = format_row(path, data)
        return dist_record.replace_rows(package.name, changed, added)


def _collect_edit_backups(install: Install) -> dict[Path, bytes]:
    """Return the backups of manual edits. They are outside vllm/, to survive an uninstall."""
    directory = install.target.package_directory.parent / _EDIT_BACKUP_DIRECTORY
    return {
        directory / compute_sha256(data)[:8] / path.removeprefix(f"{VLLM}/"): data
        for path in install.get_paths_by_condition("edited")
        if (data := install.current_contents[path]) is not None
    }
