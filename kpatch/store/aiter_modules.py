"""Compute which AITER modules a write removes or restores. See docs/aiter-diffs.md.

AITER builds a module only if its library is missing. The record does not list these libraries,
because AITER replaces them after `apply`, and because they are too large to hold in memory. A
manifest lists them instead, and their originals are saved by renaming.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kpatch.environment import aiter_builds
from kpatch.environment.aiter_sources import (
    AITER,
    AITER_META,
    BUILD_CONFIG,
    FileChanges,
    find_affected_modules,
    parse_build_config,
)
from kpatch.environment.package import Package
from kpatch.environment.package_finder import Environment
from kpatch.errors import Drift
from kpatch.paths import STORE, compute_optional_sha256, split_path
from kpatch.store.record import Record, build_corruption_error

_DIRECTORY = f"{STORE}/modules"
MANIFEST = f"{AITER}/{_DIRECTORY}/manifest.json"
_SAVED_PREFIX = ".kpatch-original-"

SourceHashes = dict[str, str | None]


@dataclass(frozen=True)
class Manifest:
    version: str = ""
    unfinished: bool = False
    sources: SourceHashes = field(default_factory=dict)
    """The hash of each patched file that a module can depend on."""
    modules: dict[str, SourceHashes] = field(default_factory=dict)
    """The subset of `sources` that each affected module depends on."""
    saved: dict[str, str] = field(default_factory=dict)
    """The hash and size of each saved library in RECORD's format, by its original location."""
    caches: list[str] = field(default_factory=list)
    """The build directories that environment variables named during earlier writes."""

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), indent=1, sort_keys=True).encode() + b"\n"


@dataclass
class ModuleUpdate:
    """The file operations that make AITER's libraries consistent with its sources."""

    manifest: bytes | None = None
    journal: bytes | None = None
    """The manifest during the write. None if there is nothing to do."""
    deletions: list[Path] = field(default_factory=list)
    """Libraries and build directories that AITER can build again."""
    renames: list[tuple[Path, Path]] = field(default_factory=list)
    rows: dict[str, str] = field(default_factory=dict)
    """The RECORD rows of the saved libraries, by path."""
    stale_modules: set[str] = field(default_factory=set)
    removed_libraries: dict[str, SourceHashes] = field(default_factory=dict)
    """Maps each library that the patches remove, or have removed, to its patched sources."""
    warnings: list[str] = field(default_factory=list)


def is_build_input(path: str) -> bool:
    """Return whether an AITER module can depend on the file at `path`."""
    package, relative_path = split_path(path)
    is_source = package == AITER_META and not relative_path.startswith(f"{STORE}/")
    return is_source or path == BUILD_CONFIG


