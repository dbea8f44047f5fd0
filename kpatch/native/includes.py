"""vLLM's `csrc/` with the diffs applied, and the include graph of its files."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

from kpatch.native.cpp import CppFile

SOURCE_ROOT = "csrc/"
UNIT_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c", ".hip")
# vLLM's CMake downloads the projects that contain these headers.
_DOWNLOADED_HEADER = re.compile(r'[<"]((?:cutlass|cute|deep_gemm)/[^>"]+|flash_kda\.h)')
_INCLUDE = re.compile(r'#[ \t]*include\b[ \t]*(?:[<"]([^>"\n]+)|[A-Z_]{2}\w*[ \t]*(?:\(|$))', re.M)


class SourceTree:
    """The `files`, by repository path, after applying `changes`.

    `forced_includes` has, for some units, the files that the compiler's arguments include.
    """

    def __init__(
        self,
        files: Mapping[str, bytes],
        changes: Mapping[str, bytes | None],
        forced_includes: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.contents = {
            path: content for path, content in {**files, **changes}.items() if content is not None
        }
        self._changed_paths = set(changes)
        self._forced_includes = forced_includes or {}
        self._files: dict[str, CppFile] = {}
        self._includes: dict[str, set[str]] = {}
        self._closures: dict[str, frozenset[str]] = {}
        # Deleted files stay in the graph, so that the files which still include them are found.
        self._paths_by_name: dict[str, list[str]] = {}
        for path in {*files, *changes}:
            self._paths_by_name.setdefault(posixpath.basename(path), []).append(path)

    def __getitem__(self, path: str) -> CppFile:
        if path not in self._files:
            self._files[path] = CppFile(self.contents.get(path, b""))
        return self._files[path]

    def __contains__(self, path: str) -> bool:
        return path in self.contents

    def get_closure(self, path: str) -> frozenset[str]:
        """Return `path` and every file that it may include, directly or indirectly."""
        if path not in self._closures:
            closure, pending = {path}, [path]
            while pending:
                included = self._get_includes(pending.pop()) - closure
                closure |= included
                pending += included
            self._closures[path] = frozenset(closure)
        return self._closures[path]

    def find_includers(self, units: Iterable[str], paths: Iterable[str]) -> list[str]:
        """Return the `units` that are one of `paths`, or that may include one."""
        path_set = set(paths)
        return sorted(unit for unit in units if not path_set.isdisjoint(self.get_closure(unit)))

    def find_downloaded_header(self, unit: str) -> str | None:
        """Return a header outside vLLM's sources that `unit` includes on every platform."""
        visited, pending = {unit}, [unit]
        while pending:
            path = pending.pop()
            file = self[path]
            for directive in file.directives:
                if directive.keyword != "include" or file.get_conditions(directive.start):
                    continue
                included = self._resolve_include(path, directive.argument[1:-1])
                if not included and (match := _DOWNLOADED_HEADER.match(directive.argument)):
                    return match[1]
                pending += sorted(included - visited)
                visited |= included
        return None

    def _get_includes(self, path: str) -> set[str]:
        if path not in self._includes:
            included = set(self._forced_includes.get(path, ()))
            for name in _INCLUDE.findall(self[path].text):
                # `#include MACRO` may name any file.
                included |= self._resolve_include(path, name) if name else self._changed_paths
            self._includes[path] = included
        return self._includes[path]

    def _resolve_include(self, path: str, name: str) -> set[str]:
        """Return the files that `#include "name"` in `path` may refer to."""
        candidates = self._paths_by_name.get(posixpath.basename(name), [])
        if not candidates:
            return set()
        for directory in (posixpath.dirname(path), SOURCE_ROOT):
            resolved = posixpath.normpath(posixpath.join(directory, name))
            if resolved in candidates:
                return {resolved}
        # CMake adds include directories for some units.
        suffix = "/" + posixpath.normpath(name).replace("../", "")
        return {candidate for candidate in candidates if candidate.endswith(suffix)}
