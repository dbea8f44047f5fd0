"""Start, continue or abort a rebase: open the releases, plan the rebase, and save the result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from kpatch.api.patch import Patch
from kpatch.diffs.parser import read_diff
from kpatch.diffs.rewrite import rewrite_order_fields
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.diff_patch import create_diff_patch
from kpatch.discovery.selection import Selection, load_ordered_patches
from kpatch.environment.architectures import Architectures
from kpatch.environment.target import locate_target
from kpatch.environment.wheels import fetch_release, is_directory_release
from kpatch.errors import KpatchError, suggest_name
from kpatch.native.source_options import SourceOptions
from kpatch.operations.atomic_files import create_atomically, disable_patch_file
from kpatch.operations.context import MessageCallback
from kpatch.operations.matrix import open_release_sources
from kpatch.operations.rebase.backports import BackportFinder
from kpatch.operations.rebase.patch_stack import PatchStack
from kpatch.operations.rebase.rebase_diff import DiffRebase
from kpatch.operations.rebase.rebase_stack import plan_rebase
from kpatch.operations.rebase.repository import Repository
from kpatch.operations.rebase.results import AbortResult, RebasedPatch, RebaseResult, Release
from kpatch.operations.rebase.saved_state import STATE_DIRECTORY, RebaseState, lock_directories
from kpatch.store.install import Install


class RebaseContext(NamedTuple):
    patch_paths: Sequence[Path]
    """Patch directories or individual patch files."""
    read_catalog: Callable[[], Catalog]
    """Called while the lock is held, because its previous holder may have added a diff."""
    selection: Selection
    architectures: Architectures
    progress: MessageCallback
    vllm_source: Path | None = None
    repository: Path | None = None
    """A git clone of vLLM, in which to search for the commits of backports."""


def rebase_patches(
    context: RebaseContext, releases: tuple[str, str] | None = None, drop: Sequence[str] = ()
) -> RebaseResult:
    """Rebase between `releases`, or continue the rebase in progress if `releases` is None."""
    with lock_rebase_state(context.patch_paths, context.progress) as state:
        catalog = context.read_catalog()
        selected_ids = context.selection.get_selected_ids(catalog)
        if releases is None:
            state = state or _raise_no_rebase_error(context.patch_paths)
            releases = state.old, state.new
            selected_ids = [patch_id for patch_id in selected_ids if patch_id in state.stack]
        if state and state.added:
            _restore_added_diff(state, catalog)
            selected_ids.append(state.added.stem)
        patches = load_ordered_patches(
            catalog, selected_ids, set(context.selection.skip).difference(selected_ids)
        )
        if all(patch.built_in for patch in patches) and state is None:
            raise KpatchError(
                "No user patch is selected, so there is nothing to rebase.",
                hint="Pass --patches with the directory that contains your diffs.",
            )
        source_options = SourceOptions(context.vllm_source, context.progress)
        old, new = (open_release(release, source_options) for release in releases)
        if state is None:
            directory = _get_patch_directories(context.patch_paths)[0] / STATE_DIRECTORY
            state = RebaseState(directory, old.name, new.name, [patch.id for patch in patches])
        elif (state.old, state.new) != (old.name, new.name):
            raise build_in_progress_error(state)
        if context.repository:
            state.repository = context.repository.absolute()
        return execute_rebase(context, state, catalog, patches, (old, new), drop)


def execute_rebase(
    context: RebaseContext,
    state: RebaseState,
    catalog: Catalog,
    patches: Sequence[Patch],
    releases: tuple[Release, Release],
    drop: Sequence[str] = (),
) -> RebaseResult:
    """Plan the rebase and save the result. The caller must hold the lock."""
    old, new = releases
    if state.added:
        diffs = {state.added.stem: state.added_text}
    else:
        diffs = {
            patch.id: state.read_original(patch.path)
            for patch in patches
            if _is_user_diff(catalog, patch.id)
        }
    for patch_id in drop:
        if patch_id not in diffs:
            raise KpatchError(
                f"Cannot drop `{patch_id}`: it is not a diff in this rebase.",
                hint=suggest_name(patch_id, diffs),
            )
    state.dropped = list(dict.fromkeys([*state.dropped, *drop]))

    def is_in_both_releases(package: str) -> bool:
        return all(release.sources.get_version(package) is not None for release in releases)

    context.progress(f"Rebasing patches from vLLM {old.version} to {new.version}")
    stacks = (
        PatchStack(old.sources, is_in_both_releases),
        PatchStack(new.sources, is_in_both_releases),
    )
    source_options = SourceOptions(context.vllm_source, context.progress)
    backport_finder = BackportFinder(
        old.sources,
        new.sources,
        lambda version: open_release(version, source_options).sources,
        Repository(state.repository) if state.repository else None,
    )
    planned = plan_rebase(
        patches, diffs, *stacks, state, context.architectures, backport_finder, new.sources
    )
    patches_by_id = {patch.id: patch for patch in patches}
    rebases = _save_rebases(planned.rebases, patches_by_id, diffs, state, catalog)
    return RebaseResult(
        old,
        new,
        tuple(
            RebasedPatch(
                patch_id,
                patches_by_id[patch_id].path,
                rebase.status,
                rebase.reason,
                rebase.conflicts,
            )
            for patch_id, rebase in rebases.items()
        ),
        tuple(state.to_resolve),
        state.directory.exists(),
        (*catalog.warnings, *planned.warnings, *_get_requirement_warnings(patches, rebases)),
    )


def abort_rebase(patch_paths: Sequence[Path], on_wait: MessageCallback) -> AbortResult:
    """Restore the original diffs. No patch is loaded, so an invalid one cannot block the abort."""
    with lock_rebase_state(patch_paths, on_wait) as saved_state:
        state = saved_state or _raise_no_rebase_error(patch_paths)
        restored, skipped = state.restore_diffs()
        state.delete_state()
        return AbortResult(tuple(restored), tuple(skipped))


def _get_patch_directories(patch_paths: Sequence[Path]) -> list[Path]:
    if not patch_paths:
        raise KpatchError(
            "No patch directory was given.",
            hint="Pass --patches DIR, or set `patches` in kpatch.toml.",
        )
    return [path.parent if path.is_file() else path for path in patch_paths]


@contextmanager
def lock_rebase_state(
    patch_paths: Sequence[Path], on_wait: MessageCallback
) -> Iterator[RebaseState | None]:
    """Lock the patch directories, and yield the rebase in progress, or None."""
    directories = _get_patch_directories(patch_paths)
    with lock_directories(
        directories,
        lambda: on_wait("Waiting for another kpatch process to finish with these diffs"),
    ):
        yield RebaseState.load_from_directories(directories)


def build_in_progress_error(state: RebaseState) -> KpatchError:
    return KpatchError(
        f"A rebase from {state.old} to {state.new} is in progress.",
        hint="Finish it with `kpatch rebase --continue`, or undo it with --abort.",
    )


def _raise_no_rebase_error(patch_paths: Sequence[Path]) -> NoReturn:
    raise KpatchError(
        f"No rebase is in progress in {', '.join(map(str, _get_patch_directories(patch_paths)))}.",
        hint="Start one with `kpatch rebase FROM TO`.",
    )


def open_release(release: str, options: SourceOptions) -> Release:
    """Open `release`, which is a version, `latest`, a wheel or a directory."""
    install = Install(locate_target(path=fetch_release(release, options.progress)))
    sources = open_release_sources(release, install, options)
    if is_directory_release(release) or release.endswith(".whl") or os.sep in release:
        return Release(os.path.abspath(release), install.version, sources)
    name = install.version if release == "latest" else release.removeprefix("v")
    return Release(name, install.version, sources)


def _restore_added_diff(state: RebaseState, catalog: Catalog) -> None:
    assert state.added
    if state.added.stem in catalog.sources:
        raise KpatchError(
            f"A patch named `{state.added.stem}` was created during the rebase, and will not be "
            "overwritten.",
            hint="Rename that patch, or discard the new diff with `kpatch rebase --abort`.",
        )
    diff = read_diff(state.added, state.added_text)
    patch = create_diff_patch(state.added.stem, diff, allow_partial=catalog.allow_partial)
    catalog.add_unsaved_patch(patch)


def _is_user_diff(catalog: Catalog, patch_id: str) -> bool:
    """Return whether the user owns the diff. A diff from a package is its publisher's to rebase."""
    source = catalog.sources[patch_id]
    return source.is_diff and not (source.built_in or source.module)


