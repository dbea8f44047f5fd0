"""`Tree`, through which a patch reads and edits a package, and the state that it collects."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kpatch.api.file_content import BuiltFile, FileContent, decode_text
from kpatch.errors import Drift, Inapplicable
from kpatch.paths import STORE, VLLM, is_patchable, list_files, split_path
from kpatch.result import PatchWarning

if TYPE_CHECKING:
    from kpatch.api.host import Host
    from kpatch.api.nodes import Module
    from kpatch.environment.architectures import Architectures

_PACKAGE_MARKER = b'"""Installed by kpatch. `kpatch revert` removes it."""\n'

_Result = TypeVar("_Result")

FileValue = FileContent | BuiltFile | None
"""The content at a path. None means that the file does not exist."""


class History(NamedTuple):
    """The original content of a file, and the patches that have changed it."""

    original: bytes | None
    """The content of the file before any patch."""
    authors: tuple[tuple[str, bool], ...]
    """Each earlier patch that changed the file: its id, and whether it is built in."""


class PatchOutcome(NamedTuple):
    """The result of one patch's `edit` function. Paths start with the package name."""

    changes: dict[str, FileValue]
    has_existing_edit: bool
    notes: list[str]
    warnings: list[PatchWarning]
    bypassed: dict[str, str]


def is_same_content(left: FileValue, right: FileValue) -> bool:
    if isinstance(left, FileContent) and isinstance(right, FileContent):
        return left.data == right.data
    return left is right


@dataclass
class PatchContext:
    """The planner's callbacks for one patch, and the edits that its trees collect.

    All paths start with the package name.
    """

    lookup_file: Callable[[str], FileValue]
    get_history: Callable[[str], History]
    get_version: Callable[[str], str | None]
    list_paths: Callable[[str], Iterable[str]]
    get_architectures: Callable[[], Architectures]
    find_defining_paths: Callable[[str, str], Iterable[str]]
    modules: dict[str, Module] = field(default_factory=dict)
    changes: dict[str, FileValue] = field(default_factory=dict)
    package_markers: dict[str, FileValue] = field(default_factory=dict)
    """The placeholder `__init__.py` files, which the patch may overwrite with real ones."""
    notes: list[str] = field(default_factory=list)
    warnings: list[PatchWarning] = field(default_factory=list)
    bypassed: dict[str, str] = field(default_factory=dict)
    drift_reasons: list[str] = field(default_factory=list)
    cached_results: dict[str, Any] = field(default_factory=dict)

    def build_outcome(self) -> PatchOutcome:
        """Apply the queued module edits, and return them with all other changes."""
        changes = dict(self.changes)
        has_existing_edit = False
        for path, module in self.modules.items():
            has_existing_edit |= module.document.has_existing_edit
            if module.document.is_edited:
                if path in changes:
                    raise ValueError(
                        f"{path} is both edited as a module and overwritten; use only one of them"
                    )
                changes[path] = self.get_content(path).replace_syntax(module.document.apply_edits())
        return PatchOutcome(changes, has_existing_edit, self.notes, self.warnings, self.bypassed)

    def set_file(self, path: str, value: FileValue) -> None:
        """Record a write to `path`, and reject a second write with different content.

        Reads do not see earlier writes, so a second write would silently discard the first.
        """
        earlier = self.changes.get(path, value)
        if not is_same_content(value, earlier) and earlier is not self.package_markers.get(
            path, value
        ):
            raise ValueError(f"this patch writes two different contents to {path}")
        self.changes[path] = value

    def get_content(self, path: str) -> FileContent:
        content = self.lookup_file(path)
        if not isinstance(content, FileContent):
            raise Drift(f"expected the source file {path}, found none")
        return content


