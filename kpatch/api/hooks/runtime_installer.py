"""Install run-time modules under `vllm/_kpatch/`, keeping their paths relative to the patch."""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kpatch.api.hooks.declared import DECLARATIONS
from kpatch.api.hooks.interface_check import ResolvedSurface, resolve_surface
from kpatch.paths import ENGINE, PATCHES, STORE

if TYPE_CHECKING:
    from kpatch.api.tree import Tree

# The engine modules that built-in run-time code shares. They import only the standard library.
_SHARED_MODULES = ("env_flags", "fingerprint")
_RELATIVE_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class Runtime(NamedTuple):
    """A directory of run-time code. Module names, such as `kimi.runtime`, are relative to it."""

    folder: Path = PATCHES
    package: str = "kpatch.patches"
    """The package name under which kpatch imports the directory, to read its surfaces."""

    def install(self, tree: Tree, name: str) -> None:
        """Install the module `name` and its relative imports. Surface mismatches are drift."""
        tree.install(Path(__file__).with_name("declared.py"))
        for module in self._get_import_closure(tree, name):
            # The hooks of a patch share most modules, so install each one only once.
            key = f"install {self.folder} {module} into {tree.name}"
            tree.get_cached(key, partial(self._install_module, tree, module))

    def _install_module(self, tree: Tree, name: str) -> None:
        path = _get_module_path(self.folder, name)
        source = (self.folder / path).read_bytes()
        for shared in _SHARED_MODULES:
            if (statement := f"from kpatch.{shared} import".encode()) in source:
                tree.install(ENGINE / f"{shared}.py")
                source = source.replace(statement, f"from vllm._kpatch.{shared} import".encode())
        tree.add(f"{STORE}/{path}", source.replace(b"kpatch.api.hooks.", b"vllm._kpatch."))
        qualified_names, mismatches = self._resolve_module_surface(tree, name)
        if qualified_names:
            json_path = f"{STORE}/{path.removesuffix('.py')}.json"
            tree.add(json_path, json.dumps(qualified_names, indent=1) + "\n")
        for mismatch in mismatches:
            tree.add_drift(mismatch)

    def find_mismatches(self, tree: Tree, name: str) -> list[str]:
        """Return the mismatches between this vLLM and the surfaces that `name` imports."""
        return [
            mismatch
            for module in self._get_import_closure(tree, name)
            for mismatch in self._resolve_module_surface(tree, module).mismatches
        ]

    def _resolve_module_surface(self, tree: Tree, name: str) -> ResolvedSurface:
        if not any(part.lstrip("_") == "surface" for part in name.split(".")):
            return ResolvedSurface({}, [])
        surface = importlib.import_module(f"{self.package}.{name}").__name__
        return tree.get_cached(surface, lambda: resolve_surface(tree, DECLARATIONS[surface]))

    def _get_import_closure(self, tree: Tree, name: str) -> list[str]:
        """Return `name`, its parent packages, and all modules that they import transitively."""
        imports: dict[str, tuple[str, ...] | None] = tree.get_cached(f"imports {self.folder}", dict)
        visited: set[str] = set()
        pending = [name]
        while pending:
            if (name := pending.pop()) and name not in visited:
                visited.add(name)
                if name not in imports:
                    imports[name] = _get_module_imports(self.folder, name)
                pending += [name.rpartition(".")[0], *(imports[name] or ())]
        return sorted(module for module in visited if imports[module] is not None)


def get_import_path(name: str) -> str:
    """Return the name under which vLLM imports the installed run-time module `name`."""
    return f"vllm.{STORE}.{name}"


def _get_module_imports(root: Path, name: str) -> tuple[str, ...] | None:
    """Return the modules that `name` imports, or None for a namespace package (no file)."""
    path = _get_module_path(root, name)
    if path.endswith("__init__.py") and not (root / path).exists():
        return None
    return _get_cached_imports(root, path, (root / path).read_bytes())


@cache
def _get_cached_imports(root: Path, path: str, source: bytes) -> tuple[str, ...]:
    return tuple(_parse_imports(root, path, importlib.util.decode_source(source)))


def _parse_imports(root: Path, path: str, source: str) -> Iterator[str]:
    package_parts = path.split("/")[:-1]
    for dots, module, members in _RELATIVE_IMPORT.findall(source):
        origin = [
            *package_parts[: len(package_parts) + 1 - len(dots)],
            *filter(None, module.split(".")),
        ]
        yield ".".join(origin)
        for member in re.findall(r"(\w+)(?: as \w+)?", members.partition("#")[0]):
            if (root / _get_module_path(root, name := ".".join([*origin, member]))).is_file():
                yield name


def _get_module_path(root: Path, name: str) -> str:
    path = name.replace(".", "/")
    return f"{path}/__init__.py" if (root / path).is_dir() else f"{path}.py"
