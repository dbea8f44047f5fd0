"""The result types of a rebase."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from kpatch.planning.native_sources import NativeSources

RebaseStatus = Literal["unchanged", "refreshed", "upstream", "conflict", "waiting"]
UNRESOLVED_STATUSES = ("conflict", "waiting")


class Release(NamedTuple):
    name: str
    """A version or an absolute path, which identifies the same release in a later run."""
    version: str
    sources: NativeSources


class Conflict(NamedTuple):
    path: str
    file: Path
    """The conflict file for the user to edit."""
    problem: str
    upstream: str
    """The upstream changes to the conflicting lines, formatted as hunks."""


@dataclass(frozen=True)
class RebasedPatch:
    id: str
    path: Path
    status: RebaseStatus
    reason: str = ""
    conflicts: tuple[Conflict, ...] = ()

    @property
    def is_resolved(self) -> bool:
        return self.status not in UNRESOLVED_STATUSES


@dataclass(frozen=True)
class RebaseResult:
    old: Release
    new: Release
    patches: tuple[RebasedPatch, ...]
    to_resolve: tuple[str, ...]
    """The ids of the diffs whose conflict files the user must edit."""
    is_in_progress: bool
    warnings: tuple[str, ...]


class AbortResult(NamedTuple):
    restored: tuple[Path, ...]
    skipped: tuple[Path, ...]
    """The diffs that were not restored, because the user changed them during the rebase."""
