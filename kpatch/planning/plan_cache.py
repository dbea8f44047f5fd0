"""Cache plans for the commands that write nothing. `apply` always makes its own plan.

A plan is a function of kpatch, the patches, and what they read through `Sources`. An entry's key
covers the first two. The entry lists each read with a hash of its result, and is used only if every
read still has that result. The comparison of the plan with the install is never cached.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from kpatch.api.file_content import BuiltFile, FileContent
from kpatch.api.host import Host
from kpatch.api.patch import Patch
from kpatch.api.tree import FileValue
from kpatch.discovery.catalog import Catalog, compute_kpatch_digest
from kpatch.environment.architectures import Architectures
from kpatch.native.cache import get_or_build
from kpatch.paths import (
    CSRC,
    compute_optional_sha256,
    compute_sha256,
    get_cache_directory,
    is_native_path,
)
from kpatch.planning.native_sources import NativeSources
from kpatch.planning.plan import PatchStep, Plan, PlannedChange
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import Sources
from kpatch.result import PatchResult, PatchWarning

_MAX_ENTRY_COUNT = 16
_ENCODING = "latin-1"  # It maps every byte to one character, which JSON can store.


class _TracedSources:
    """A `Sources` implementation that records each read of `sources`."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.reads: dict[tuple[str, str], str | None] = {}
        """Maps each method name and argument to the result or its hash, in the order of reading."""
        self.has_read_csrc = False

    def read_original(self, path: str) -> bytes | None:
        self.has_read_csrc |= is_native_path(path)
        data = self._sources.read_original(path)
        self.reads.setdefault(("read_original", path), compute_optional_sha256(data))
        return data

    def get_version(self, package: str) -> str | None:
        version = self._sources.get_version(package)
        self.reads.setdefault(("get_version", package), version)
        return version

    def list_paths(self, package: str) -> Iterable[str]:
        self.has_read_csrc |= package == CSRC
        paths = sorted(self._sources.list_paths(package))
        self.reads.setdefault(("list_paths", package), _compute_json_digest(paths))
        return paths

    def has_same_result(self, method: str, argument: str, expected: str | None) -> bool:
        getattr(self, method)(argument)
        return self.reads[method, argument] == expected


def get_cached_plan(
    catalog: Catalog,
    load_patches: Callable[[], Sequence[Patch]],
    package_directory: Path,
    sources: NativeSources,
    get_architectures: Callable[[], Architectures],
) -> Plan:
    """Return the plan of the patches from the cache, or else make it and store it.

    A plan is not reused if its inputs are not all known: a user's module or replacement can read
    any file, and the analysis of csrc/ reads its directory.
    """
    digests = _compute_digests(catalog)
    patches = load_patches()
    # A patch file that changed while it was loaded may not match its digest.
    if digests != _compute_digests(catalog) or any(patch.id not in digests for patch in patches):
        return make_plan(patches, sources, get_architectures)
    key = _compute_key(patches, digests, package_directory)
    directory = get_cache_directory() / "plans"
    new_plans: list[Plan] = []

    def build_entry() -> bytes:
        traced = _TracedSources(sources)
        new_plans.append(
            plan := make_plan(patches, traced, get_architectures, native_sources=sources)
        )
        _remove_old_entries(directory)
        if traced.has_read_csrc:
            return b""
        reads = [[*call, result] for call, result in traced.reads.items()]
        return json.dumps({"reads": reads, **_serialize_plan(plan)}).encode()

    data = get_or_build(directory, key, build_entry)
    if not new_plans:
        if data and (plan := _load_current_plan(data, patches, sources, get_architectures)):
            return plan
        with suppress(OSError):
            (directory / key).unlink()
        get_or_build(directory, key, build_entry)
    # A read-only cache keeps its outdated entry, so `build_entry` may not have been called.
    return new_plans[0] if new_plans else make_plan(patches, sources, get_architectures)


