"""Warn about edited sources that are already compiled, so that the edit has no effect."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cache

from kpatch.environment.aiter_sources import AITER_META
from kpatch.environment.package import Package
from kpatch.errors import format_truncated_list
from kpatch.paths import STORE, split_path

_NATIVE_SOURCES = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".pyx", ".s"),
    *(".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".pxd", ".cu.jinja", ".cpp.jinja"),
)
_LIBRARIES = (".so", ".cubin", ".hsaco", ".co")
# The variables that set the cache directory of packages that compile just in time.
_CACHE_VARIABLES = {"aiter": "AITER_JIT_DIR", "flashinfer": "FLASHINFER_WORKSPACE_BASE"}


def is_native_source(path: str) -> bool:
    return path.lower().endswith(_NATIVE_SOURCES)


def iter_compiled_warnings(package: Package, paths: Iterable[str]) -> Iterator[str]:
    """Yield a warning for the edited `paths` that a compiled library of `package` overrides."""
    list_directory = cache(_list_directory)
    native_paths = []
    for path in paths:
        relative_path = split_path(path)[1]
        if is_native_source(path):
            native_paths.append(path)
        elif relative_path.endswith(".py") and not relative_path.startswith(f"{STORE}/"):
            directory, name = os.path.split(f"{package.directory}/{relative_path}")
            for sibling in list_directory(directory):
                if sibling.startswith(name[:-2]) and sibling.endswith(".so"):
                    yield (
                        f"{path} is compiled already: Python imports {directory}/{sibling} "
                        "instead, so the edit has no effect until that library is rebuilt or "
                        "removed."
                    )
    # `apply` removes the modules that are built from aiter_meta.
    if (
        native_paths
        and package.name != AITER_META
        and (libraries := list(_iter_libraries(package)))
    ):
        stems = {_get_stem(path) for path in native_paths}
        library = next((path for path in libraries if _get_stem(path) in stems), None)
        example = f", such as {library}" if library else ""
        yield (
            f"{package.display_name} has compiled code already{example}. The edit to "
            f"{format_truncated_list(native_paths, 1)} has no effect on it: rebuild or remove the "
            "libraries that were built from that source."
        )


def _get_stem(path: str) -> str:
    """Return the part of the file name that a library shares with its source."""
    return os.path.basename(path).partition(".")[0].removeprefix("module_").removeprefix("lib")


def _iter_libraries(package: Package) -> Iterator[str]:
    """Yield the libraries in `package`, related packages (flashinfer_cubin) and its caches."""
    family, site_directory = package.name.partition("_")[0], package.directory.parent
    related_directories = [
        f"{site_directory}/{name}"
        for name in _list_directory(str(site_directory))
        if name.partition("_")[0] == family
    ]
    caches = [os.path.expanduser(f"~/{prefix}{family}") for prefix in (".", ".cache/")]
    configured_cache = os.environ.get(_CACHE_VARIABLES.get(family, ""), "")
    for root in dict.fromkeys(
        [str(package.directory), *related_directories, *caches, configured_cache]
    ):
        for parent, directories, names in os.walk(root):
            directories[:] = sorted(set(directories) - {STORE, "__pycache__"})
            yield from (f"{parent}/{name}" for name in sorted(names) if name.endswith(_LIBRARIES))


def _list_directory(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
