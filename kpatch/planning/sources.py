"""The unpatched files that the planner reads, and an index of the names that they define."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from kpatch.paths import VLLM, split_path

_DEFINITION = re.compile(rb"\n(?:class|def|async def) (\w+)")


class Sources(Protocol):
    """Read access to the unpatched packages. Paths start with the package name."""

    def read_original(self, path: str) -> bytes | None: ...

    def get_version(self, package: str) -> str | None:
        """Return the version of `package`, or None if it is not installed."""

    def list_paths(self, package: str) -> Iterable[str]: ...


class InMemorySources(NamedTuple):
    """A `Sources` implementation that reads from a dictionary."""

    files: Mapping[str, bytes]
    version: str = "unknown"

    def read_original(self, path: str) -> bytes | None:
        return self.files.get(path)

    def get_version(self, package: str) -> str | None:
        return self.version if package == VLLM or self.list_paths(package) else None

    def list_paths(self, package: str) -> list[str]:
        return [path for path in self.files if split_path(path)[0] == package]


class NameIndex:
    """An index of the top-level classes and functions in the original files.

    Indexed files are not added to `Plan.consulted`, because `status` would then hash every file.
    """

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._packages: dict[str, dict[bytes, set[str]]] = {}

    def find_defining_paths(self, package: str, name: str) -> set[str]:
        if package not in self._packages:
            index = self._packages[package] = defaultdict(set)
            for path in self._sources.list_paths(package):
                if path.endswith(".py"):
                    for defined_name in _DEFINITION.findall(
                        b"\n" + (self._sources.read_original(path) or b"")
                    ):
                        index[defined_name].add(path)
        return self._packages[package][name.encode()]
