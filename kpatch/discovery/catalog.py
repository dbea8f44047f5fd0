"""List the patches that are available to a run, and load them on demand."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from kpatch import paths
from kpatch.discovery.directory_scan import PatchSource, assign_ids, find_patch_files, is_glob
from kpatch.errors import KpatchError, suggest_name

if TYPE_CHECKING:
    from kpatch.api.patch import Patch

ENTRY_POINT_GROUP = "kpatch.patches"


class Catalog:
    """The available patches: built-in, then from installed packages, then from `directories`.

    Within each group or directory, the patches are sorted by name.
    """

    def __init__(self, directories: Sequence[Path] = (), *, allow_partial: bool = False) -> None:
        self.warnings: list[str] = []
        self.sources: dict[str, PatchSource] = {}
        self.allow_partial = allow_partial
        self._loaded_patches: dict[str, Patch] = {}
        for source in sorted(iter_built_in_sources()):
            self.add_source(source)
        for source in self._find_entry_point_sources():
            self.add_source(source)
        user_sources = assign_ids(self._find_patch_files(directories))
        for source in user_sources:
            self.add_source(source)
        self._ids_by_file = {
            (source.path.parent, source.path.stem): source.id for source in user_sources
        }

    def add_source(self, source: PatchSource) -> None:
        if source.id in self.sources:
            raise KpatchError(
                f"Two patches have the id `{source.id}`: "
                f"{self.sources[source.id].path} and {source.path}.",
                hint="A patch id is the file name without its suffix. Rename your file.",
            )
        if not source.id.isprintable():
            raise KpatchError(
                f"{source.path!r} cannot be a patch id: its name has unprintable characters.",
                hint="Rename the file.",
            )
        self.sources[source.id] = source

    def add_unsaved_patch(self, patch: Patch) -> None:
        """Add a diff that is not saved yet, at the position that its file name will have."""
        existing_sources = list(self.sources.values())
        self.add_source(PatchSource(patch.id, patch.path))
        for source in existing_sources:
            if source.path.parent == patch.path.parent and source.path.name > patch.path.name:
                self.sources[source.id] = self.sources.pop(source.id)
        self._loaded_patches[patch.id] = self._qualify_ids(patch)
        self.check_known_ids(self._loaded_patches[patch.id].requires)

    def get_full_id(self, directory: Path, name: str) -> str:
        """Return the id of the patch with the stem `name` in `directory`, or else `name`.

        A patch can therefore refer to another in its directory by stem, even if the id has a
        prefix.
        """
        return self._ids_by_file.get((directory, name), name)

    def check_known_ids(self, ids: Iterable[str]) -> None:
        for patch_id in ids:
            if patch_id not in self.sources:
                raise build_unknown_patch_error(patch_id, self.sources)

    def load_patch(self, patch_id: str) -> Patch:
        if patch_id not in self._loaded_patches:
            self._loaded_patches[patch_id] = self._qualify_ids(
                self._load_source(self.sources[patch_id])
            )
        return self._loaded_patches[patch_id]

    def compute_digest(self, patch_id: str) -> str:
        """Return a hash of the patch file and of kpatch's source.

        The hash does not cover other files that a module or a replacement reads.
        """
        source = self.sources[patch_id]
        if source.built_in:
            return compute_kpatch_digest()
        options = f"{compute_kpatch_digest()} {self.allow_partial} ".encode()
        return paths.compute_sha256(options + source.path.read_bytes())

    def is_self_contained(self, patch_id: str) -> bool:
        """Return whether the digest covers all inputs, so that a recorded plan can be reused."""
        source = self.sources[patch_id]
        return source.built_in or source.is_diff

    def _load_source(self, source: PatchSource) -> Patch:
        suffix = source.path.suffix.lower()
        if suffix == ".py":
            from kpatch.discovery.module_loader import load_module

            return load_module(source)
        if suffix == ".toml":
            from kpatch.discovery.replacement import load_replacement

            return load_replacement(source)
        from kpatch.discovery.diff_patch import load_diff

        return load_diff(source, allow_partial=self.allow_partial)

    def _find_patch_files(self, locations: Sequence[Path]) -> list[Path]:
        scan = find_patch_files(locations)
        self.warnings += scan.warnings
        return scan.files

    def _qualify_ids(self, patch: Patch) -> Patch:
        qualify_id = partial(self.get_full_id, patch.path.parent)
        requires, after = (
            tuple(map(qualify_id, patch.requires)),
            tuple(map(qualify_id, patch.after)),
        )
        return replace(patch, requires=requires, after=after)

    def _find_entry_point_sources(self) -> list[PatchSource]:
        """Return the patches of all entry points. Each names a module or a package of patches."""
        if not _has_entry_point_group():
            return []
        from importlib.metadata import entry_points
        from importlib.util import find_spec

        sources = []
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            try:
                spec = find_spec(entry.module)
                if spec is None:
                    raise ModuleNotFoundError(f"No module named {entry.module!r}")
            except Exception as error:
                raise KpatchError(
                    f"The {ENTRY_POINT_GROUP} entry point `{entry.name}` is broken: {error}",
                    hint="Fix or uninstall the package that declares it.",
                ) from None
            if spec.submodule_search_locations is None:
                sources.append(PatchSource(entry.name, Path(spec.origin or ""), entry.module))
            for directory in spec.submodule_search_locations or ():
                for path in self._find_patch_files([Path(directory)]):
                    sources.append(PatchSource(path.stem, path, f"{entry.module}.{path.stem}"))
        return sources


def build_unknown_patch_error(name: str, known_ids: Collection[str]) -> KpatchError:
    qualified_ids = [f"`{patch_id}`" for patch_id in known_ids if patch_id.endswith(f"/{name}")]
    return KpatchError(
        f"No patch matches `{name}`." if is_glob(name) else f"There is no patch `{name}`.",
        hint=f"Did you mean {' or '.join(qualified_ids)}?"
        if qualified_ids
        else suggest_name(name, known_ids),
    )


def iter_built_in_sources() -> Iterator[PatchSource]:
    """Yield the built-in patches. `patches/index.json` maps each id to its module."""
    for patch_id, name in json.loads((paths.PATCHES / "index.json").read_bytes()).items():
        path = paths.PATCHES / f"{name.replace('.', '/')}.py"
        yield PatchSource(patch_id, path, f"kpatch.patches.{name}", built_in=True)


def _has_entry_point_group() -> bool:
    """Return whether an installed package may declare a patch entry point.

    This avoids importing importlib.metadata, which takes as long as the rest of `kpatch status`.
    """
    for directory in filter(os.path.isdir, sys.path):
        for name in os.listdir(directory) if os.access(directory, os.R_OK) else ():
            if name.endswith((".dist-info", ".egg-info")):
                try:
                    with open(f"{directory}/{name}/entry_points.txt", "rb") as file:
                        if ENTRY_POINT_GROUP.encode() in file.read():
                            return True
                except OSError:
                    continue
    return False


@cache
def compute_kpatch_digest() -> str:
    """Return a hash of all of kpatch's source files. It is equal for a wheel and a checkout."""
    digest = hashlib.sha256()
    for directory in (paths.ENGINE, paths.PATCHES, paths.KERNELS):
        for name in paths.list_files(directory, excluded=("patches", "kernels")):
            with open(f"{directory}/{name}", "rb", buffering=0) as file:
                digest.update(b"%s\0%s\0" % (name.encode(), file.read()))
    return digest.hexdigest()
