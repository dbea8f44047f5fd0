"""Find the unselected diffs that a drifted patch depends on, and name them in its reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kpatch.api.patch import Patch
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import sort_patch_ids
from kpatch.errors import KpatchError
from kpatch.planning.plan import Plan

# Each candidate is tested by planning without it. Above this count, all candidates are reported.
_MAX_CANDIDATES = 12


def explain_missing_prerequisites(
    plan: Plan, catalog: Catalog, make_plan: Callable[[Sequence[Patch]], Plan]
) -> Plan:
    """Return `plan`, with the missing prerequisite diffs added to each drift reason."""
    drifted = [
        result
        for result in plan.results.values()
        if result.status == "drift" and not catalog.sources[result.id].built_in
    ]
    unselected = set(_iter_unselected_diffs(catalog, plan)) if drifted else set()
    if not unselected:
        return plan

    def get_predecessors(patch_id: str) -> tuple[str, ...]:
        return catalog.load_patch(patch_id).requires + catalog.load_patch(patch_id).after

    def plan_with_diffs(ids: set[str]) -> Plan:
        order = sort_patch_ids(catalog, ids.union(plan.results), get_predecessors)
        return make_plan(list(map(catalog.load_patch, order)))

    results = dict(plan.results)
    with suppress(KpatchError):  # An error in an unselected patch must not fail this run.
        full_plan = plan_with_diffs(unselected)
        for result in drifted:
            if full_plan.results[result.id].status != "pending":
                continue
            authors = (
                full_plan.changes[path].authors for path in full_plan.results[result.id].files
            )
            earlier = {i for ids in authors for i in ids[: ids.index(result.id)]} & unselected
            prerequisites = [patch_id for patch_id in full_plan.results if patch_id in earlier]
            for candidate in (
                prerequisites[::-1] if 1 < len(prerequisites) <= _MAX_CANDIDATES else ()
            ):
                if (
                    plan_with_diffs(set(prerequisites) - {candidate}).results[result.id].status
                    == "pending"
                ):
                    prerequisites.remove(candidate)
            if prerequisites:
                ids = ", ".join(prerequisites)
                reason = (
                    f"it depends on {ids}, which this run does not select: select that too, or put "
                )
                reason += f"`Requires: {ids}` in its header"
                results[result.id] = replace(result, reason=f"{reason}. {result.reason}")
    return replace(plan, results=results)


def _iter_unselected_diffs(catalog: Catalog, plan: Plan) -> Iterator[str]:
    """Yield the ids of the diffs not in `plan`. Unselected modules must not be executed."""
    for source in catalog.sources.values():
        if source.is_diff and source.id not in plan.results:
            with suppress(KpatchError, OSError):
                yield catalog.load_patch(source.id).id
