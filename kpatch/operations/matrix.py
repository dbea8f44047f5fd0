"""Compute the state of each patch on several releases, which do not need to be installed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kpatch.api.patch import Patch
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import Selection, load_ordered_patches
from kpatch.environment.architectures import Architectures, parse_architectures
from kpatch.environment.target import locate_target
from kpatch.environment.tested_releases import parse_version
from kpatch.environment.wheels import fetch_release, is_directory_release
from kpatch.errors import KpatchError
from kpatch.native.source_options import SourceOptions
from kpatch.planning.native_sources import NativeSources
from kpatch.planning.planner import make_plan
from kpatch.planning.prerequisites import explain_missing_prerequisites
from kpatch.planning.status import evaluate_results
from kpatch.result import PatchResult
from kpatch.store.install import Install

# The matrix builds nothing, and the local GPU is irrelevant to a release.
_DEFAULT_ARCHITECTURE = ("gfx942",)


class MatrixColumn(NamedTuple):
    release: str
    """The release argument, as the user passed it."""
    version: str
    results: Mapping[str, PatchResult]
    blockers: tuple[PatchResult, ...]

    @property
    def title(self) -> str:
        if self.release.endswith(".whl"):
            return Path(self.release).name
        return self.release if is_directory_release(self.release) else self.version


def get_release_architectures(arch: Sequence[str]) -> Architectures:
    return parse_architectures(arch or _DEFAULT_ARCHITECTURE)


def build_matrix(
    releases: Sequence[str],
    catalog: Catalog,
    selection: Selection,
    arch: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
    vllm_source: Path | None = None,
) -> tuple[MatrixColumn, ...]:
    architectures = get_release_architectures(arch)
    resolved = selection.resolve_ids(catalog)
    if not resolved.selected:
        raise KpatchError("No patch is selected.", hint="Select at least one.")
    # Load the patches first, so that an invalid patch file fails before any download.
    patches = load_ordered_patches(catalog, resolved.selected, resolved.excluded)
    columns = []
    for release in dict.fromkeys(releases):
        install = Install(locate_target(path=fetch_release(release, progress)))
        progress(f"Planning on vLLM {install.version}")
        sources = open_release_sources(release, install, SourceOptions(vllm_source, progress))
        results = _plan_release(patches, sources, catalog, architectures)
        # Here --only filters the table, and does not make a patch required.
        blockers = evaluate_results(results.values(), resolved.required).blockers
        columns.append(MatrixColumn(release, install.version, results, blockers))
    return tuple(columns)


def open_release_sources(release: str, install: Install, options: SourceOptions) -> NativeSources:
    """Return the sources of `release`, which is a command-line argument that `install` has opened.

    `options.path` can have the sources of only one release, so the index provides the others.
    """
    checkout = install.target.package_directory.parent
    has_sources = is_directory_release(release) and (checkout / "CMakeLists.txt").is_file()
    options = options._replace(is_exclusive=False)
    return NativeSources(install, options, checkout if has_sources else None)


def _plan_release(
    patches: Sequence[Patch], sources: NativeSources, catalog: Catalog, architectures: Architectures
) -> Mapping[str, PatchResult]:
    """Plan `patches` on the original sources, because a release directory may be patched."""
    plan_patches = partial(make_plan, sources=sources, architectures=lambda: architectures)
    return explain_missing_prerequisites(plan_patches(patches), catalog, plan_patches).results


def find_upstream_versions(columns: Sequence[MatrixColumn]) -> dict[str, str]:
    """Map each patch id to the oldest version in `columns` from which it is always upstream."""
    upstream_versions = {}
    for patch_id in columns[0].results:
        unfixed_versions = [
            column.version for column in columns if column.results[patch_id].status != "upstream"
        ]
        last_unfixed = max(map(parse_version, unfixed_versions), default=None)
        versions = (column.version for column in columns)
        if fixed_versions := [
            version
            for version in versions
            if not last_unfixed or parse_version(version) > last_unfixed
        ]:
            upstream_versions[patch_id] = min(fixed_versions, key=parse_version)
    return upstream_versions