class Tree:
    """The files of one package, by relative path.

    Reads return the files as they were when the patch started. Edits are applied after it returns.
    """

    def __init__(self, context: PatchContext, name: str = VLLM) -> None:
        self.name = name
        """The package's import name."""
        self.version = context.get_version(name) or "unknown"
        """The package version. Use it only in messages: a nightly can have any version."""
        self._context = context

    @property
    def architectures(self) -> Architectures:
        return self._context.get_architectures()

    def find_package(self, name: str) -> Tree | None:
        """Return the tree of another package in the target environment, or None if absent."""
        is_installed = name.isidentifier() and self._context.get_version(name) is not None
        return Tree(self._context, name) if is_installed else None

    def package(self, name: str) -> Tree:
        """Return the tree of the package `name`. Raise Inapplicable if it is not installed."""
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not the import name of a top-level package")
        tree = self.find_package(name)
        if tree is None:
            raise Inapplicable(f"the package {name} is not installed")
        return tree

    def full_path(self, path: str) -> str:
        """Return `path` prefixed with the package name, as messages and diffs show it."""
        if not is_patchable(os.fspath(path)):
            raise ValueError(f"{path!r} is not a path inside {self.name}/ that a patch may use")
        return f"{self.name}/{os.fspath(path)}"

    def paths(self) -> list[str]:
        """Return the path of every file in the package, except bytecode."""
        return sorted(split_path(path)[1] for path in self._context.list_paths(self.name))

    def paths_defining(self, name: str) -> list[str]:
        """Return the Python files that define `name` as a top-level class or function."""
        paths = (split_path(path)[1] for path in self._context.find_defining_paths(self.name, name))
        return sorted(filter(self.exists, paths))

    def history(self, path: str) -> History:
        return self._context.get_history(self.full_path(path))

    def exists(self, path: str) -> bool:
        return self._context.lookup_file(self.full_path(path)) is not None

    def read(self, path: str) -> str:
        """Return the text of `path`, with `\\n` line endings. Raise Drift if it is missing."""
        return decode_text(self.read_bytes(path), self.full_path(path))

    def read_bytes(self, path: str) -> bytes:
        return self._context.get_content(self.full_path(path)).data

    def find_module(self, *paths: str) -> Module | None:
        """Return the first of `paths` that exists as an editable module, or None."""
        from kpatch.api.nodes import Module
        from kpatch.api.parsed_module import ParsedModule

        full_path = next((self.full_path(path) for path in paths if self.exists(path)), None)
        if full_path is None:
            return None
        if full_path not in self._context.modules:
            self._context.modules[full_path] = Module(
                ParsedModule(full_path, self._context.get_content(full_path).syntax)
            )
        return self._context.modules[full_path]

    def module(self, path: str, *fallbacks: str) -> Module:
        """Return the first existing file as an editable module. Raise Drift if none exists."""
        module = self.find_module(path, *fallbacks)
        if module is None:
            names = " or ".join(map(self.full_path, (path, *fallbacks)))
            raise Drift(f"expected the file {names}, found none")
        return module

    def add(self, path: str, content: str | bytes) -> None:
        """Create the file `path`. Raise Drift if it exists with different content."""
        data = content.encode() if isinstance(content, str) else content
        if self.exists(path) and self.read_bytes(path) != data:
            raise Drift(f"expected to create {self.full_path(path)}, found another file there")
        self.write(path, data)

    def write(self, path: str, data: bytes) -> None:
        """Overwrite `path` with `data`. The caller should first check the existing content."""
        if not isinstance(data, bytes):
            raise TypeError(f"write() takes bytes, not {type(data).__name__}")
        full_path = self.full_path(path)
        self._context.set_file(full_path, FileContent(full_path, data))

    def delete(self, path: str) -> None:
        self._context.get_content(self.full_path(path))
        self._context.set_file(self.full_path(path), None)

    def install(self, source: Path, into: str = "") -> None:
        """Copy the file or directory `source` to the importable package `_kpatch/<into>/`."""
        package = STORE
        for part in ("", *Path(into).parts):
            package = f"{package}/{part}".rstrip("/")
            marker = f"{package}/__init__.py"
            if self.full_path(marker) not in self._context.changes:
                marker_content = self.read_bytes(marker) if self.exists(marker) else _PACKAGE_MARKER
                self.write(marker, marker_content)
                full_path = self.full_path(marker)
                self._context.package_markers[full_path] = self._context.changes[full_path]
        if source.is_dir():
            for name in list_files(source):
                self.add(f"{package}/{source.name}/{name}", (source / name).read_bytes())
        else:
            self.add(f"{package}/{source.name}", source.read_bytes())

    def add_built(
        self, path: str, build: Callable[[Host], bytes], *, recipe: str, summary: str
    ) -> None:
        """Create a file that `apply` builds with `build`, and rebuilds when `recipe` changes."""
        if self.exists(path):
            raise Drift(f"expected to build {self.full_path(path)}, found another file there")
        self._context.set_file(self.full_path(path), BuiltFile(build, recipe, summary))

    def bypass(self, *paths: str, why: str) -> None:
        """Declare that the code in `paths` no longer runs. Patches that edit it get a warning."""
        self._context.bypassed.update(dict.fromkeys(map(self.full_path, paths), str(why)))

    def add_drift(self, text: str | Drift) -> None:
        """Mark the patch as `drift` without raising, so that one run reports every mismatch."""
        self._context.drift_reasons.append(str(text))

    def get_cached(self, key: str, compute: Callable[[], _Result]) -> _Result:
        """Return `compute()`, which is called only once for each `key` in this patch."""
        if key not in self._context.cached_results:
            self._context.cached_results[key] = compute()
        result: _Result = self._context.cached_results[key]
        return result

    def note(self, text: str) -> None:
        """Append `text` to the reason that is shown next to the patch's state."""
        self._context.notes.append(str(text))

    def warn(self, text: str, *, when_env: str = "") -> None:
        """Add the warning `text`. With `when_env`, show it only if that variable is enabled."""
        self._context.warnings.append(PatchWarning(str(text), when_env))
