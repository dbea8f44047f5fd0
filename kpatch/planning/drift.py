"""Decide that a patch has drifted. Every rule that gives the state `drift` is in this module.

A patch has drifted if:

- a patch that it requires has drifted (`classify_requirements`);
- its `edit` raises `Drift`, as a failed query, hook or hunk does (`classify_exception`);
- it calls `add_drift`, or it makes no edit and finds none already made (`classify_outcome`);
- it conflicts with an earlier patch (`classify_conflict`);
- it leaves a file that does not compile, or that reads an unbound name (`check_changed_file`);
- it edits a C++ source of AITER, and AITER would not rebuild it (`check_aiter_sources`);
- its change to csrc/ cannot be built (`check_native_changes`);
- one of its files was edited manually (`check_manual_edits`);
- its edits need a new plan, but its patch file is not available (`check_retained_patch`).
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kpatch.api.file_content import FileContent, find_new_syntax_error
from kpatch.api.patch import Patch
from kpatch.api.tree import FileValue, PatchOutcome, is_same_content
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.module_loader import find_traceback_line
from kpatch.environment.aiter_builds import find_source_directory
from kpatch.environment.aiter_sources import AITER, AITER_META
from kpatch.environment.architectures import Architectures
from kpatch.environment.compiled_extensions import is_native_source
from kpatch.errors import Drift, Inapplicable, Upstream, format_truncated_list
from kpatch.planning.binding_check import find_binding_errors
from kpatch.planning.conflicts import describe_conflict
from kpatch.planning.native_library import describe_refusal
from kpatch.planning.plan import Plan, PlannedChange, compute_patch_digest
from kpatch.result import PatchResult, PatchWarning, State
from kpatch.store.aiter_modules import is_build_input
from kpatch.store.install import Install, describe_manual_edits


class Decision(NamedTuple):
    """A patch's state, with the reason that reports show."""

    status: State
    reason: str = ""


def classify_requirements(patch: Patch, results: Mapping[str, PatchResult]) -> Decision | None:
    """Return the state that an unmet requirement gives `patch`, or None if all are met."""
    for required_id in patch.requires:
        state = results[required_id].status if required_id in results else "left out"
        if state in ("drift", "inapplicable", "left out"):
            reason = f"requires {required_id}, which is {state}"
            return Decision("drift" if state == "drift" else "inapplicable", reason)
    return None


def classify_exception(
    patch: Patch, exception: Drift | Inapplicable | Upstream, drift_reasons: Sequence[str]
) -> Decision:
    """Return the state of a patch whose `edit` raised `exception`.

    `drift_reasons` are the arguments of its earlier `add_drift` calls.
    """
    reason = str(exception)
    if isinstance(exception, Upstream | Inapplicable):
        status: State = "upstream" if isinstance(exception, Upstream) else "inapplicable"
        return _join_drifts(drift_reasons) if drift_reasons else Decision(status, reason)
    if not patch.built_in and (line := find_traceback_line(patch.path, exception)):
        reason += f" (at {patch.path.name}:{line})"
    return _join_drifts([*drift_reasons, reason])


def classify_outcome(
    patch: Patch,
    outcome: PatchOutcome,
    lookup: Callable[[str], FileValue],
    drift_reasons: Sequence[str],
) -> Decision:
    """Return the state of a patch whose `edit` returned. `lookup` reads a file before the patch."""
    is_unchanged = all(
        is_same_content(value, lookup(path)) for path, value in outcome.changes.items()
    )
    if drift_reasons:
        return _join_drifts(drift_reasons)
    if not is_unchanged:
        return Decision("pending")
    if outcome.changes or outcome.has_existing_edit:
        return Decision("upstream", "the code already contains this change")
    reason = f"{patch.path.name} matched nothing: it made no edit, and found no edit already made"
    return Decision("drift", reason)


def classify_conflict(
    patch: Patch, in_stack: Decision, status_alone: State, conflicts: Collection[tuple[str, str]]
) -> Decision | None:
    """Return drift if `patch` applies to the originals alone, so that `conflicts` are the cause.

    `in_stack` is its state after the earlier patches. Each conflict is a patch id and a path.
    """
    if status_alone != "pending":
        return None
    return Decision("drift", describe_conflict(patch, *in_stack, conflicts))


def check_changed_file(results: dict[str, PatchResult], path: str, change: PlannedChange) -> None:
    """Check the final version of a file, and update `results` for the patch that broke it."""
    if not _find_compile_error(path, change.steps[-1].value, change.original):
        _check_bindings(results, path, change)
        return
    for patch, value in change.steps:
        if error := _find_compile_error(path, value, change.original):
            _mark_drifted(results, patch, f"{patch.path.name} would leave {path} broken ({error})")
            return


