"""Resolve selection options such as --only and --skip to patches, and sort those patches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from kpatch.discovery.catalog import Catalog, build_unknown_patch_error
from kpatch.errors import KpatchError, find_line_number, suggest_name

if TYPE_CHECKING:
    from kpatch.api.patch import Patch


class ResolvedSelection(NamedTuple):
    """A selection with its globs resolved to patch ids."""

    selected: tuple[str, ...]
    skipped: frozenset[str]
    """The patches that are not selected, and are reverted if they are applied."""
    excluded: frozenset[str]
    """The patches that are omitted even if another patch requires them, such as skipped ones."""
    required: frozenset[str]
    mandatory: frozenset[str]
    """The patches that must not be `inapplicable`: those in --require, or named in --only."""


class Selection(NamedTuple):
    """The selection options as the user passed them. Each name is an id or a glob."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    builtin: bool | None = None
    """False omits the built-in patches. None means True, unless the config file disables them."""
    prune: bool = False
    """Whether to revert the applied patches that are not selected."""

    def get_selected_ids(self, catalog: Catalog, applied: Iterable[str] = ()) -> list[str]:
        return list(self.resolve_ids(catalog, applied).selected)

    def resolve_ids(self, catalog: Catalog, applied: Iterable[str] = ()) -> ResolvedSelection:
        """Resolve the options against `catalog` and the ids of the `applied` patches.

        An applied patch can be named even if its file is not available. An exact id takes
        precedence over a glob.
        """
        applied = list(applied)
        known_ids = dict.fromkeys([*catalog.sources, *applied])
        named = {name for name in (*self.only, *self.require) if name in known_ids}
        for patch_id in sorted(named.intersection(self.skip)):
            raise KpatchError(
                f"`{patch_id}` is both selected and skipped.",
                hint="Remove it from --skip, or from --only and --require.",
            )
        built_in = {source.id for source in catalog.sources.values() if source.built_in}
        omitted = built_in - named if self.builtin is False else set()
        if self.prune:
            omitted |= known_ids.keys() - catalog.sources.keys() - named
        skipped = _find_matching_ids(self.skip, known_ids) - named
        required = _find_matching_ids(self.require, known_ids) - skipped - omitted
        selected = (
            _find_matching_ids(self.only, known_ids) | required if self.only else set(known_ids)
        )
        selected -= skipped | omitted
        excluded = skipped if named & built_in else skipped | omitted.difference(applied)
        return ResolvedSelection(
            tuple(patch_id for patch_id in known_ids if patch_id in selected),
            *map(frozenset, (skipped, excluded, required, required | named)),
        )


def matches_any_pattern(patch_id: str, names: Iterable[str]) -> bool:
    return any(name == patch_id or fnmatchcase(patch_id, name) for name in names)


def _find_matching_ids(names: Iterable[str], known_ids: Collection[str]) -> set[str]:
    matches = set()
    for name in names:
        ids = (
            [name]
            if name in known_ids
            else [candidate_id for candidate_id in known_ids if fnmatchcase(candidate_id, name)]
        )
        if not ids:
            raise build_unknown_patch_error(name, known_ids)
        matches.update(ids)
    return matches


def load_ordered_patches(
    catalog: Catalog, ids: Collection[str], excluded: Collection[str] = ()
) -> list[Patch]:
    """Load the patches `ids` in catalog order, but each after its `requires` and `after`.

    Required patches are added to the result, unless they are in `excluded`.
    """
    included = {patch_id for patch_id in ids if patch_id in catalog.sources}
    unvisited = sorted(included)
    while unvisited:
        patch = catalog.load_patch(unvisited.pop())
        _check_referenced_ids(catalog, patch)
        new_requirements = sorted(set(patch.requires).difference(included, excluded))
        unvisited += new_requirements
        included.update(new_requirements)

    def get_predecessors(patch_id: str) -> tuple[str, ...]:
        patch = catalog.load_patch(patch_id)
        return (*patch.requires, *patch.after)

    return list(map(catalog.load_patch, sort_patch_ids(catalog, included, get_predecessors)))


def sort_patch_ids(
    catalog: Catalog, ids: Collection[str], get_predecessors: Callable[[str], Iterable[str]]
) -> list[str]:
    """Sort `ids` in catalog order, but each after its predecessors.

    The predecessors of a module move earlier. A diff moves later instead, because its predecessors
    may have undeclared dependencies on the diffs before them.
    """
    catalog_order = [patch_id for patch_id in catalog.sources if patch_id in ids]
    ranks: dict[str, tuple[int, ...]] = {
        other_id: (index,) for index, other_id in enumerate(catalog_order)
    }
    for patch_id in _sort_topologically(catalog_order, get_predecessors):
        rank = ranks[patch_id]
        latest = max(
            (ranks[other_id] for other_id in get_predecessors(patch_id) if other_id in ranks),
            default=rank,
        )
        if catalog.sources[patch_id].is_diff and latest > rank:
            ranks[patch_id] = latest + rank
    return _sort_topologically(sorted(catalog_order, key=ranks.__getitem__), get_predecessors)


def _sort_topologically(
    ids: Sequence[str], get_predecessors: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return `ids` in their original order, but each after its predecessors in `ids`."""
    id_set = set(ids)
    ordered: dict[str, None] = {}
    # Use an explicit stack, because a chain of diffs can exceed the recursion limit.
    stack: dict[str, Iterator[str]] = {"": iter(ids)}
    while stack:
        current = next(reversed(stack))
        next_id = next((i for i in stack[current] if i in id_set and i not in ordered), None)
        if next_id is None:
            ordered[stack.popitem()[0]] = None
        elif next_id in stack:
            cycle = " -> ".join([*list(stack)[list(stack).index(next_id) :], next_id])
            raise KpatchError(
                f"These patches have a dependency cycle: {cycle}.",
                hint="Remove one AFTER or REQUIRES entry.",
            )
        else:
            stack[next_id] = iter(get_predecessors(next_id))
    return list(filter(None, ordered))


def _check_referenced_ids(catalog: Catalog, patch: Patch) -> None:
    """Raise KpatchError if `patch` refers to an unknown patch id.

    A diff's `After:` is not checked. It may name a deleted patch, or be part of the description.
    """
    for referenced_id in (
        patch.requires if catalog.sources[patch.id].is_diff else patch.requires + patch.after
    ):
        if referenced_id not in catalog.sources:
            raise KpatchError(
                f"{patch.path}:{find_line_number(patch.path, referenced_id)}: there is no patch "
                f"`{referenced_id}`.",
                hint=suggest_name(referenced_id, catalog.sources),
            )
