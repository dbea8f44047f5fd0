"""Run the patches on the original sources in memory, to compute their edits and states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kpatch.api.file_content import FileContent
from kpatch.api.patch import Patch
from kpatch.api.tree import FileValue, History, PatchContext, PatchOutcome, Tree
from kpatch.discovery.module_loader import attribute_errors_to
from kpatch.environment.architectures import Architectures
from kpatch.errors import Drift, Inapplicable, Upstream, format_truncated_list
from kpatch.paths import CSRC, VLLM, compute_sha256, is_native_path, split_path
from kpatch.planning import drift
from kpatch.planning.conflicts import LineAuthors, can_conflict
from kpatch.planning.native_library import (
    Author,
    add_library,
    add_patch_context,
    add_reason,
    describe_refusal,
    report_replaced_ops,
)
from kpatch.planning.native_sources import NativeSources, SourcesUnavailableError
from kpatch.planning.plan import PatchStep, Plan, PlannedChange
from kpatch.planning.sources import NameIndex, Sources
from kpatch.result import PatchResult, PatchWarning, State


def make_plan(
    patches: Sequence[Patch],
    sources: Sources,
    architectures: Callable[[], Architectures] = Architectures,
    *,
    native_sources: NativeSources | None = None,
) -> Plan:
    """Run `patches` in order on `sources`, and return the plan. No file is written.

    `architectures` is called only if a patch needs the GPU architectures. The changes to csrc/
    become a library if `sources` or `native_sources` is a `NativeSources`. Otherwise they remain
    ordinary changes.
    """
    native_sources = sources if isinstance(sources, NativeSources) else native_sources
    planner = _Planner(sources, architectures, native_sources)
    for patch in patches:
        planner.add_patch(patch)
    return planner.build_plan()


class _PatchRun(NamedTuple):
    status: State
    reason: str
    outcome: PatchOutcome
    accessed_paths: set[str]


class _Planner:
    def __init__(
        self,
        sources: Sources,
        architectures: Callable[[], Architectures],
        native_sources: NativeSources | None,
    ) -> None:
        self._sources = sources
        self._native_sources = native_sources
        self._patches: list[Patch] = []
        self._refused_ids: set[str] = set()
        self._index = NameIndex(sources)
        self._resolve_architectures = architectures
        self._chosen_architectures: Architectures | None = None
        self._originals: dict[str, FileContent | None] = {}
        self._packages: dict[str, str | None] = {}
        self._steps: dict[str, list[PatchStep]] = {}
        self._line_authors: dict[str, LineAuthors] = {}
        self._results: dict[str, PatchResult] = {}
        self._bypasses: dict[str, tuple[str, str]] = {}

    def add_patch(self, patch: Patch) -> None:
        run = self._check_requirements(patch) or self._run_patch(patch, self._read_current)
        if reduced := self._retry_without_csrc(patch, run):
            patch, run = reduced
        self._patches.append(patch)
        if conflict := self._find_conflict(patch, run):
            run = run._replace(status=conflict.status, reason=conflict.reason)
        changes = run.outcome.changes if run.status == "pending" else {}
        for path, value in changes.items():
            self._steps.setdefault(path, []).append(PatchStep(patch, value))
        if changes:
            self._bypasses |= {p: (patch.id, why) for p, why in run.outcome.bypassed.items()}
        self._results[patch.id] = PatchResult(
            patch.id,
            run.status,
            run.reason,
            tuple(sorted(changes)),
            tuple(run.outcome.warnings),
            patch.requires,
        )

    def build_plan(self) -> Plan:
        native_changes = {}
        if self._native_sources:
            native_changes = self._get_changes(filter(is_native_path, self._steps))
            self._add_native_library(self._native_sources, native_changes)
        changes = self._get_changes(path for path in self._steps if path not in native_changes)
        for path, change in changes.items():
            drift.check_changed_file(self._results, path, change)
            self._warn_if_bypassed(path, change)
        results = {
            patch_id: replace(result, files=tuple(p for p in result.files if p in changes))
            for patch_id, result in self._results.items()
        }
        consulted = {
            path: compute_sha256(old.data) if old else None
            for path, old in self._originals.items()
            if not is_native_path(path)
        }
        return Plan(
            results,
            changes,
            consulted,
            self._packages,
            self._chosen_architectures,
            self._bypasses,
            native_changes,
            self._native_sources.export_cache() if self._native_sources else {},
            frozenset(self._refused_ids),
        )

    def _get_changes(self, paths: Iterable[str]) -> dict[str, PlannedChange]:
        """Return the change of each of `paths` whose content differs from its original."""
        changes = {}
        for path in paths:
            original = self._read_original(path)
            change = PlannedChange(original.data if original else None, tuple(self._steps[path]))
            if change.planned_content != change.original:
                changes[path] = change
        return changes

    def _retry_without_csrc(self, patch: Patch, run: _PatchRun) -> tuple[Patch, _PatchRun] | None:
        """Return a partial diff without its part for csrc/, if that part cannot take effect."""
        if not (patch.edit_without_csrc and any(map(is_native_path, run.accessed_paths))):
            return None
        problem = run.reason if run.status == "drift" else ""
        changed_paths = list(filter(is_native_path, run.outcome.changes))
        if run.status == "pending" and changed_paths and self._native_sources:
            earlier = self._get_changes(filter(is_native_path, self._steps))
            contents = {path: change.steps[-1].data for path, change in earlier.items()}
            contents |= {p: PatchStep(patch, run.outcome.changes[p]).data for p in changed_paths}
            refusals = self._native_sources.analyze_changes(contents).refusals
            problem = "; ".join(
                describe_refusal(path, refusals[path]) for path in changed_paths if path in refusals
            )
        if not problem:
            return None
        reduced_patch = replace(patch, edit=patch.edit_without_csrc, edit_without_csrc=None)
        reduced_run = self._run_patch(reduced_patch, self._read_current)
        if reduced_run.status == "drift":
            return None
        warning = PatchWarning(f"{patch.id}: its part for {CSRC}/ is left out: {problem}.")
        reduced_run.outcome.warnings.append(warning)
        return reduced_patch, reduced_run

    def _add_native_library(
        self, sources: NativeSources, changes: Mapping[str, PlannedChange]
    ) -> None:
        """Add the library that is built from `changes`, as a file of each patch that made them."""
        contents = {path: change.steps[-1].data for path, change in changes.items()}
        if not contents or not (analysis := sources.analyze_changes(contents)).sources:
            return
        if analysis.refusals:
            self._refused_ids = drift.check_native_changes(
                self._results, changes, analysis.refusals
            )
            return
        authors = [
            Author(patch, paths)
            for patch in self._patches
            if (paths := [path for path in analysis.sources if patch.id in changes[path].authors])
        ]
        edit = partial(add_library, sources, contents, authors)
        run = self._run_patch(replace(authors[-1].patch, edit=edit), self._read_current)
        if run.status == "drift":
            self._refused_ids = drift.check_native_changes(
                self._results, changes, dict.fromkeys(analysis.sources, run.reason)
            )
            return
        for patch, paths in authors:
            for path, value in run.outcome.changes.items():
                self._steps.setdefault(path, []).append(PatchStep(patch, value))
            result = self._results[patch.id]
            result = replace(result, files=tuple(sorted({*result.files, *run.outcome.changes})))
            note = f"rebuilds {format_truncated_list(paths)} {run.reason}"
            self._results[patch.id] = add_reason(result, note)
        for patch in self._patches:
            report_replaced_ops(self._results, patch, authors, analysis)

    def _warn_if_bypassed(self, path: str, change: PlannedChange) -> None:
        if path not in self._bypasses:
            return
        bypassing_id, why = self._bypasses[path]
        for result in (
            self._results[author] for author in change.authors if author != bypassing_id
        ):
            text = (
                f"its edit of {path} has no effect, because {bypassing_id} bypasses that file: "
                f"{why}"
            )
            warning = PatchWarning(f"{result.id}: {text}. To use the edit, skip {bypassing_id}.")
            reason = "; ".join(filter(None, [result.reason, text]))
            warnings = (*result.warnings, warning)
            self._results[result.id] = replace(result, reason=reason, warnings=warnings)

    def _check_requirements(self, patch: Patch) -> _PatchRun | None:
        decision = drift.classify_requirements(patch, self._results)
        if decision is None:
            return None
        status, reason = decision
        # Hooks match vLLM's code independently of the required patch, so report their drift too.
        if status == "drift" and patch.hooks:
            run = self._run_patch(patch, self._read_current)
            reason += f"\n{run.reason}" if run.status == "drift" else ""
        return _PatchRun(status, reason, PatchOutcome({}, False, [], [], {}), set())

    def _run_patch(self, patch: Patch, lookup: Callable[[str], FileValue]) -> _PatchRun:
        """Run the `edit` function of `patch`, which reads files through `lookup`."""
        accessed_paths: set[str] = set()

        def read_tracked(path: str) -> FileValue:
            accessed_paths.add(path)
            return lookup(path)

        def list_paths(package: str) -> set[str]:
            changed = {path for path in self._steps if split_path(path)[0] == package}
            unchanged = set(self._sources.list_paths(package)) - changed
            return unchanged | {path for path in changed if lookup(path) is not None}

        def get_history(path: str) -> History:
            original = self._read_original(path)
            steps = self._steps.get(path, []) if read_tracked(path) is not original else []
            authors = tuple((step.patch.id, step.patch.built_in) for step in steps)
            return History(original.data if original else None, authors)

        find_defining_paths = self._index.find_defining_paths
        context = PatchContext(
            read_tracked,
            get_history,
            self._get_version,
            list_paths,
            self._get_architectures,
            find_defining_paths,
        )
        with attribute_errors_to(patch):
            try:
                patch.edit(Tree(context))
                outcome = context.build_outcome()
                status, reason = drift.classify_outcome(
                    patch, outcome, read_tracked, context.drift_reasons
                )
            except (Drift, Inapplicable, Upstream) as exception:
                status, reason = drift.classify_exception(patch, exception, context.drift_reasons)
                outcome = PatchOutcome({}, False, context.notes, context.warnings, {})
            except SourcesUnavailableError as error:
                raise add_patch_context(error, [patch]) from None
        reason = "; ".join(filter(None, [reason, *outcome.notes]))
        return _PatchRun(status, reason, outcome, accessed_paths | outcome.changes.keys())

    def _find_conflict(self, patch: Patch, run: _PatchRun) -> drift.Decision | None:
        """Return drift if `patch` applies to stock vLLM, but conflicts with an earlier patch."""
        conflicts = {
            (other.id, path)
            for path in run.accessed_paths.intersection(self._steps)
            for other in self._find_conflicting_patches(path, patch, run)
        }
        if not conflicts:
            return None
        in_stack = drift.Decision(run.status, run.reason)
        return drift.classify_conflict(
            patch, in_stack, self._run_patch(patch, self._read_original).status, conflicts
        )

    def _find_conflicting_patches(self, path: str, patch: Patch, run: _PatchRun) -> list[Patch]:
        steps = self._steps[path]
        earlier = [step.patch for step in steps]
        if run.status == "pending" and any(can_conflict(patch, other) for other in earlier):
            if path not in run.outcome.changes:
                return []
            authorship = self._line_authors.setdefault(path, LineAuthors(self._read_original(path)))
            earlier = authorship.find_overwritten_patches(steps, run.outcome.changes[path])
        return [other for other in earlier if can_conflict(patch, other)]

    def _read_original(self, path: str) -> FileContent | None:
        if path not in self._originals:
            data = self._sources.read_original(path)
            self._originals[path] = None if data is None else FileContent(path, data)
        return self._originals[path]

    def _get_version(self, package: str) -> str | None:
        version = self._sources.get_version(package)
        if package not in (VLLM, CSRC):
            self._packages[package] = version
        return version

    def _read_current(self, path: str) -> FileValue:
        return self._steps[path][-1].value if path in self._steps else self._read_original(path)

    def _get_architectures(self) -> Architectures:
        if self._chosen_architectures is None:
            self._chosen_architectures = self._resolve_architectures()
        return self._chosen_architectures