def check_aiter_sources(
    result: PatchResult, install: Install, files: Mapping[str, bytes | None]
) -> PatchResult:
    """Return `result`, or drift if its edits of AITER's C++ sources would have no effect.

    `files` has the content of every patched file after the write.
    """
    inputs = [path for path in result.files if is_build_input(path)]
    sources = [
        path
        for path in inputs
        if is_native_source(path) or path.startswith((f"{AITER}/", f"{AITER_META}/csrc/"))
    ]
    if result.status == "drift" or not sources:
        return result
    try:
        modules = install.find_aiter_modules(files)
        directory = find_source_directory(install.environment.get_package(AITER))
        if sources[-1].startswith(f"{AITER_META}/") and os.path.realpath(
            directory
        ) != os.path.realpath(install.environment.get_absolute_path(f"{AITER_META}/csrc")):
            raise Drift(f"AITER compiles the sources in {directory} instead")
        has_edit = any(
            is_native_source(p) and install.read_original(p) is not None for p in sources
        )
        if has_edit and all(paths.keys().isdisjoint(inputs) for paths in modules.values()):
            raise Drift("no module lists it as a source, or includes it")
    except Drift as error:
        reason = (
            f"cannot determine which AITER modules to rebuild for {format_truncated_list(sources)}"
        )
        return replace(result, status="drift", reason=f"{reason}: {error}")
    return result


def check_native_changes(
    results: dict[str, PatchResult],
    changes: Mapping[str, PlannedChange],
    refusals: Mapping[str, str],
) -> set[str]:
    """Update `results` for the patches that change a path in `refusals`, and return their ids."""
    refused_ids = set()
    for path, reason in refusals.items():
        next_step = (
            "Build vLLM from source, or add `Partial: yes` to apply only the rest of a diff."
        )
        for step in changes[path].steps:
            _mark_drifted(results, step.patch, f"{describe_refusal(path, reason)}. {next_step}")
            refused_ids.add(step.patch.id)
    return refused_ids


def check_manual_edits(
    results: Mapping[str, PatchResult], install: Install
) -> dict[str, PatchResult]:
    """Return `results`, with drift for each patch that has a manually edited file."""
    edited_paths = set(install.get_paths_by_condition("edited"))
    return {
        patch_id: replace(result, status="drift", reason=describe_manual_edits(paths))
        if (paths := edited_paths.intersection(result.files))
        else result
        for patch_id, result in results.items()
    }


def check_retained_patch(
    result: PatchResult,
    plan: Plan,
    install: Install,
    catalog: Catalog,
    requested_ids: set[str],
    architectures: Architectures,
) -> PatchResult:
    """Return `result`, or drift if its patch file is unavailable and its edits need a new plan.

    `architectures` is the value of `--arch`.
    """
    record = install.record
    for path in result.files:
        entry = record.files[path]
        available_ids = tuple(author for author in entry.patches if author in catalog.sources)
        if not (
            install.conditions[path] == "intact"
            and install.hashes[path] == entry.written
            and not (entry.recipe and _has_other_architectures(install, architectures))
            and requested_ids.issuperset([*entry.patches, *result.requires])
            and available_ids == (plan.changes[path].authors if path in plan.changes else ())
            and all(
                compute_patch_digest(patch_id, plan, catalog) == record.digests.get(patch_id)
                for patch_id in available_ids
            )
        ):
            reason = (
                f"it was applied earlier and {path} must be regenerated, but its patch file was "
                "not passed to this run: pass its directory with --patches, or revert it with "
                "`kpatch apply --prune`"
            )
            return replace(result, status="drift", reason=reason)
    return result


def _has_other_architectures(install: Install, requested: Architectures) -> bool:
    recorded = install.record.architectures
    return recorded is not None and recorded.names != install.resolve_architectures(requested).names


def _check_bindings(results: dict[str, PatchResult], path: str, change: PlannedChange) -> None:
    """Check that the edits leave every name bound, and update `results` if they do not.

    A diff is its author's exact text, so a possible but uncertain error in a diff is only a
    warning.
    """
    if change.original is None and all(step.patch.built_in for step in change.steps):
        return  # This is built-in run-time code, which mypy has checked.
    if not find_binding_errors(path, change.original, [change.steps[-1].data]):
        return  # Earlier versions are slow to serialize, and only identify the patch at fault.
    versions = [step.data for step in change.steps]
    certain = dict(find_binding_errors(path, change.original, versions, only_certain=True))
    for index, text in (
        dict(find_binding_errors(path, change.original, versions)) | certain
    ).items():
        patch = change.steps[index].patch
        if index in certain or patch.path.suffix.lower() == ".py":
            _mark_drifted(results, patch, text)
        else:
            result = results[patch.id]
            warnings = (*result.warnings, PatchWarning(f"{patch.path.name}: {text}"))
            results[patch.id] = replace(result, warnings=warnings)


def _mark_drifted(results: dict[str, PatchResult], patch: Patch, reason: str) -> None:
    result = results[patch.id]
    if result.status == "drift":
        reason = f"{result.reason}\n{reason}"
    results[patch.id] = replace(result, status="drift", reason=reason)


def _join_drifts(reasons: Sequence[str]) -> Decision:
    return Decision("drift", "\n".join(dict.fromkeys(reasons)))


def _find_compile_error(path: str, value: FileValue, original: bytes | None) -> str:
    return (
        find_new_syntax_error(path, value.data, original) if isinstance(value, FileContent) else ""
    )
