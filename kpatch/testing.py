"""Helpers that test a patch on a vLLM release or on source snippets. Planning writes no file."""

import os
import shutil
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kpatch.api.nodes import Module
from kpatch.api.patch import Patch
from kpatch.api.tree import Tree
from kpatch.diffs.file_diffs import build_file_diffs
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import load_ordered_patches
from kpatch.environment.architectures import parse_architectures
from kpatch.environment.target import locate_target
from kpatch.environment.wheels import fetch_release
from kpatch.errors import Drift, Inapplicable
from kpatch.native.source_options import SourceOptions
from kpatch.operations.matrix import open_release_sources
from kpatch.paths import VLLM
from kpatch.planning.plan import Plan
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import InMemorySources, Sources
from kpatch.store.install import Install

__all__ = ["PlannedPatch", "copy_release", "edit_snippet", "fetch_release", "plan", "plan_snippets"]
_SNIPPET = "snippet"


class PlannedPatch:
    """The planned result of one patch, together with the patches that it requires."""

    def __init__(self, full_plan: Plan, patch_id: str, sources: Sources) -> None:
        result = full_plan.results[patch_id]
        self.status = result.status
        self.reason = result.reason
        self.files = [path.removeprefix(f"{VLLM}/") for path in result.files]
        """The changed paths, relative to vllm/. Paths in other packages start with the package."""
        self.warnings = [warning.text for warning in result.warnings]
        self._changes = {**full_plan.changes, **full_plan.native_changes}
        self._sources = sources

    def text(self, path: str, package: str = VLLM) -> str:
        """Return the text that the file `path` of `package` would have after the patch."""
        change = self._changes.get(f"{package}/{path}")
        data = (
            change.planned_content if change else self._sources.read_original(f"{package}/{path}")
        )
        if not isinstance(data, bytes):
            raise FileNotFoundError(f"{package}/{path} would not exist as a source file")
        return data.decode()

    @property
    def diff(self) -> str:
        diffs = build_file_diffs(
            {
                path: (change.original, change.planned_content)
                for path, change in self._changes.items()
            }
        )
        return b"".join(diff.text for diff in diffs).decode()


def plan(patch: str | Path, release: str | Path, *, arch: Sequence[str] = ()) -> PlannedPatch:
    """Plan `patch` (an id or file) on `release` (a version, a wheel, or a directory with vllm/)."""
    catalog, patch_id = _find_patch(patch)
    root = Path(release) if os.path.isdir(release) else fetch_release(str(release))
    install, architectures = Install(locate_target(path=root)), parse_architectures(arch)
    sources = open_release_sources(str(release), install, SourceOptions())
    full_plan = make_plan(load_ordered_patches(catalog, [patch_id]), sources, lambda: architectures)
    return PlannedPatch(full_plan, patch_id, sources)


def plan_snippets(
    patch: str | Path | Callable[[Tree], object], files: Mapping[str, str], *, version: str = "0"
) -> PlannedPatch:
    """Plan `patch` (an id, file or `edit` function) on an install that contains only `files`.

    Each key of `files` starts with the package name, as in vllm/envs.py. Each value is dedented.
    """
    if callable(patch):
        patch_id, patches = _SNIPPET, [_create_patch(patch)]
    else:
        catalog, patch_id = _find_patch(patch)
        patches = load_ordered_patches(catalog, [patch_id])
    for path in files:
        if "/" not in path:
            raise ValueError(f"{path!r} must start with its package, as in vllm/{path}")
    contents = {path: _dedent_text(text).encode() for path, text in files.items()}
    sources = InMemorySources(contents, version)
    return PlannedPatch(make_plan(patches, sources), patch_id, sources)


def edit_snippet(source: str, edit: Callable[[Module], object]) -> str:
    """Return `source` after `edit(module)`, or unchanged if it already contains the result.

    Raise Drift or Inapplicable if planning reports that state.
    """
    name = f"{_SNIPPET}.py"
    planned = plan_snippets(lambda tree: edit(tree.module(name)), {f"{VLLM}/{name}": source})
    if planned.status in ("drift", "inapplicable"):
        raise (Drift if planned.status == "drift" else Inapplicable)(planned.reason)
    return planned.text(name)


def copy_release(release: str, folder: str | Path) -> Path:
    """Copy the Python files of `release` into the directory `folder`, and return its path."""
    shutil.copytree(fetch_release(release), folder, dirs_exist_ok=True)
    return Path(folder)


def _find_patch(patch: str | Path) -> tuple[Catalog, str]:
    is_file = isinstance(patch, Path) or os.path.isfile(patch)
    catalog = Catalog([Path(patch).parent] if is_file else [])
    patch_id = Path(patch).stem if is_file else str(patch)
    catalog.check_known_ids([patch_id])
    return catalog, patch_id


def _create_patch(edit: Callable[[Tree], object]) -> Patch:
    def run_edit(tree: Tree) -> None:
        edit(tree)

    return Patch(_SNIPPET, Path(f"{_SNIPPET}.py"), run_edit)


def _dedent_text(text: str) -> str:
    """Remove the first newline and the indentation of a triple-quoted string."""
    return textwrap.dedent(text.removeprefix("\n"))