def _save_rebases(
    rebases: Mapping[str, DiffRebase],
    patches: Mapping[str, Patch],
    diffs: Mapping[str, bytes],
    state: RebaseState,
    catalog: Catalog,
) -> dict[str, DiffRebase]:
    """Save the rewritten diffs, and return `rebases` with notes on the obsolete ones.

    No diff is added or disabled until all conflicts are resolved, because other diffs may still
    have to be merged on top of it.
    """
    unselected_ids = [
        patch_id
        for patch_id in state.to_resolve
        if patch_id in catalog.sources and patch_id not in rebases
    ]
    unresolved_ids = [
        patch_id
        for patch_id, rebase in rebases.items()
        if not (rebase.is_resolved or patches[patch_id].built_in)
    ]
    state.to_resolve = [*filter(state.has_conflict_files, unresolved_ids), *unselected_ids]
    obsolete_ids = [patch_id for patch_id, rebase in rebases.items() if rebase.is_obsolete]
    notes = dict.fromkeys(obsolete_ids, "it will be disabled when the rebase ends")
    for patch_id, original in diffs.items():
        text = rebases[patch_id].text or original
        if not state.added:
            state.rewrite_diff(patches[patch_id].path, original, text)
        elif not (unresolved_ids or obsolete_ids):
            create_atomically(state.added, text)
    if unresolved_ids or unselected_ids:
        has_user_work = state.dropped or any(map(state.has_conflict_files, diffs))
        if state.to_resolve or has_user_work:
            state.save_state()
        else:
            state.delete_state()
    elif state.added:
        state.delete_state()
        notes = dict.fromkeys(obsolete_ids, "it is not saved")
    else:
        _update_dependents(obsolete_ids, list(patches), state, catalog)
        state.delete_state()
        notes = {
            patch_id: f"disabled and renamed to {disable_patch_file(patches[patch_id].path).name}"
            for patch_id in obsolete_ids
        }
    return {
        patch_id: replace(rebase, reason=f"{rebase.reason}; {notes[patch_id]}")
        if patch_id in notes
        else rebase
        for patch_id, rebase in rebases.items()
    }


