"""Find manual edits by comparing files with kpatch's record, or else with the package's RECORD."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from kpatch.environment.dist_record import parse_rows
from kpatch.environment.package import Package
from kpatch.paths import is_compiled, is_patchable, scan_files, split_path
from kpatch.store.install import Install

EditKind = Literal["changed", "added", "deleted"]

# Backup and swap files that editors, `patch` and `sed -i.bak` create.
_BACKUP_FILE = re.compile(r"(~|\.(orig|rej|bak)|/\.[^/]*\.sw[a-p]|/#[^/]*#|/\.#[^/]*)$")
_AITER_BUILD_DIRECTORY = "aiter/jit/build/"


def find_changed_files(install: Install, packages: Iterable[str] = ()) -> dict[str, EditKind]:
    """Return the manually edited files of vLLM, the patched packages and `packages`.

    Bytecode and libraries are ignored. In a package without a RECORD, only patched files are
    compared.
    """
    edits: dict[str, EditKind] = {}
    for name in dict.fromkeys([*install.replicas.patched_packages, *packages]):
        package = install.environment.find_package(name)
        if package and package.dist_records:
            edits.update(_compare_with_dist_records(install, package))
    for path in install.get_paths_by_condition("edited"):
        was_absent = install.record.files[path].written is None
        is_absent = install.current_contents[path] is None
        edits[path] = "deleted" if is_absent else "added" if was_absent else "changed"
    return dict(sorted(edits.items()))


def _compare_with_dist_records(
    install: Install, package: Package
) -> Iterator[tuple[str, EditKind]]:
    prefix = f"{package.name}/"
    # A plugin's distribution can install files into another distribution's package.
    dist_records = [*package.find_dist_records("")[::-1], *package.dist_records[::-1]]
    rows = {
        path: row
        for dist_record in dist_records
        for path, row in parse_rows(dist_record.data).items()
    }
    on_disk = dict(scan_files(package.directory, prefix))
    for path in {*on_disk, *(path for path in rows if path.startswith(prefix))}:
        is_built = is_compiled(path) or path.startswith(_AITER_BUILD_DIRECTORY)
        if install.is_patched(path) or is_built or not is_patchable(split_path(path)[1]):
            continue
        data = (
            Path(on_disk[path]).read_bytes()
            if path in on_disk and on_disk[path].is_file()
            else None
        )
        # The file was restored manually, so RECORD may still have the patched hash.
        if path in install.record.files:
            if not install.classifier.is_as_shipped(path, data):
                yield path, "deleted" if data is None else "changed"
        elif path not in rows:
            if data is not None and not _BACKUP_FILE.search(path):
                yield path, "added"
        elif rows[path].digest and (data is None or not rows[path].matches_content(data)):
            yield path, "deleted" if data is None else "changed"
