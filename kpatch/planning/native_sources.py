"""`NativeSources`: an install's original files, with vLLM's csrc/ directory as one more package.

The sources are fetched only when a patch reads them. The record keeps the files and the analyses
that the last plan used, so the same patches can be planned again without the sources.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kpatch.discovery.catalog import compute_kpatch_digest
from kpatch.errors import KpatchError
from kpatch.native.source_options import SourceOptions
from kpatch.paths import (
    CSRC,
    VLLM,
    compute_optional_sha256,
    compute_sha256,
    is_native_path,
    scan_files,
)
from kpatch.store.install import Install

if TYPE_CHECKING:
    from kpatch.native.sources import BuildIdentity

SourceChanges = Mapping[str, bytes | None]
"""The new content of each changed file in csrc/, or None for a deleted file."""


class SourcesUnavailableError(KpatchError):
    """The sources of this vLLM version cannot be fetched."""


class Analysis(NamedTuple):
    """The fields of a `RebuildPlan` that planning uses."""

    sources: Sequence[str]
    ops: Sequence[str]
    recipe: str
    refusals: Mapping[str, str]


class NativeSources:
    """A `Sources` implementation. If `directory` is set, it has the sources of `install`."""

    def __init__(
        self, install: Install, options: SourceOptions, directory: Path | None = None
    ) -> None:
        self._install = install
        self._options = options
        self._given_directory = directory
        self._files: dict[str, str | None] = {}
        self._analyses: dict[str, Analysis] = {}

    @cached_property
    def directory(self) -> Path:
        """The directory with CMakeLists.txt and csrc/. The first access may download it."""
        from kpatch.native.sources import fetch_sources

        try:
            return self._given_directory or fetch_sources(self._build, self._options)
        except KpatchError as error:
            raise SourcesUnavailableError(error.message, hint=error.hint) from None

    def get_version(self, package: str) -> str | None:
        return self._install.get_version(VLLM if package == CSRC else package)

    def list_paths(self, package: str) -> Iterable[str]:
        if package != CSRC:
            return self._install.list_paths(package)
        return sorted(path for path, _ in scan_files(self.directory / CSRC, f"{CSRC}/"))

    def read_original(self, path: str) -> bytes | None:
        if not is_native_path(path):
            return self._install.read_original(path)
        if path not in self._files:
            recorded = self._recorded_cache.get("files", {})
            self._files[path] = recorded[path] if path in recorded else self._read_text(path)
        text = self._files[path]
        return None if text is None else text.encode(errors="surrogateescape")

    def analyze_changes(self, changes: SourceChanges) -> Analysis:
        hashes = {path: compute_optional_sha256(data) for path, data in changes.items()}
        key = compute_sha256(json.dumps([compute_kpatch_digest(), hashes], sort_keys=True).encode())
        if key not in self._analyses:
            if recorded := self._recorded_cache.get("analyses", {}).get(key):
                self._analyses[key] = Analysis(**recorded)
            else:
                self._analyses[key] = _run_analysis(self.directory, changes)
        return self._analyses[key]

    def export_cache(self) -> dict[str, Any]:
        """Return every file and analysis that was used so far, as JSON values for the record."""
        if not self._files:
            return {}
        analyses = {key: analysis._asdict() for key, analysis in self._analyses.items()}
        return {"build": list(self._build), "files": dict(self._files), "analyses": analyses}

    @cached_property
    def _build(self) -> BuildIdentity:
        from kpatch.native.sources import BuildIdentity

        return BuildIdentity.from_package(self._install.environment.vllm)

    @cached_property
    def _recorded_cache(self) -> Mapping[str, Any]:
        cache = self._install.record.native_cache
        is_valid = self._given_directory is None and cache.get("build") == list(self._build)
        return cache if is_valid else {}

    def _read_text(self, path: str) -> str | None:
        file = self.directory / path
        return file.read_bytes().decode(errors="surrogateescape") if file.is_file() else None


def _run_analysis(directory: Path, changes: SourceChanges) -> Analysis:
    from kpatch.native.analysis import plan_rebuild

    rebuild = plan_rebuild(directory, changes)
    return Analysis(rebuild.sources, rebuild.ops, rebuild.recipe, rebuild.refusals)