def _update_dependents(
    obsolete_ids: Sequence[str], order: list[str], state: RebaseState, catalog: Catalog
) -> None:
    """Make each diff that requires an obsolete diff inherit its requirements and its position."""

    def expand_obsolete_ids(directory: Path, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            if (required_id := catalog.get_full_id(directory, name)) in obsolete_ids:
                yield from expand_obsolete_ids(directory, catalog.load_patch(required_id).requires)
            else:
                yield name

    catalog_ids = list(catalog.sources)
    for patch_id in catalog_ids if obsolete_ids else ():
        if patch_id in obsolete_ids or not _is_user_diff(catalog, patch_id):
            continue
        path = catalog.sources[patch_id].path
        text = path.read_bytes()
        try:
            declared_ids = list(read_diff(path, text).header.requires)
        # The diff is invalid but not selected. `apply` will report the error.
        except KpatchError:
            continue
        if (
            requires := list(dict.fromkeys(expand_obsolete_ids(path.parent, declared_ids)))
        ) != declared_ids:
            earlier_ids = order[: order.index(patch_id)] if patch_id in order else []
            later_catalog_ids = set(catalog_ids[catalog_ids.index(patch_id) :]).difference(
                obsolete_ids, requires
            )
            after = [earlier_id for earlier_id in earlier_ids if earlier_id in later_catalog_ids][
                -1:
            ]
            state.rewrite_diff(
                path, state.read_original(path), rewrite_order_fields(path, text, requires, after)
            )


def _get_requirement_warnings(
    patches: Sequence[Patch], rebases: Mapping[str, DiffRebase]
) -> list[str]:
    return [
        f"{patch.path.name} requires {required_id}: remove that requirement when you delete "
        f"{required_id}."
        for patch in patches
        for required_id in patch.requires
        if required_id in rebases
        and rebases[required_id].status == "upstream"
        and not rebases[required_id].is_obsolete
    ]
