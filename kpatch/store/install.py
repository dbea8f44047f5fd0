"""A read-only view of an install: its record, the condition of each file, and its originals."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from kpatch.environment.aiter_sources import FileChanges
from kpatch.environment.architectures import Architectures, resolve_architectures
from kpatch.environment.package import get_display_name
from kpatch.environment.package_finder import Environment
from kpatch.environment.target import Target
from kpatch.errors import Drift
from kpatch.fingerprint import compute_fingerprint
from kpatch.paths import SNAPSHOT, compute_optional_sha256
from kpatch.store.aiter_modules import ModuleUpdate, SourceHashes, hash_sources, is_build_input
from kpatch.store.file_conditions import Condition, FileClassifier
from kpatch.store.lock import is_inside_capture_script
from kpatch.store.originals import Originals, read_recorded_original
from kpatch.store.record_replicas import RecordReplicas

INTERRUPTED_CAPTURE_MESSAGE = (
    "A `capture --run` was interrupted; run `kpatch capture` again, which first undoes it."
)


class Install:
    """A snapshot of the state of vLLM and the other packages. Paths start with the package name."""

    def __init__(self, target: Target, adopted: Mapping[str, bytes | None] | None = None) -> None:
        """`adopted` has the originals of manually edited files that a new patch will capture."""
        self.target = target
        self.environment = environment = Environment(target)
        self.version = environment.vllm.version
        self.replicas = RecordReplicas(environment)
        self.record = self.replicas.record
        self.classifier = FileClassifier(environment, self.replicas)
        self._adopted = dict(adopted or {})
        self.current_contents = {
            path: environment.read_file(path) for path in (*self.record.files, *self._adopted)
        }
        self.hashes = {
            path: compute_optional_sha256(data) for path, data in self.current_contents.items()
        }
        self.conditions = {
            path: self.classifier.classify_file(
                path, self.current_contents[path], self.hashes[path]
            )
            for path in self.record.files
        }
        originals = {
            path: read_recorded_original(
                environment,
                path,
                entry,
                self.current_contents[path],
                is_patched=self.is_patched(path),
            )
            for path, entry in self.record.files.items()
        }
        self.newly_adopted = [path for path in self._adopted if not self.is_patched(path)]
        """The adopted files whose originals are not saved yet."""
        originals.update((path, self._adopted[path]) for path in self.newly_adopted)
        self._originals = Originals(environment, originals)

    @property
    def is_interrupted(self) -> bool:
        return self.replicas.is_interrupted

    @cached_property
    def reinstalled_packages(self) -> tuple[str, ...]:
        """The packages that were reinstalled, upgraded or removed since the record was written."""
        conditions = {
            path: condition
            for path, condition in self.conditions.items()
            if path not in self._adopted
        }
        packages = self.replicas.patched_packages if self.replicas.copies else ()
        return tuple(name for name in packages if self.classifier.is_reinstalled(name, conditions))

    @property
    def fingerprint(self) -> str:
        """A hash of every patched file's current content, and of its package's version."""
        hashes = {path: self.hashes[path] for path in filter(self.is_patched, self.record.files)}
        return compute_fingerprint(hashes, self.get_version)

    def adopt_originals(self, originals: Mapping[str, bytes | None]) -> Install:
        return Install(self.target, originals)

    @property
    def title(self) -> str:
        return f"vLLM {self.version} at {self.target.package_directory}"

    @property
    def has_interrupted_capture(self) -> bool:
        site = self.target.package_directory.parent
        return os.path.lexists(site / SNAPSHOT) and not is_inside_capture_script(site)

    @property
    def is_stale(self) -> bool:
        return bool(self.reinstalled_packages)

    def resolve_architectures(self, requested: Architectures) -> Architectures:
        """Return the architectures to build for. `requested` is the value of `--arch`."""
        return resolve_architectures(requested, self.record.architectures or Architectures())

    def get_problems(self, *, include_edits: bool = True) -> list[str]:
        """Return the problems that make the install unsafe to serve from, for any selection."""
        problems = [INTERRUPTED_CAPTURE_MESSAGE] if self.has_interrupted_capture else []
        if self.is_interrupted:
            problems.append("An apply or revert was interrupted; run either command to recover.")
        for package in self.reinstalled_packages:
            event = "reinstalled" if self.environment.find_package(package) else "removed"
            problems.append(
                f"The record is stale: {get_display_name(package)} was {event} "
                f"since {self.record.get_version(package)} was patched."
            )
        if include_edits and (edited := self.get_paths_by_condition("edited")):
            problems.append(f"{describe_manual_edits(edited)}.")
        return problems

    def get_paths_by_condition(self, condition: Condition) -> list[str]:
        """Return the recorded paths that have `condition`, except adopted files."""
        return [
            path
            for path, actual in self.conditions.items()
            if actual == condition and path not in self._adopted
        ]

    def is_patched(self, path: str) -> bool:
        return self.conditions.get(path) in ("intact", "edited")

    def get_version(self, package: str) -> str | None:
        return self.environment.get_version(package)

    def list_paths(self, package: str) -> list[str]:
        return self._originals.list_files(package)

    def read_original(self, path: str) -> bytes | None:
        return self._originals.read_file(path)

    def find_aiter_modules(self, files: Mapping[str, bytes | None]) -> dict[str, SourceHashes]:
        """Return the AITER modules that the patched `files` affect. Raise `Drift` if unknown."""
        return self.replicas.aiter_modules.find_modules(
            self._select_aiter_changes(files), self.list_paths, self.read_original
        )

    def plan_aiter_update(self, files: Mapping[str, bytes | None]) -> ModuleUpdate:
        """Return the update of AITER's modules for a write that leaves only `files` patched."""
        # After an interruption, a file that has its original content may never have been written.
        current_files = {
            path: data
            for path, data in self.current_contents.items()
            if is_build_input(path)
            and (self.is_patched(path) or path in self._adopted or not self.is_interrupted)
        }
        modules, patched_modules = {}, {}
        with suppress(Drift):  # The planner reports it, and it must not prevent a revert.
            modules = self.find_aiter_modules(files)
        with suppress(Drift):
            patched_modules = self.find_aiter_modules(current_files)
        changes = self._select_aiter_changes(files)
        written_paths = [
            path for path, (old, new) in changes.items() if current_files.get(path, old) != new
        ]
        return self.replicas.aiter_modules.plan_update(
            hash_sources(changes),
            modules,
            patched_modules,
            written_paths,
            {*files, *self.record.files},
        )

    def _select_aiter_changes(self, files: Mapping[str, bytes | None]) -> FileChanges:
        paths = filter(is_build_input, files)
        return {path: (self.read_original(path), files[path]) for path in paths}


def describe_manual_edits(paths: Iterable[str]) -> str:
    return f"{', '.join(sorted(paths))} changed manually since the last apply"
