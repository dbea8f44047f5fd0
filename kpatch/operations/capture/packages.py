"""Select the packages to search for edits. Reading an entire environment would take minutes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kpatch.environment.dist_record import parse_rows
from kpatch.errors import KpatchError
from kpatch.paths import VLLM, split_path
from kpatch.store.install import Install

_COMMONLY_PATCHED_PACKAGES = ("aiter", "flashinfer", "transformers", "triton")


def select_packages(
    install: Install, requested: Iterable[str], candidates: Iterable[str]
) -> list[str]:
    """Return vLLM, the patched packages, the `requested` packages and the installed `candidates`.

    Every requested package must be installed.
    """
    requested = list(requested)
    for package in requested:
        if install.environment.find_directory(package) is None:
            raise KpatchError(
                f"There is no package `{package}` in the environment of {install.title}.",
                hint="Pass --package with the import name of the package.",
            )
    candidates = sorted({*_COMMONLY_PATCHED_PACKAGES, *candidates})
    patched_packages = (split_path(path)[0] for path in install.record.files)
    names = dict.fromkeys([VLLM, *patched_packages, *requested, *candidates])
    return [package for package in names if install.environment.find_directory(package) is not None]


def select_edited_packages(install: Install, requested: Iterable[str] = ()) -> list[str]:
    """Return the packages to search for manual edits."""
    return select_packages(
        install, requested, _iter_modified_packages(install.target.package_directory.parent)
    )


def _iter_modified_packages(site: Path) -> Iterator[str]:
    """Yield the packages with a Python file that is newer than the RECORD that lists it."""
    for record in site.glob("*.dist-info/RECORD"):
        install_time_ns = record.stat().st_mtime_ns
        lines = [line for line in record.read_bytes().splitlines(True) if b".py," in line]
        for path in parse_rows(b"".join(lines)):
            try:
                if os.stat(f"{site}/{path}").st_mtime_ns > install_time_ns:
                    yield split_path(path)[0]
            except OSError:
                continue