def _load_current_plan(
    data: bytes,
    patches: Sequence[Patch],
    sources: Sources,
    get_architectures: Callable[[], Architectures],
) -> Plan | None:
    """Return the plan in the entry `data`, or None if one of its inputs has changed."""
    entry, traced = json.loads(data), _TracedSources(sources)
    if not all(traced.has_same_result(*read) for read in entry["reads"]):
        return None
    plan = _deserialize_plan(entry, {patch.id: patch for patch in patches})
    return plan if plan.architectures is None or plan.architectures == get_architectures() else None


def _remove_old_entries(directory: Path) -> None:
    """Remove the oldest entries, to leave room for one more."""
    with suppress(OSError):
        paths = sorted(filter(Path.is_file, directory.iterdir()), key=os.path.getmtime)
        for path in paths[: 1 - _MAX_ENTRY_COUNT]:
            path.unlink()


def _compute_digests(catalog: Catalog) -> dict[str, str]:
    """Return the digest of each readable patch whose digest covers all of its inputs."""
    digests = {}
    for patch_id in filter(catalog.is_self_contained, catalog.sources):
        with suppress(OSError):
            digests[patch_id] = catalog.compute_digest(patch_id)
    return digests


def _compute_key(
    patches: Sequence[Patch], digests: Mapping[str, str], package_directory: Path
) -> str:
    # importlib.metadata is slow to import, so the time of installation identifies libcst.
    libcst = find_spec("libcst")
    libcst_id = libcst and libcst.origin and (libcst.origin, os.stat(libcst.origin).st_mtime_ns)
    patch_keys = [(p.id, str(p.path), digests[p.id], p.requires, p.after) for p in patches]
    return _compute_json_digest(
        [compute_kpatch_digest(), sys.version, libcst_id, str(package_directory), patch_keys]
    )


def _compute_json_digest(value: object) -> str:
    return compute_sha256(json.dumps(value).encode())


def _serialize_plan(plan: Plan) -> dict[str, Any]:
    """Return `plan` as JSON values. Each distinct content is stored once, and has an index."""
    indexes: dict[bytes, int] = {}

    def serialize_value(value: FileValue | bytes) -> int | list[str] | None:
        if isinstance(value, BuiltFile):
            return [value.recipe, value.summary]
        data = value.data if isinstance(value, FileContent) else value
        return None if data is None else indexes.setdefault(data, len(indexes))

    changes = {
        path: [
            serialize_value(change.original),
            [[patch.id, serialize_value(value)] for patch, value in change.steps],
        ]
        for path, change in plan.changes.items()
    }
    return {
        "results": list(map(vars, plan.results.values())),
        "changes": changes,
        "contents": [data.decode(_ENCODING) for data in indexes],
        "consulted": plan.consulted,
        "packages": plan.packages,
        "architectures": plan.architectures,
        "bypasses": plan.bypasses,
    }


def _deserialize_plan(entry: Mapping[str, Any], patches: Mapping[str, Patch]) -> Plan:
    contents = [text.encode(_ENCODING) for text in entry["contents"]]

    def deserialize_value(path: str, value: int | list[str] | None) -> FileValue:
        if isinstance(value, list):
            return BuiltFile(_refuse_build, *value)
        return None if value is None else FileContent(path, contents[value])

    changes = {
        path: PlannedChange(
            None if original is None else contents[original],
            tuple(PatchStep(patches[i], deserialize_value(path, value)) for i, value in steps),
        )
        for path, (original, steps) in entry["changes"].items()
    }
    architectures = entry["architectures"]
    return Plan(
        {fields["id"]: _deserialize_result(**fields) for fields in entry["results"]},
        changes,
        entry["consulted"],
        entry["packages"],
        architectures and Architectures(tuple(architectures[0]), *architectures[1:]),
        {path: (patch_id, why) for path, (patch_id, why) in entry["bypasses"].items()},
        native_changes={},
        native_cache={},
        refused_ids=frozenset(),
    )


def _deserialize_result(
    files: list[str], warnings: list[list[str]], requires: list[str], **fields: Any
) -> PatchResult:
    return PatchResult(
        files=tuple(files),
        warnings=tuple(PatchWarning(*warning) for warning in warnings),
        requires=tuple(requires),
        **fields,
    )


def _refuse_build(host: Host) -> NoReturn:
    raise AssertionError("a plan from the cache must not be written")
