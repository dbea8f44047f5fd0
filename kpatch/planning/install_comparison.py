"""Compare a plan with an install, to find what is already written and what must be retained.

A retained patch is an applied patch whose patch file is not available to this run.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kpatch.api.file_content import BuiltFile
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import load_ordered_patches
from kpatch.environment.architectures import Architectures
from kpatch.environment.package import get_display_name
from kpatch.native.source_options import SourceOptions
from kpatch.paths import compute_optional_sha256, split_path
from kpatch.planning.aiter_results import describe_aiter_modules, mark_stale_modules
from kpatch.planning.drift import check_aiter_sources, check_retained_patch
from kpatch.planning.native_sources import NativeSources
from kpatch.planning.plan import Plan, compute_patch_digest, compute_recipe_digest
from kpatch.planning.plan_cache import get_cached_plan
from kpatch.planning.planner import make_plan
from kpatch.planning.prerequisites import explain_missing_prerequisites
from kpatch.result import PatchResult
from kpatch.store.aiter_modules import ModuleUpdate
from kpatch.store.install import Install


@dataclass(frozen=True)
class InstallComparison:
    """A plan, and the state of each patch after comparing the plan with the installed files."""

    plan: Plan
    install: Install
    results: Mapping[str, PatchResult]
    """The planned states, with `applied` for fully written patches, then the retained patches."""
    retained_paths: frozenset[str]
    """The files that stay unchanged because they belong to retained patches."""
    renamed: Mapping[str, tuple[str, ...]]
    """Maps each applied patch whose file is missing to the patches that now make its edits."""

    @property
    def expected_files(self) -> dict[str, bytes | BuiltFile | None]:
        planned = {path: change.planned_content for path, change in self.plan.changes.items()}
        return {
            **planned,
            **{path: self.install.current_contents[path] for path in self.retained_paths},
        }

    @cached_property
    def expected_sources(self) -> dict[str, bytes | None]:
        """The `expected_files` that `apply` does not build."""
        files = self.expected_files.items()
        return {path: data for path, data in files if not isinstance(data, BuiltFile)}

    @cached_property
    def module_update(self) -> ModuleUpdate:
        """The AITER modules that writing the plan would remove or restore."""
        return self.install.plan_aiter_update(self.expected_sources)

    @property
    def has_pending_changes(self) -> bool:
        """Whether writing the plan would change a file."""
        paths = {*self.plan.changes, *self.install.record.files}
        is_unfinished = self.install.is_interrupted or self.module_update.journal is not None
        return is_unfinished or not all(map(self.is_on_disk, paths))

    def list_removed_libraries(self, paths: Collection[str]) -> list[str]:
        """Return the AITER libraries that are removed because of the edits of `paths`."""
        return [
            library
            for library, sources in self.module_update.removed_libraries.items()
            if sources.keys() & paths
        ]

    def is_on_disk(self, path: str) -> bool:
        """Return whether the installed file `path` already has its expected content."""
        if path in self.retained_paths:
            return True
        install, change = self.install, self.plan.changes.get(path)
        planned = change.planned_content if change else install.read_original(path)
        if not isinstance(planned, BuiltFile):
            return planned == install.current_contents.get(path, install.read_original(path))
        entry = install.record.files.get(path)
        is_written = entry is not None and install.hashes[path] == entry.written
        return entry is not None and is_written and entry.recipe == compute_recipe_digest(planned)


def plan_install(
    install: Install,
    catalog: Catalog,
    architectures: Architectures,
    source_options: SourceOptions,
    requested_ids: set[str],
    excluded: Collection[str],
    renamed: Mapping[str, str],
    *,
    use_plan_cache: bool = False,
) -> InstallComparison:
    """Run the planner on the originals of `install`, and compare the plan with its files."""
    sources = NativeSources(install, source_options)
    get_architectures = partial(install.resolve_architectures, architectures)
    plan_patches = partial(make_plan, sources=sources, architectures=get_architectures)
    load_patches = partial(load_ordered_patches, catalog, requested_ids, excluded)
    if use_plan_cache:
        directory = install.target.package_directory
        plan = get_cached_plan(catalog, load_patches, directory, sources, get_architectures)
    else:
        plan = plan_patches(load_patches())
    plan = explain_missing_prerequisites(plan, catalog, plan_patches)
    return compare_plan(plan, install, catalog, architectures, requested_ids, renamed)


def compare_plan(
    plan: Plan,
    install: Install,
    catalog: Catalog,
    architectures: Architectures,
    requested_ids: set[str],
    renamed: Mapping[str, str],
) -> InstallComparison:
    """Compare `plan` with `install`. `renamed` maps the old ids of renamed diffs to new ids."""
    successors: dict[str, tuple[str, ...]] = {}
    unplanned = {}
    for result in map(install.record.patches.__getitem__, install.record.applied_ids):
        if result.id in catalog.sources:
            continue
        if renamed.get(result.id) in plan.results:
            successors[result.id] = (renamed[result.id],)
        elif successor_ids := _find_successors(result, plan, install):
            successors[result.id] = successor_ids
        elif result.id in requested_ids:
            unplanned[result.id] = check_retained_patch(
                result, plan, install, catalog, requested_ids, architectures
            )
    retained = [result for result in unplanned.values() if result.status == "applied"]
    retained_paths = frozenset(path for result in retained for path in result.files)
    comparison = InstallComparison(plan, install, {}, retained_paths, successors)
    files = comparison.expected_sources
    described = {i: describe_aiter_modules(r, install, files) for i, r in plan.results.items()}
    planned = {i: _compare_result(result, comparison, catalog) for i, result in described.items()}
    results = {}
    for patch_id, result in {**planned, **unplanned}.items():
        checked = check_aiter_sources(result, install, files)
        results[patch_id] = mark_stale_modules(checked, install, files, comparison.module_update)
    return replace(comparison, plan=replace(plan, results=described), results=results)


def _find_successors(result: PatchResult, plan: Plan, install: Install) -> tuple[str, ...]:
    """Return the new patches that write exactly the same files as the missing patch `result`."""
    successor_ids: dict[str, None] = {}
    for path in result.files:
        change, entry = plan.changes.get(path), install.record.files[path]
        if change is None:
            return ()
        if isinstance(change.planned_content, BuiltFile):
            is_same = compute_recipe_digest(change.planned_content) == entry.recipe
        else:
            is_same = compute_optional_sha256(change.planned_content) == entry.written
        if not is_same:
            return ()
        successor_ids.update(
            (author, None) for author in change.authors if author not in entry.patches
        )
    return tuple(successor_ids)


def _compare_result(
    planned: PatchResult, comparison: InstallComparison, catalog: Catalog
) -> PatchResult:
    """Change a `pending` result to `applied` if the install already contains its edits."""
    install = comparison.install
    recorded = install.record.patches.get(planned.id)
    if planned.status != "pending":
        return planned
    if recorded is None or recorded.status != "applied":
        former_ids = [old for old, new in comparison.renamed.items() if planned.id in new]
        if (
            not former_ids
            or install.is_interrupted
            or not all(map(comparison.is_on_disk, planned.files))
        ):
            return planned
        reason = "; ".join(filter(None, [f"formerly {', '.join(former_ids)}", planned.reason]))
        return replace(planned, status="applied", reason=reason)
    pending_reason = _find_pending_reason(planned, comparison, catalog)
    reason = "; ".join(filter(None, [pending_reason, planned.reason]))
    return replace(planned, status="pending" if pending_reason else "applied", reason=reason)


def _find_pending_reason(
    planned: PatchResult, comparison: InstallComparison, catalog: Catalog
) -> str:
    """Return why a previously applied patch must be written again, or "" if it is current."""
    install, record = comparison.install, comparison.install.record
    if install.is_interrupted:
        return "the last run was interrupted"
    recorded_files = record.patches[planned.id].files
    for path in recorded_files:
        if install.conditions[path] != "intact":
            if (package := split_path(path)[0]) in install.reinstalled_packages:
                return f"{get_display_name(package)} was reinstalled over it"
            return f"{path} has changed since kpatch wrote it"
    is_unchanged = (
        compute_patch_digest(planned.id, comparison.plan, catalog) == record.digests[planned.id]
    )
    if recorded_files == planned.files and all(
        comparison.is_on_disk(path)
        if set(comparison.plan.changes[path].authors) == set(record.files[path].patches)
        else is_unchanged
        for path in planned.files
    ):
        return ""
    return "its output has changed since it was applied"
