"""Locate the files that AITER reads and builds, by the rules of its aiter/jit/core.py."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kpatch.environment.aiter_sources import AITER_META
from kpatch.environment.package import Package

_TEMPLATE_INSTANCE = re.compile(r"(\w+)_[0-9a-f]{32}")
_TEMPLATE_LIBRARY = "lib.so"


def find_source_directory(aiter: Package) -> Path:
    """Return the csrc directory that `aiter` compiles."""
    root = aiter.directory.parent
    is_editable = (aiter.read_file("install_mode") or b"develop").strip() == b"develop"
    candidates = [os.environ.get("AITER_META_DIR"), root if is_editable else None]
    directories = (Path(candidate, "csrc") for candidate in candidates if candidate)
    return next(filter(os.path.isdir, directories), root / AITER_META / "csrc")


def list_configured_caches() -> list[str]:
    """Return the directories that environment variables tell AITER to build in."""
    values = map(os.environ.get, ("AITER_JIT_DIR", "AITER_ROOT_DIR"))
    return [os.path.realpath(value) for value in values if value]


def list_default_caches() -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in ("~/.aiter/jit", "~/.aiter")]


def iter_libraries(directory: Path) -> Iterator[Path]:
    """Yield the modules in `directory`, and the libraries of its template operators."""
    yield from directory.glob("[!.]*.so")
    yield from directory.glob(f"build/*/{_TEMPLATE_LIBRARY}")


def iter_build_directories(directory: Path) -> Iterator[Path]:
    """Yield the directories with the object files and the copied sources of each module."""
    for path in directory.glob("build/*"):
        if path.is_dir() and not _TEMPLATE_INSTANCE.fullmatch(path.name):
            yield path


def find_module_name(path: Path, module_names: Collection[str]) -> str | None:
    """Return the module that the library or build directory at `path` is built from.

    AITER names a variant after its module, as in `module_moe_ck2stages_f8_f8` and `mha_fwd_bf16`.
    """
    if path.name == _TEMPLATE_LIBRARY:
        match = _TEMPLATE_INSTANCE.fullmatch(path.parent.name)
        return match[1] if match else None
    stem = path.name.partition(".")[0]
    matching_names = [
        name
        for name in module_names
        if any(f"{prefix}{stem}_".startswith(f"{name}_") for prefix in ("", "module_"))
    ]
    # The variants of this module are named after an operator, as in `module_aiter_add_float16`.
    default = "module_aiter_operator" if stem.startswith("module_aiter_") else None
    return max(matching_names, key=len, default=default)
