"""The result of planning: the state of each patch, and the new content of each file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kpatch.api.file_content import BuiltFile, FileContent
from kpatch.paths import compute_sha256

if TYPE_CHECKING:
    from kpatch.api.patch import Patch
    from kpatch.api.tree import FileValue
    from kpatch.discovery.catalog import Catalog
    from kpatch.environment.architectures import Architectures
    from kpatch.result import PatchResult


class PatchStep(NamedTuple):
    """One patch's change to one file."""

    patch: Patch
    value: FileValue
    """The content of the file after this patch."""

    @property
    def data(self) -> bytes | None:
        """The file's bytes, or None if the file is deleted or is built by `apply`."""
        return self.value.data if isinstance(self.value, FileContent) else None


@dataclass(frozen=True)
class PlannedChange:
    """The original content of one file, and its version after each patch that changes it."""

    original: bytes | None
    steps: tuple[PatchStep, ...]

    @property
    def authors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.patch.id for step in self.steps))

    @property
    def planned_content(self) -> bytes | BuiltFile | None:
        value = self.steps[-1].value
        return value.data if isinstance(value, FileContent) else value


@dataclass(frozen=True)
class Plan:
    """The patch states by id, the changes by path, and the inputs that they depend on."""

    results: Mapping[str, PatchResult]
    changes: Mapping[str, PlannedChange]
    consulted: Mapping[str, str | None]
    """The hash of each original file that a patch accessed, or None if it was missing."""
    packages: Mapping[str, str | None]
    """The version of each other package that a patch accessed, or None if it was missing."""
    architectures: Architectures | None
    """The GPU architectures, if a patch accessed them."""
    bypasses: Mapping[str, tuple[str, str]]
    """Maps each file whose code no longer runs to the id of the bypassing patch and the reason."""
    native_changes: Mapping[str, PlannedChange]
    """The changes to vLLM's csrc/. They are not written: `changes` has their library."""
    native_cache: Mapping[str, Any]
    """The data from vLLM's sources that this plan needed, for the record."""
    refused_ids: frozenset[str]
    """The patches that have drifted because their change to csrc/ cannot be built."""


def compute_recipe_digest(built: BuiltFile) -> str:
    return compute_sha256(built.recipe.encode())


def compute_patch_digest(patch_id: str, plan: Plan, catalog: Catalog) -> str:
    """Return a hash of the patch. If it may read other files, the hash includes its output."""
    digest = catalog.compute_digest(patch_id)
    if catalog.is_self_contained(patch_id):
        return digest
    parts = [digest]
    for path in plan.results[patch_id].files:
        value = next(step.value for step in plan.changes[path].steps if step.patch.id == patch_id)
        if isinstance(value, BuiltFile):
            parts += [path, compute_recipe_digest(value)]
        else:
            parts += [path, compute_sha256(value.data) if value else ""]
    return compute_sha256("\0".join(parts).encode())
