"""Compute each patch's state on an install, from the record if it is current, or from a plan."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import ResolvedSelection, Selection
from kpatch.env_flags import is_env_enabled
from kpatch.environment.architectures import Architectures
from kpatch.environment.compiled_extensions import iter_compiled_warnings
from kpatch.environment.tested_releases import get_untested_warnings
from kpatch.native.source_options import SourceOptions
from kpatch.paths import split_path
from kpatch.planning.record_cache import find_renamed_diffs, is_record_current
from kpatch.result import PatchResult
from kpatch.store.install import Install

if TYPE_CHECKING:
    from kpatch.planning.install_comparison import InstallComparison


class Evaluation(NamedTuple):
    """The patches that prevent writing or serving, grouped by problem."""

    drifted: tuple[PatchResult, ...]
    inapplicable_required: tuple[PatchResult, ...]
    """The patches that are required, but inapplicable."""
    pending: tuple[PatchResult, ...]
    pending_removal: tuple[PatchResult, ...]
    """The patches that are still in the install, but that `apply` would revert."""
    has_no_applicable_patch: bool
    """Whether every patch is `inapplicable`."""

    @property
    def blockers(self) -> tuple[PatchResult, ...]:
        """The patches that prevent the selection from being used on a release."""
        return self.drifted + self.inapplicable_required

    @property
    def can_write(self) -> bool:
        return not self.blockers and not self.has_no_applicable_patch

    @property
    def can_serve(self) -> bool:
        return self.can_write and not self.pending and not self.pending_removal


def evaluate_results(
    results: Iterable[PatchResult],
    required: Collection[str] = (),
    pending_removal: Iterable[PatchResult] = (),
) -> Evaluation:
    """Group `results` by problem. The patches in `required` must not be inapplicable."""
    all_results = tuple(results)
    return Evaluation(
        drifted=tuple(r for r in all_results if r.status == "drift"),
        inapplicable_required=tuple(
            r for r in all_results if r.status == "inapplicable" and r.id in required
        ),
        pending=tuple(r for r in all_results if r.status == "pending"),
        pending_removal=tuple(pending_removal),
        has_no_applicable_patch=all(r.status == "inapplicable" for r in all_results),
    )


@dataclass(frozen=True)
class InstallStatus:
    """The state of an install for one selection of patches."""

    install: Install
    catalog: Catalog
    selection: Selection
    resolved_selection: ResolvedSelection
    named_architectures: Architectures
    results: Mapping[str, PatchResult]
    """The states of the selected patches, and of the applied patches that remain."""
    renamed: Mapping[str, tuple[str, ...]]
    """Maps each applied patch whose file is missing to the patches that now make its edits."""
    comparison: InstallComparison | None
    """The plan compared with the install. None if the record is current, so no write is needed."""

    @property
    def selected(self) -> tuple[PatchResult, ...]:
        """The results of the selected patches and of the patches that they require."""
        selected_ids = set(self.resolved_selection.selected)
        for result in reversed(list(self.results.values())):
            if result.id in selected_ids:
                selected_ids.update(result.requires)
        return tuple(result for result in self.results.values() if result.id in selected_ids)

    @property
    def pending_removal(self) -> tuple[PatchResult, ...]:
        """The patches whose edits are in the install, but that `apply` would revert."""
        install, removals = self.install, []
        for recorded in install.record.patches.values():
            result = self.results.get(recorded.id)
            conditions = {install.conditions[path] for path in recorded.files}
            if not conditions & {"intact", "edited"} or recorded.id in self.renamed:
                continue
            if result is None and conditions == {"intact"} and not install.is_interrupted:
                reason = "skipped, but still applied; `kpatch apply` reverts it"
                removals.append(replace(recorded, reason=reason))
            elif result is None:
                reason = "skipped, but partly applied; `kpatch apply` reverts it"
                removals.append(replace(recorded, status="pending", reason=reason))
            elif result.status in ("upstream", "inapplicable"):
                reason = f"{result.reason}; its earlier edits are still applied"
                removals.append(replace(result, reason=reason))
        return tuple(removals)

    @property
    def reported_results(self) -> tuple[PatchResult, ...]:
        """The results to report: the selected patches, and any other patch with a problem."""
        listed = (*self.selected, *self.write_evaluation.drifted, *self.pending_removal)
        return tuple({result.id: result for result in listed}.values())

    @property
    def evaluation(self) -> Evaluation:
        return evaluate_results(
            self.selected, self.resolved_selection.mandatory, self.pending_removal
        )

    @property
    def write_evaluation(self) -> Evaluation:
        """The evaluation for a write. It regenerates all remaining patches, so any drift counts."""
        evaluation = self.evaluation._replace(
            drifted=evaluate_results(self.results.values()).drifted
        )
        is_pruning_all = self.selection.prune and evaluation.pending_removal and not self.selected
        return evaluation._replace(has_no_applicable_patch=False) if is_pruning_all else evaluation

    @property
    def warnings(self) -> list[str]:
        patch_warnings = [
            warning.text
            for result in self.selected
            for warning in result.warnings
            if not warning.when_env
            or is_env_enabled(warning.when_env, default=bool(os.environ.get(warning.when_env)))
        ]
        messages = [
            *self.catalog.warnings,
            *get_untested_warnings(self.install.version),
            *patch_warnings,
        ]
        applied_ids = (r.id for r in self.results.values() if r.status == "applied")
        if missing_ids := [
            patch_id for patch_id in applied_ids if patch_id not in self.catalog.sources
        ]:
            messages.append(
                f"Applied, but not among this run's patch files: {', '.join(missing_ids)}. Pass "
                "their directory with --patches; if a file was deleted, `kpatch apply --prune` "
                "reverts it."
            )
        paths = sorted({path for result in self.selected for path in result.files})
        for name, package_paths in groupby(paths, key=lambda path: split_path(path)[0]):
            if package := self.install.environment.find_package(name):
                messages += iter_compiled_warnings(package, package_paths)
        return list(dict.fromkeys(messages))

    @property
    def architectures(self) -> Architectures:
        return self.install.resolve_architectures(self.named_architectures)


def compute_install_status(
    install: Install,
    catalog: Catalog,
    selection: Selection,
    architectures: Architectures,
    source_options: SourceOptions,
    *,
    remove: Collection[str] = (),
    force: bool = False,
    replan: bool = False,
    use_plan_cache: bool = False,
) -> InstallStatus:
    """Return the state of each patch on `install`.

    Applied patches remain, even if they are not selected, unless they are skipped, pruned or in
    `remove`. `force` ignores manual edits, and `replan` runs the planner even if the record is
    current. With `use_plan_cache`, the plan may come from the cache, and must not be written.
    """
    applied = install.record.applied_ids
    resolved = selection.resolve_ids(catalog, applied)
    excluded = resolved.excluded.union(remove)
    requested_ids = {*resolved.selected, *(() if selection.prune else applied)} - excluded
    renamed = find_renamed_diffs(install.record, catalog)
    comparison = None
    if not (replan or renamed) and is_record_current(
        install, catalog, architectures, requested_ids, excluded
    ):
        results = install.record.patches
    else:
        # Imported late, because an up-to-date install needs neither libcst nor the planner.
        from kpatch.planning.drift import check_manual_edits
        from kpatch.planning.install_comparison import plan_install

        requested_ids = {renamed.get(patch_id, patch_id) for patch_id in requested_ids} - excluded
        selected_ids = (
            *resolved.selected,
            *(new for old, new in renamed.items() if old in resolved.selected),
        )
        resolved = resolved._replace(selected=selected_ids)
        comparison = plan_install(
            install,
            catalog,
            architectures,
            source_options,
            requested_ids,
            excluded,
            renamed,
            use_plan_cache=use_plan_cache,
        )
        results = comparison.results if force else check_manual_edits(comparison.results, install)
    results = {i: _explain_retained_patch(result, catalog) for i, result in results.items()}
    successors = comparison.renamed if comparison else {}
    return InstallStatus(
        install, catalog, selection, resolved, architectures, results, successors, comparison
    )


def _explain_retained_patch(result: PatchResult, catalog: Catalog) -> PatchResult:
    if result.status == "applied" and result.id not in catalog.sources:
        reason = "retained from an earlier apply; its patch file was not passed to this run"
        return replace(result, reason=reason)
    return result
