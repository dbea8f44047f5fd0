"""Plan the rebase of every patch in a stack, and validate the result as `apply` would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile

from kpatch.api.file_content import BuiltFile
from kpatch.api.patch import Patch
from kpatch.api.tree import Tree
from kpatch.diffs.parser import read_diff
from kpatch.discovery.diff_patch import create_diff_patch
from kpatch.discovery.directory_scan import DIFF_SUFFIXES
from kpatch.environment.architectures import Architectures
from kpatch.errors import Drift, Inapplicable, Upstream
from kpatch.operations.rebase.backports import BackportFinder
from kpatch.operations.rebase.patch_stack import DiffApplication, PatchStack, try_apply_diff
from kpatch.operations.rebase.rebase_diff import DiffRebase, DiffRebaser
from kpatch.operations.rebase.saved_state import RebaseState
from kpatch.paths import split_path
from kpatch.planning.native_sources import NativeSources
from kpatch.planning.plan import Plan
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import Sources
from kpatch.result import PatchResult


@dataclass(frozen=True)
class StackRebase:
    rebases: dict[str, DiffRebase]
    """The result for each patch, in order.

    A built-in patch is listed only if the rebase breaks it.
    """
    warnings: list[str]


def plan_rebase(
    patches: Sequence[Patch],
    diffs: Mapping[str, bytes],
    old_stack: PatchStack,
    new_stack: PatchStack,
    state: RebaseState,
    architectures: Architectures,
    backport_finder: BackportFinder,
    native_sources: NativeSources,
) -> StackRebase:
    """Plan the rebase of `patches`. `diffs` has the text of each patch that may be rewritten.

    `native_sources` is the release of `new_stack`.
    """
    built_in = [patch for patch in patches if patch.built_in]
    user_patches = [patch for patch in patches if not patch.built_in]
    old_patches = patches
    # For `kpatch add`, the other patches are already written for the new release.
    if state.added:
        old_patches = (
            find_required_patches(state.added.stem, patches, old_stack.release, architectures) or ()
        )
    old_built_in_plan = old_stack.push_patches(
        [patch for patch in built_in if patch in old_patches], (), architectures
    )
    warnings = []
    if conflicts := _find_conflicting_built_ins(user_patches, diffs, old_stack):
        warnings = [
            f"{patch_id} is rebased without {', '.join(built_in_ids)}, with which it conflicts on "
            f"{old_stack.version}."
            for patch_id, built_in_ids in conflicts.items()
        ]
        built_in = [
            patch
            for patch in built_in
            if not any(patch.id in built_in_ids for built_in_ids in conflicts.values())
        ]
        old_stack = old_stack.copy_without_patches()
        old_stack.push_patches(built_in, (), architectures)
    new_built_in_plan = new_stack.push_patches(built_in, (), architectures)

    rebaser, rebases = DiffRebaser(old_stack, new_stack, state, backport_finder), {}
    applied_ids = [patch.id for patch in built_in]
    for are_diffs, group in groupby(user_patches, lambda patch: patch.id in diffs):
        group_patches = list(group)
        if are_diffs:
            rebases.update(
                {patch.id: rebaser.rebase_diff(patch, diffs[patch.id]) for patch in group_patches}
            )
        else:
            old_stack.push_patches(
                [patch for patch in group_patches if patch in old_patches],
                applied_ids,
                architectures,
            )
            new_stack.push_patches(group_patches, applied_ids, architectures)
        applied_ids += [patch.id for patch in group_patches]

    rebased_patches = [
        _build_rebased_patch(patch, diffs[patch.id], rebases[patch.id])
        if patch.id in diffs
        else patch
        for patch in user_patches
        if patch.id not in rebases or rebases[patch.id].is_resolved
    ]
    replayed = [
        replace(patch, edit=partial(_replay_planned_patch, new_built_in_plan, patch.id))
        for patch in built_in
    ]
    results = make_plan(
        [*replayed, *rebased_patches],
        new_stack.copy_without_patches(),
        lambda: architectures,
        native_sources=native_sources,
    ).results
    validated_rebases = {}
    for result in (results[patch.id] for patch in built_in if results[patch.id].status == "drift"):
        old_result = old_built_in_plan.results.get(result.id)
        if old_result and old_result.status != "drift":
            reason = f"it is a built-in patch, so update kpatch or --skip it: {result.reason}"
            validated_rebases[result.id] = DiffRebase("conflict", reason)
        else:
            warnings.append(
                f"{result.id} applies to neither release, so the diffs are rebased without it."
            )
    for patch in user_patches:
        planned = results.get(patch.id)
        validated_rebases[patch.id] = _reconcile_with_plan(
            patch, rebases.get(patch.id), planned, rebases
        )
        warnings += [
            warning.text
            for warning in (planned.warnings if planned else ())
            if not warning.when_env
        ]
    return StackRebase(validated_rebases, [*warnings, *rebaser.warnings, *backport_finder.warnings])


def find_required_patches(
    patch_id: str, patches: Sequence[Patch], release: Sources, architectures: Architectures
) -> list[Patch] | None:
    """Return the patches with which `patch_id` applies to `release`, or None if it does not.

    Try its declared requirements first, and then all earlier user patches too.
    """
    # A stack only applies the hunks for csrc/. They do not have to build on this release.
    stack = PatchStack(release, lambda package: release.get_version(package) is not None)
    earlier_patches = list(takewhile(lambda patch: patch.id != patch_id, patches))
    for extra_ids in dict.fromkeys(
        [(), tuple(patch.id for patch in earlier_patches if not patch.built_in)]
    ):
        required_ids = {patch_id, *extra_ids}
        for patch in reversed(patches):
            required_ids.update(patch.requires if patch.id in required_ids else ())
        candidate_patches = [patch for patch in patches if patch.id in required_ids]
        if (
            make_plan(candidate_patches, stack, lambda: architectures).results[patch_id].status
            == "pending"
        ):
            return candidate_patches
    return None


def _find_conflicting_built_ins(
    user_patches: Sequence[Patch], diffs: Mapping[str, bytes], old_stack: PatchStack
) -> dict[str, list[str]]:
    """Return, by diff id, the built-in patches that conflict with the diff on the old release.

    The user cannot have applied them together.
    """
    conflicts = {}
    for patch in user_patches:
        if patch.id in diffs and old_stack.authors and not patch.requires:
            diff = read_diff(patch.path, diffs[patch.id])
            stock_result, patched_result = (
                try_apply_diff(diff, old_stack.copy_without_patches()),
                try_apply_diff(diff, old_stack),
            )
            has_conflict = (
                not isinstance(patched_result, DiffApplication) or not patched_result.files
            )
            if has_conflict and isinstance(stock_result, DiffApplication) and stock_result.files:
                authors = (
                    author
                    for path in stock_result.files
                    for author in old_stack.authors.get(path, ())
                )
                conflicts[patch.id] = list(dict.fromkeys(authors))
    return conflicts


def _build_rebased_patch(patch: Patch, original: bytes, rebase: DiffRebase) -> Patch:
    if rebase.is_obsolete or rebase.has_missing_packages:
        return replace(patch, edit=partial(_write_files, rebase.files), edit_without_csrc=None)
    diff = read_diff(patch.path, rebase.text or original)
    # Sections that cannot take effect, such as those for setup.py, were copied unchanged.
    rebased = create_diff_patch(patch.id, diff, allow_partial=True)
    reduced_edit = patch.edit_without_csrc and rebased.edit_without_csrc
    return replace(patch, edit=rebased.edit, edit_without_csrc=reduced_edit)


def _replay_planned_patch(plan: Plan, patch_id: str, tree: Tree) -> None:
    """Replay the planned result of a built-in patch, because running it again takes seconds."""
    result = plan.results[patch_id]
    if result.status in ("drift", "inapplicable"):
        raise (Drift if result.status == "drift" else Inapplicable)(result.reason)
    files = {
        path: value.data if value else None
        for path in result.files
        for patch, value in plan.changes[path].steps
        if patch.id == patch_id and not isinstance(value, BuiltFile)
    }
    _write_files(files, tree)
    for path, (bypassing_id, reason) in plan.bypasses.items():
        if bypassing_id == patch_id:
            tree.package(split_path(path)[0]).bypass(split_path(path)[1], why=reason)


def _write_files(files: Mapping[str, bytes | None], tree: Tree) -> None:
    """Write `files` to `tree`, as the edit function of a patch whose result is already known."""
    if not files:
        raise Upstream("there is nothing to write")
    for path, content in files.items():
        package, relative_path = split_path(path)
        if content is None:
            tree.package(package).delete(relative_path)
        else:
            tree.package(package).write(relative_path, content)


def _reconcile_with_plan(
    patch: Patch,
    rebase: DiffRebase | None,
    result: PatchResult | None,
    rebases: Mapping[str, DiffRebase],
) -> DiffRebase:
    """Combine the `rebase` of a patch with its planned `result` on the new release."""
    if rebase is not None and (result is None or result.status in ("pending", "upstream")):
        return rebase
    assert result is not None
    if blocking_ids := [
        patch_id
        for patch_id in patch.requires
        if patch_id in rebases and not rebases[patch_id].is_resolved
    ]:
        return DiffRebase("waiting", f"it depends on {', '.join(blocking_ids)}")
    referenced_ids = () if rebase else (*patch.requires, *patch.after)
    if obsolete_ids := [
        patch_id
        for patch_id in referenced_ids
        if patch_id in rebases and rebases[patch_id].is_obsolete
    ]:
        return DiffRebase(
            "conflict",
            f"it refers to {', '.join(obsolete_ids)}, which will be disabled; remove that "
            "reference manually",
        )
    if result.status == "drift":
        if rebase or patch.path.suffix.lower() in DIFF_SUFFIXES:
            return DiffRebase("conflict", result.reason)
        return DiffRebase(
            "conflict", f"only diffs can be rebased, so update it manually: {result.reason}"
        )
    if result.status == "upstream":
        return DiffRebase("upstream", result.reason)
    reason = (
        f"inapplicable on the new release: {result.reason}"
        if result.status == "inapplicable"
        else ""
    )
    return replace(rebase or DiffRebase("unchanged"), reason=reason)
