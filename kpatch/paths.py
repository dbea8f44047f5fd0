"""Paths in kpatch's package, the user's cache and a patched `vllm/`, and file hash helpers."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

ENGINE = Path(__file__).parent
# In an editable install, patches/ and kernels/ are siblings of the package, not inside it.
_DATA_ROOT = ENGINE if (ENGINE / "patches").is_dir() else ENGINE.parent
PATCHES = _DATA_ROOT / "patches"
KERNELS = _DATA_ROOT / "kernels"

VLLM = "vllm"
CSRC = "csrc"
"""The directory of vLLM's native sources. Wheels omit it, and planning treats it as a package."""

# These paths are relative to a package. Other modules use full paths, which start with the package
# name.
STORE = "_kpatch"
RECORD = f"{STORE}/record.json"
ORIGINALS = f"{STORE}/originals"
STAGED_SUFFIX = ".kpatch-new"
# A sibling directory of vllm/ that exists while `capture --run` is running.
SNAPSHOT = ".kpatch-run"

_COMPILED_FILE = re.compile(r"\.(so(\.\d+)*|a|cubin|hsaco|co)$|/vllm-rs$")


def get_cache_directory() -> Path:
    if configured := os.environ.get("KPATCH_CACHE"):
        return Path(configured).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kpatch"


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_optional_sha256(data: bytes | None) -> str | None:
    return None if data is None else compute_sha256(data)


def compute_git_hash(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def split_path(path: str) -> tuple[str, str]:
    """Split a full path into the package name and the path relative to that package."""
    package, _, relative_path = path.partition("/")
    return package, relative_path


def is_native_path(path: str) -> bool:
    """Return whether the full `path` is one of vLLM's C++, CUDA or HIP sources."""
    return path.startswith(f"{CSRC}/")


def is_patchable(path: str) -> bool:
    """Return whether the relative `path` is inside its package and is not kpatch's metadata."""
    return (
        not {"", ".", "..", "__pycache__"}.intersection(path.split("/"))
        and "\\" not in path
        and path.isprintable()
        and path not in (STORE, RECORD, ORIGINALS)
        and not path.startswith((f"{ORIGINALS}/", f"{RECORD}/"))
        and not path.endswith(STAGED_SUFFIX)
    )


def list_files(directory: Path, excluded: tuple[str, ...] = ()) -> list[str]:
    """Return the sorted relative paths of the files in `directory`, recursively.

    Hidden files, `__pycache__` and the subdirectories in `excluded` are skipped.
    """
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        prefix = f"{parent}/"[len(str(directory)) + 1 :]
        visible = (name for name in subdirectories if name != "__pycache__" and name[0] != ".")
        subdirectories[:] = [name for name in visible if prefix + name not in excluded]
        paths += [prefix + name for name in names if name[0] != "."]
    return sorted(paths)


def is_compiled(path: str) -> bool:
    """Return whether `path` is a compiled binary.

    These dominate a wheel's size, and no patch can edit them.
    """
    return _COMPILED_FILE.search(path) is not None


def scan_files(directory: Path | str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield `prefix` plus the relative path, and the entry, of each file except bytecode."""
    with os.scandir(directory) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            if not entry.name.endswith(".pyc"):
                yield prefix + entry.name, entry
        elif entry.name != "__pycache__":
            yield from scan_files(entry.path, f"{prefix}{entry.name}/")
