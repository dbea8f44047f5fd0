"""Read the files of an install as they were before any patch."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kpatch.environment.package_finder import Environment
from kpatch.paths import (
    ORIGINALS,
    STAGED_SUFFIX,
    STORE,
    compute_optional_sha256,
    list_files,
    split_path,
)
from kpatch.store.record import FileEntry, build_corruption_error


class Originals:
    """The unpatched packages. `known` has the originals of recorded and adopted files, by path."""

    def __init__(self, environment: Environment, known: Mapping[str, bytes | None]) -> None:
        self._environment = environment
        self._known = known

    def list_files(self, package: str) -> list[str]:
        """Return the full paths of the files that `package` has before any patch."""
        names = list_files(self._environment.get_package(package).directory, excluded=(STORE,))
        paths = {f"{package}/{name}" for name in names if not name.endswith(STAGED_SUFFIX)}
        paths.update(path for path in self._known if split_path(path)[0] == package)
        return [path for path in paths if self._known.get(path, b"") is not None]

    def read_file(self, path: str) -> bytes | None:
        """Return the file's content before any patch, or None if it did not exist."""
        if path in self._known:
            return self._known[path]
        environment = self._environment
        package, relative_path = split_path(path)
        if relative_path.startswith(f"{STORE}/") or not environment.find_package(package):
            return None
        data = (
            None
            if os.path.isdir(environment.get_absolute_path(path))
            else environment.read_file(path)
        )
        if data is not None and f"from {package}.{STORE}".encode() in data:
            raise build_corruption_error(
                f"{path} was patched by kpatch, but no record of that exists", package
            )
        return data


def read_recorded_original(
    environment: Environment, path: str, entry: FileEntry, data: bytes | None, *, is_patched: bool
) -> bytes | None:
    """Return the original of a recorded file whose current content is `data`."""
    package, relative_path = split_path(path)
    if entry.original is None and (is_patched or relative_path.startswith(f"{STORE}/")):
        return None
    if not is_patched:
        return data
    saved_path = f"{package}/{ORIGINALS}/{entry.original}"
    saved = environment.read_file(saved_path)
    if compute_optional_sha256(saved) != entry.original:
        state = "missing" if saved is None else "damaged"
        raise build_corruption_error(
            f"{saved_path}, the saved original of {path}, is {state}", package
        )
    return saved
