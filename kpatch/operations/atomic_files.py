"""Atomic file operations for patch directories: an interruption leaves the old or the new file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from kpatch.discovery.catalog import Catalog
from kpatch.errors import KpatchError

_MAX_NAME_BYTES = 200


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, then rename that file to `path`.

    A symlink is followed and not replaced. An existing file keeps its mode and owner.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is hidden, so that a leftover temporary file is never loaded as a patch.
    temporary_path = path.with_name(f".{path.name}.saving")
    try:
        with open(temporary_path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            with suppress(PermissionError):
                os.chown(temporary_path, path.stat().st_uid, path.stat().st_gid)
            shutil.copymode(path, temporary_path)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_atomically(path: Path, content: bytes) -> None:
    """Write a new file atomically, or raise KpatchError if `path` exists."""
    if os.path.lexists(path):
        raise KpatchError(
            f"{path} already exists.", hint="It was not modified. Choose another name."
        )
    write_atomically(path, content)


def validate_patch_name(name: str) -> None:
    """Reject a `name` that would not be loaded as a patch, or that is invalid in a diff header."""
    has_valid_characters = name[:1].isalnum() and all(
        character.isalnum() or character in "._+-" for character in name
    )
    if not has_valid_characters or len(name.encode()) > _MAX_NAME_BYTES:
        raise KpatchError(
            f"`{name}` is not a valid patch name.",
            hint="Use only letters, digits, `.`, `_`, `+` and `-`, start with a letter or digit, "
            f"and use at most {_MAX_NAME_BYTES} bytes.",
        )


def build_duplicate_name_error(name: str, catalog: Catalog) -> KpatchError:
    source = catalog.sources.get(name)
    candidates = (f"{name}-{number}" for number in count(2))
    unused_name = next(candidate for candidate in candidates if candidate not in catalog.sources)
    return KpatchError(
        f"A patch named `{name}` already exists" + (f": {source.path}." if source else "."),
        hint=f"Nothing was changed. Choose another name, such as `{unused_name}`.",
    )


def disable_patch_file(path: Path) -> Path:
    """Rename `path` to an unused name that starts with `_`, so that it is no longer loaded."""
    disabled_path = path.with_name(f"_{path.name}")
    while os.path.lexists(disabled_path):
        disabled_path = disabled_path.with_name(f"_{disabled_path.name}")
    return path.rename(disabled_path)


@contextmanager
def remove_on_error(path: Path) -> Iterator[bool]:
    """Yield whether `path` is new. If it is, remove it and its new directories on an exception."""
    is_new = not os.path.lexists(path)
    new_directories = [directory for directory in path.parents if not directory.exists()]
    try:
        yield is_new
    except BaseException:
        if is_new:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                for directory in new_directories:
                    directory.rmdir()
        raise
