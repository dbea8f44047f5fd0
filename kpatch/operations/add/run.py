"""Save a new diff if it applies to the target with the other patches, or after rebasing it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kpatch.api.patch import Patch
from kpatch.diffs.parser import Diff, read_diff
from kpatch.discovery.diff_patch import create_diff_patch
from kpatch.discovery.selection import load_ordered_patches
from kpatch.environment.architectures import Architectures
from kpatch.environment.tested_releases import RELEASES, parse_version
from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.add.download import DiffSource
from kpatch.operations.atomic_files import (
    build_duplicate_name_error,
    create_atomically,
    validate_patch_name,
)
from kpatch.operations.context import OperationContext
from kpatch.operations.rebase.rebase_stack import find_required_patches
from kpatch.operations.rebase.results import RebaseResult, Release
from kpatch.operations.rebase.run import (
    RebaseContext,
    build_in_progress_error,
    execute_rebase,
    lock_rebase_state,
    open_release,
)
from kpatch.operations.rebase.saved_state import STATE_DIRECTORY, RebaseState
from kpatch.paths import VLLM
from kpatch.planning.native_sources import NativeSources, SourcesUnavailableError
from kpatch.planning.planner import make_plan
from kpatch.result import PatchResult
from kpatch.store.install import Install

# Each candidate may require a download of a few hundred MB.
_MAX_BASE_CANDIDATES = 12
_NEXT_HUNK = re.compile(r"; (?=[^;:]+\.(?:patch|diff):\d+[ :])")


class AddOptions(NamedTuple):
    source: DiffSource
    name: str
    patch_paths: Sequence[Path]
    """The directories of the patch stack. The diff is saved in the last one."""
    bases: tuple[str, ...]
    timeout: float
    allow_partial: bool
    writes_partial_header: bool = False


class AddResult(NamedTuple):
    install: Install
    path: Path
    planned: PatchResult
    """The planned result for the diff as it was received, before any rebase."""
    rebase_result: RebaseResult | None = None

    @property
    def is_saved(self) -> bool:
        return self.path.exists()


def add_diff(context: OperationContext, options: AddOptions) -> AddResult:
    """Read the diff from `options.source` and save it, rebasing it first if necessary."""
    validate_patch_name(options.name)
    path = options.patch_paths[-1].resolve() / f"{options.name}.patch"
    context.progress(f"Reading {options.source.label}")
    text = _add_header_fields(options, options.source.read_bytes(options.timeout, context.progress))
    diff = read_diff(path, text)
    with (
        context.open_install() as install,
        lock_rebase_state(options.patch_paths, context.progress) as state,
    ):
        if state:
            raise build_in_progress_error(state)
        catalog = context.catalog
        # A patch with the same name in another directory would get a different id.
        if any(options.name == patch_id.rpartition("/")[2] for patch_id in catalog.sources):
            raise build_duplicate_name_error(options.name, catalog)
        selection = context.selection.resolve_ids(catalog, install.record.applied_ids)
        catalog.add_unsaved_patch(
            create_diff_patch(options.name, diff, allow_partial=options.allow_partial)
        )
        patches = load_ordered_patches(
            catalog, [*selection.selected, options.name], selection.excluded
        )
        architectures = install.resolve_architectures(context.architectures)
        sources = NativeSources(install, context.source_options)
        plan = make_plan(patches, sources, lambda: architectures)
        results, planned = plan.results, plan.results[options.name]
        if options.name in plan.refused_ids:
            raise CommandFailedError(planned.reason, hint="Nothing was saved.")
        drifted_ids = _get_drifted_ids(results) - {options.name}
        if planned.status != "drift":
            if drifted_ids:
                other_patches = [patch for patch in patches if patch.id != options.name]
                previous_results = make_plan(other_patches, sources, lambda: architectures).results
                _reject_new_drift(
                    options.name,
                    [
                        results[patch_id]
                        for patch_id in sorted(drifted_ids - _get_drifted_ids(previous_results))
                    ],
                )
            create_atomically(path, text)
            context.report_warnings(
                [*catalog.warnings, *(warning.text for warning in planned.warnings)]
            )
            return AddResult(install, path, planned)
        patches = [patch for patch in patches if patch.id not in drifted_ids]
        target = Release(str(install.target.package_directory.parent), install.version, sources)
        base = _find_base_release(
            context, options, diff, patches, target, architectures, planned.reason
        )
        stack = [patch.id for patch in patches]
        state_directory = path.parent / STATE_DIRECTORY
        state = RebaseState(
            state_directory, base.name, target.name, stack, added=path, added_text=text
        )
        rebase_context = RebaseContext(
            options.patch_paths,
            context.read_catalog,
            context.selection,
            architectures,
            context.progress,
            context.source_options.path,
        )
        rebase_result = execute_rebase(rebase_context, state, catalog, patches, (base, target))
        context.report_warnings(rebase_result.warnings)
        return AddResult(install, path, planned, rebase_result)


def _add_header_fields(options: AddOptions, data: bytes) -> bytes:
    """Add `Source:` and `Partial:` above the first file, where git ignores them."""
    source = options.source
    try:
        diff = read_diff(Path(source.name), data)
    except KpatchError as error:
        raise KpatchError(f"Cannot add {source.label}: {error.message}", hint=error.hint) from None
    lines, first_section_start = list(diff.lines), diff.changes[0].span.start
    fields = [f"Source: {source.label}\n"]
    if options.writes_partial_header and not diff.header.is_partial:
        fields.append("Partial: yes\n")
    lines[first_section_start:first_section_start] = [*fields, "\n"]
    return "".join(lines).encode(errors="surrogateescape")


def _get_drifted_ids(results: Mapping[str, PatchResult]) -> set[str]:
    return {result.id for result in results.values() if result.status == "drift"}


def _format_hunk_list(drift_reason: str) -> str:
    """Put each failed hunk or file of `drift_reason` on an indented line of its own."""
    return "".join(f"\n  {entry}" for entry in _NEXT_HUNK.split(drift_reason))


def _reject_new_drift(name: str, drifted_results: Sequence[PatchResult]) -> None:
    if drifted_results:
        raise CommandFailedError(
            "\n".join(
                f"With {name}, {result.id} would drift:{_format_hunk_list(result.reason)}"
                for result in drifted_results
            ),
            hint="Nothing was saved. Diffs are applied in name order, so pass a --name that sorts "
            "after those patches.",
        )


def _find_base_release(
    context: OperationContext,
    options: AddOptions,
    diff: Diff,
    patches: Sequence[Patch],
    target: Release,
    architectures: Architectures,
    drift_reason: str,
) -> Release:
    """Return a release to which the diff applies, or raise CommandFailedError.

    The result may be `target` itself, if the diff conflicts only with other patches.
    """
    tried_versions, failures = [], []

    def iter_candidates() -> Iterator[Release]:
        yield from (open_release(base, context.source_options) for base in options.bases)
        yield target
        for version in () if options.bases else _list_base_candidates(diff, target.version):
            try:
                yield open_release(version, context.source_options)
            except KpatchError as error:
                failures.append(error.message)

    for release in iter_candidates():
        try:
            if find_required_patches(options.name, patches, release.sources, architectures):
                return release
        except SourcesUnavailableError as error:
            failures.append(error.message)
        else:
            tried_versions.append(release.version)
    fetch_failure_note = (
        f"\n{len(failures)} more could not be fetched. {failures[0]}" if failures else ""
    )
    raise CommandFailedError(
        f"{options.name} applies to none of vLLM "
        f"{format_truncated_list(tried_versions, _MAX_BASE_CANDIDATES + 2)}. "
        f"On the target:{_format_hunk_list(drift_reason)}{fetch_failure_note}",
        hint="Nothing was saved. Pass --base with the version, wheel or checkout that the diff "
        "was made for.",
    )


def _list_base_candidates(diff: Diff, target_version: str) -> list[str]:
    """Return the versions to try as the base of `diff`, most likely first.

    The declared base comes first. Then come the releases nearest to `target_version` and, in case
    the diff is a backport, the newest releases.
    """
    base = diff.header.base
    declared_versions = [base.version] if base and base.package == VLLM else []
    target_index = sum(
        parse_version(version).release < parse_version(target_version).release[:3]
        for version in RELEASES
    )
    newest_first = reversed(range(len(RELEASES)))
    nearest = sorted(
        newest_first, key=lambda index: min(abs(index - target_index), len(RELEASES) - index)
    )
    versions = dict.fromkeys([*declared_versions, *(RELEASES[index] for index in nearest)])
    return [version for version in versions if version != target_version][:_MAX_BASE_CANDIDATES]