class ModuleStore:
    """The libraries that AITER has built in one environment, and their saved originals."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._data = environment.read_file(MANIFEST)
        self.has_manifest = self._data is not None
        try:
            self._manifest = manifest = Manifest(**json.loads(self._data or "{}"))
            if any(type(v) is not type(vars(Manifest())[k]) for k, v in vars(manifest).items()):
                raise TypeError("a value has the wrong type")
        except (ValueError, TypeError) as error:
            raise build_corruption_error(f"{MANIFEST} is damaged: {error}", AITER) from None
        self._scans: list[tuple[SourceHashes, dict[str, SourceHashes]]] = [({}, {})]
        if not manifest.unfinished and self._has_same_version:
            self._scans.append((manifest.sources, manifest.modules))

    def find_modules(
        self,
        changes: FileChanges,
        list_paths: Callable[[str], Iterable[str]],
        read_original: Callable[[str], bytes | None],
    ) -> dict[str, SourceHashes]:
        """Return the modules that `changes` affect. Raise `Drift` if they are unknown."""
        sources = hash_sources(changes)
        for scanned_sources, modules in self._scans:
            if scanned_sources == sources:
                return modules
        paths = list_paths(AITER_META) if self._environment.find_package(AITER_META) else ()
        modules = {
            name: {path: sources[path] for path in changed_paths}
            for name, changed_paths in find_affected_modules(changes, paths, read_original).items()
        }
        self._scans.append((sources, modules))
        return modules

    def matches_record(self, record: Record) -> bool:
        """Return whether the libraries are current, provided that the files match `record`."""
        sources = {path: e.written for path, e in record.files.items() if is_build_input(path)}
        manifest = self._manifest
        return not self._environment.find_package(AITER) or (
            sources == manifest.sources
            and not self.plan_update(sources, manifest.modules, (), (), record.files).journal
        )

    def plan_update(
        self,
        sources: SourceHashes,
        modules: dict[str, SourceHashes],
        patched_modules: Collection[str],
        written_paths: Collection[str],
        recorded_paths: Collection[str],
    ) -> ModuleUpdate:
        """Return the update for a write after which `sources` are patched and affect `modules`.

        `patched_modules` are affected before the write, and `written_paths` change in it. A
        library in `recorded_paths` is written by a patch, so the update does not remove it.
        """
        old, update = self._manifest, ModuleUpdate()
        patched_modules = {*patched_modules, *old.modules}
        is_relevant = sources or patched_modules or self.has_manifest
        if not (is_relevant and self._environment.find_package(AITER)):
            return update
        is_old_valid = self._has_same_version and not old.unfinished
        all_modules = {*modules, *patched_modules}
        update.stale_modules = {
            name
            for name in all_modules
            if not is_old_valid
            or name not in modules
            or modules[name] != old.modules.get(name)
            or not modules[name].keys().isdisjoint(written_paths)
        }
        known_names = all_modules | self._configured_names
        libraries = {self._aiter.directory / key for key in old.saved}
        libraries.update(*map(aiter_builds.iter_libraries, self._directories))
        saved: dict[str, str] = {}
        for library in sorted(libraries):
            name = aiter_builds.find_module_name(library, known_names)
            if name is not None and name in all_modules:
                is_patched = name in patched_modules
                exists = library.is_file() and f"{AITER}/jit/{library.name}" not in recorded_paths
                saved |= self._plan_library(
                    update, library, name, modules.get(name), is_patched=is_patched, exists=exists
                )
        update.deletions += [
            path
            for directory in self._directories
            for path in aiter_builds.iter_build_directories(directory)
            if aiter_builds.find_module_name(path, known_names) in update.stale_modules
        ]
        remaining = {
            key: digest
            for key, digest in saved.items()
            if aiter_builds.find_module_name(Path(key), known_names) in modules
        }
        for key, digest in remaining.items():
            if os.path.dirname(key) == "jit":
                path = f"{AITER}/{self._get_saved_path(key).relative_to(self._aiter.directory)}"
                update.rows[path] = f"{path},{digest}"
        new = Manifest(self._aiter.version, False, sources, modules, remaining, old.caches)
        if update.stale_modules or update.deletions or (new != old if sources else self._data):
            new = replace(new, caches=sorted({*old.caches, *aiter_builds.list_configured_caches()}))
            journal_modules: dict[str, SourceHashes] = {name: {} for name in all_modules}
            journal = replace(new, unfinished=True, modules=journal_modules, saved=saved)
            update.journal = journal.to_bytes()
        update.manifest = new.to_bytes() if sources else None
        return update

    def _plan_library(
        self,
        update: ModuleUpdate,
        library: Path,
        name: str,
        sources: SourceHashes | None,
        *,
        is_patched: bool,
        exists: bool,
    ) -> dict[str, str]:
        """Add the operations on one library to `update`, and return its entry in `Manifest.saved`.

        `sources` is None if the module `name` has no patched source after the write, and
        `is_patched` is whether it has one before.
        """
        is_installed = library.is_relative_to(self._aiter.directory)
        key = str(library.relative_to(self._aiter.directory) if is_installed else library)
        saved_path = self._get_saved_path(key)
        saved_digest = self._manifest.saved.get(key) if self._has_same_version else None
        dist_record = self._aiter.find_dist_record(f"{AITER}/{key}")
        row = dist_record.find_row(f"{AITER}/{key}") if dist_record else None
        original_digest = None
        if exists and not is_patched:
            original_digest = _compute_digest(library)
        elif exists:
            original_digest = _match_digest(library, [saved_digest, row and row.partition(",")[2]])
        if sources is not None:
            if original_digest or saved_digest or (exists and name in update.stale_modules):
                update.removed_libraries[f"{AITER}/{key}" if is_installed else key] = sources
            if original_digest:
                update.stale_modules.add(name)
                update.renames.append((library, saved_path))
                return {key: original_digest}
            # No manifest describes a cache that is mounted after `apply`.
            if exists and not is_installed and self._is_older(library, sources):
                update.stale_modules.add(name)
            if exists and name in update.stale_modules:
                update.deletions.append(library)
        elif not original_digest:
            if _match_digest(saved_path, [saved_digest]) and saved_digest:
                update.renames.append((saved_path, library))
                return {key: saved_digest}
            update.deletions += [library] * exists
            if saved_digest and is_installed:
                update.warnings.append(
                    f"{saved_path}, the saved original of {library}, is missing or damaged. "
                    "AITER will rebuild that module from its original sources."
                )
        if (sources is None or not saved_digest) and key in self._manifest.saved:
            update.deletions += [saved_path] * os.path.lexists(saved_path)
        digest = original_digest or saved_digest
        return {key: digest} if digest else {}

    def _is_older(self, library: Path, sources: Iterable[str]) -> bool:
        locations = filter(Path.exists, map(self._environment.get_absolute_path, sources))
        return any(library.stat().st_mtime < path.stat().st_mtime for path in locations)

    def _get_saved_path(self, key: str) -> Path:
        """Return where the library `key` is saved, which must be on the same file system."""
        library = self._aiter.directory / key
        is_installed_module = library.parent == self._aiter.directory / "jit"
        parent = self._aiter.directory / _DIRECTORY if is_installed_module else library.parent
        return parent / f"{_SAVED_PREFIX}{library.name}"

    @property
    def _aiter(self) -> Package:
        return self._environment.get_package(AITER)

    @property
    def _has_same_version(self) -> bool:
        return self.has_manifest and self._manifest.version == self._aiter.version

    @cached_property
    def _directories(self) -> list[Path]:
        installed = self._aiter.directory / "jit"
        caches = {
            *self._manifest.caches,
            *aiter_builds.list_configured_caches(),
            *aiter_builds.list_default_caches(),
        }
        return [installed, *map(Path, sorted(caches - {os.path.realpath(installed)}))]

    @cached_property
    def _configured_names(self) -> set[str]:
        with suppress(Drift):
            return set(parse_build_config(self._environment.read_file(BUILD_CONFIG)))
        return set()


def hash_sources(changes: FileChanges) -> SourceHashes:
    return {path: compute_optional_sha256(new) for path, (_, new) in changes.items()}


def _compute_digest(library: Path) -> str:
    """Return the hash and size fields of a RECORD row, without holding the file in memory."""
    digest = hashlib.sha256()
    with open(library, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
        encoded = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
        return f"sha256={encoded},{file.tell()}"


def _match_digest(library: Path, candidates: Collection[str | None]) -> str | None:
    """Return the digest of `library` if it is in `candidates`. Sizes are compared first."""
    suffix = f",{library.stat().st_size}" if library.is_file() else None
    if not (suffix and any(digest and digest.endswith(suffix) for digest in candidates)):
        return None
    digest = _compute_digest(library)
    return digest if digest in candidates else None
