"""Decide whether the record can replace a new plan, so that no patch needs to be loaded."""

from __future__ import annotations

from collections.abc import Collection

from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import sort_patch_ids
from kpatch.environment.architectures import Architectures
from kpatch.paths import compute_optional_sha256
from kpatch.store.install import Install
from kpatch.store.record import Record


def is_record_current(
    install: Install,
    catalog: Catalog,
    architectures: Architectures,
    requested_ids: set[str],
    excluded: Collection[str],
) -> bool:
    """Return whether a new plan would reproduce the record and change no file."""
    record = install.record
    return (
        _has_same_patches(record, catalog, requested_ids, excluded)
        and not (install.is_interrupted or install.is_stale)
        and all(condition == "intact" for condition in install.conditions.values())
        and all(
            compute_optional_sha256(install.read_original(path)) == recorded
            for path, recorded in record.consulted.items()
        )
        and (
            not record.architectures
            or record.architectures == install.resolve_architectures(architectures)
        )
        and all(install.get_version(name) == recorded for name, recorded in record.packages.items())
        and install.replicas.is_consistent
    )


def _has_same_patches(
    record: Record, catalog: Catalog, requested_ids: set[str], excluded: Collection[str]
) -> bool:
    """Return whether `record` has the same patches, digests, requirements and order."""
    if not requested_ids or not requested_ids <= record.patches.keys():
        return False
    included_ids = set(requested_ids)
    for result in reversed(list(record.patches.values())):
        for required_id in result.requires if result.id in included_ids else ():
            if (required_id in excluded) == (required_id in record.patches):
                return False
            included_ids.update({required_id}.difference(excluded))
    available_ids = included_ids.intersection(catalog.sources)
    user_ids = {patch_id for patch_id in available_ids if not catalog.sources[patch_id].built_in}
    return (
        included_ids.issuperset(record.applied_ids)
        and all(
            catalog.is_self_contained(i) and catalog.compute_digest(i) == record.digests[i]
            for i in available_ids
        )
        and sort_patch_ids(catalog, user_ids, lambda patch_id: record.patches[patch_id].requires)
        == [patch_id for patch_id in record.patches if patch_id in user_ids]
    )


def find_renamed_diffs(record: Record, catalog: Catalog) -> dict[str, str]:
    """Map the old id of each renamed diff to its new id, by comparing digests.

    `compare_plan` detects other renames by comparing the output of the patches.
    """
    missing_by_digest = {
        record.digests[patch_id]: patch_id
        for patch_id in record.applied_ids
        if patch_id not in catalog.sources
    }
    applied = set(record.applied_ids)
    return {
        missing_by_digest.pop(digest): source.id
        for source in catalog.sources.values()
        if missing_by_digest and source.is_diff and source.id not in applied
        if (digest := catalog.compute_digest(source.id)) in missing_by_digest
    }
