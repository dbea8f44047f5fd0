"""Read and merge the copies of the record. Every patched package contains one.

An installer removes one package at a time together with its copy, so each copy must be usable
without the others.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from kpatch.environment.aiter_sources import AITER
from kpatch.environment.package_finder import Environment
from kpatch.paths import ORIGINALS, RECORD, STAGED_SUFFIX, STORE, VLLM, list_files, split_path
from kpatch.store.aiter_modules import ModuleStore
from kpatch.store.record import Record, build_corruption_error, decode_record


class RecordReplicas:
    """The copies of the record in one environment, and the result of merging them."""

    def __init__(self, environment: Environment) -> None:
        self.stores = {package.name: package for package in environment.list_packages_with_store()}
        """The packages that have a `_kpatch` directory, by name."""
        self._data = {name: package.read_file(RECORD) for name, package in self.stores.items()}
        self._check_orphaned_originals()
        self.copies = {
            name: decode_record(data, name) for name, data in self._data.items() if data is not None
        }
        self.record = merge_records(self.copies)
        self.aiter_modules = ModuleStore(environment)

    @cached_property
    def patched_packages(self) -> tuple[str, ...]:
        """The record's packages, including uninstalled ones. vLLM is always the first."""
        others = {split_path(path)[0] for path in self.record.files} - {VLLM}
        if self.aiter_modules.has_manifest:
            others.add(AITER)
        return (VLLM, *sorted(others))

    @cached_property
    def is_interrupted(self) -> bool:
        """Whether a write was interrupted, even before its first rename or after its last."""
        return self.record.unfinished or any(
            os.path.lexists(package.directory / f"{RECORD}{STAGED_SUFFIX}")
            if name in self.copies
            else all(path.endswith(STAGED_SUFFIX) for path in list_files(package.directory / STORE))
            for name, package in self.stores.items()
        )

    @property
    def is_consistent(self) -> bool:
        """Whether all copies, each package's RECORD and AITER's modules match the same write."""
        if not self.aiter_modules.matches_record(self.record):
            return False
        data = self._data.get(VLLM)
        return self._data == dict.fromkeys(self.patched_packages, data) and all(
            package.dist_records[0].has_matching_hash(f"{name}/{RECORD}", data)
            for name, package in self.stores.items()
            if package.dist_records
        )

    def has_local_entry(self, path: str) -> bool:
        """Return whether the copy in the package of `path` lists that file."""
        copy = self.copies.get(split_path(path)[0])
        return copy is not None and path in copy.files

    def _check_orphaned_originals(self) -> None:
        for name, package in self.stores.items():
            if self._data[name] is None and list_files(package.directory / ORIGINALS):
                message = f"{name}/{RECORD} is missing, though {name}/{ORIGINALS}/ has saved files"
                raise build_corruption_error(message, name)


def merge_records(copies: Mapping[str, Record]) -> Record:
    """Merge `copies`, which are keyed by package.

    Each package's copy has priority for the files and the version of that package.
    """
    if not copies:
        return Record()
    base = copies.get(VLLM) or Record(next(iter(copies.values())).vllm)
    if all(copy == base for copy in copies.values()):
        return base
    patches, digests = dict(base.patches), dict(base.digests)
    files, versions = dict(base.files), dict(base.packages)
    other_copies = {package: copy for package, copy in copies.items() if package != VLLM}
    for package, copy in other_copies.items():
        for result in copy.patches.values():
            edits_package = any(split_path(path)[0] == package for path in result.files)
            if edits_package and not (result.id in patches and patches[result.id].files):
                patches[result.id], digests[result.id] = result, copy.digests[result.id]
                files = {**{path: copy.files[path] for path in result.files}, **files}
        versions = {**copy.packages, **versions}
    for package, copy in other_copies.items():
        files.update(
            (path, entry) for path, entry in copy.files.items() if split_path(path)[0] == package
        )
        versions[package] = copy.packages.get(package)
    unfinished = any(copy.unfinished for copy in copies.values())
    return replace(
        base,
        unfinished=unfinished,
        patches=patches,
        digests=digests,
        files=files,
        packages=versions,
    )
