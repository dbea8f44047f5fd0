"""The data classes for a loaded patch of any kind, and for its checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kpatch.api.hooks.hook import Hook
    from kpatch.api.host import Host
    from kpatch.api.tree import Tree


@dataclass(frozen=True)
class Check:
    """A script whose `check(**arguments) -> str` is run by `verify` in the target's interpreter."""

    name: str
    script: Path
    prepare: Callable[[Host], Mapping[str, object]] | None = None
    """A function that runs first, in kpatch's process, and returns the arguments as JSON values."""
    optional: bool = False
    """If True, the script may raise `unittest.SkipTest` without failing `verify`."""


@dataclass(frozen=True)
class Patch:
    """A module, diff or replacement, loaded as an `edit` function with its metadata."""

    id: str
    path: Path
    edit: Callable[[Tree], None]
    why: str = ""
    edits: str = ""
    upstream: str = ""
    remove_when: str = ""
    requires: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    built_in: bool = False
    hooks: tuple[Hook, ...] = ()
    ask_server: Callable[..., Iterable[Any]] | None = None
    """Runs the `verify --url` checks, given the endpoint, the model and a progress callback."""
    replay: Path | None = None
    """The script that `kpatch replay` uses to serve each recorded response."""
    validate_calls: Callable[..., Sequence[str]] | None = None
    """Classifies the tool calls of `verify --requests` as the server's counter does."""
    replaced_ops: tuple[str, ...] = ()
    """The names of the torch ops whose calls this patch passes to its own kernels."""
    edit_without_csrc: Callable[[Tree], None] | None = None
    """For a partial diff, the edit to use if its part for csrc/ cannot take effect."""
