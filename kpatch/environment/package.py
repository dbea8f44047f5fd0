"""Read an installed package's files, version and RECORDs, without importing it."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path

from kpatch.environment.dist_record import DistRecord, parse_dist_info_name
from kpatch.paths import VLLM

_VERSION = re.compile(r"""^__version__\b[^\n'"]*=\s*['"]([^\s'"]+)['"]""", re.MULTILINE)


class Package:
    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory

    @property
    def display_name(self) -> str:
        return get_display_name(self.name)

    def read_file(self, relative_path: str) -> bytes | None:
        try:
            with open(f"{self.directory}/{relative_path}", "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    @cached_property
    def version(self) -> str:
        if self.name == VLLM:
            names = [
                directory.name
                for directory in self._select_newest(self._list_dist_infos(f"{VLLM}-"))
            ]
        else:
            names = [dist_record.path.parent.name for dist_record in self.dist_records]
        declared, installed = (
            self._declared_version,
            parse_dist_info_name(names[0])[1] if names else "",
        )
        # Only the distribution's name carries a suffix such as +rocm720 in some builds.
        has_local_suffix = installed.startswith(f"{declared}+")
        return installed if has_local_suffix else declared or installed or "unknown"

    @cached_property
    def dist_records(self) -> tuple[DistRecord, ...]:
        """The RECORDs that list this package, the main one first. An editable install has none."""
        # Distribution names can differ from the package: amd_aiter provides aiter, and two
        # distributions provide fla.
        return self.find_dist_records(f"{VLLM}-" if self.name == VLLM else "")

    def find_dist_record(self, path: str) -> DistRecord | None:
        """Return the RECORD that lists `path`, or the one that will list it if the file is new."""
        main_record, *other_records = self.dist_records or (None,)
        return next(
            (record for record in other_records if record and record.find_row(path)), main_record
        )

    def find_dist_records(self, prefix: str) -> tuple[DistRecord, ...]:
        """Return the RECORDs that list this package, of distributions named with `prefix`."""
        path_prefix = f"{self.name}/".encode()
        records = {}
        for directory in self._list_dist_infos(prefix):
            try:
                data = (directory / "RECORD").read_bytes()
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            if data.startswith(path_prefix) or b"\n" + path_prefix in data:
                records[directory] = DistRecord(directory / "RECORD", data)
        current = [records[directory] for directory in self._select_newest(list(records))]
        return tuple(
            sorted(current, key=lambda record: not record.find_row(f"{self.name}/__init__.py"))
        )

    @cached_property
    def _declared_version(self) -> str:
        for name in ("_version.py",) if self.name == VLLM else ("_version.py", "__init__.py"):
            if match := _VERSION.search((self.read_file(name) or b"").decode(errors="replace")):
                return match[1]
        return ""

    def _list_dist_infos(self, prefix: str) -> list[Path]:
        names = sorted(os.listdir(self.directory.parent))
        matching_names = (
            name for name in names if name.startswith(prefix) and name.endswith(".dist-info")
        )
        return [self.directory.parent / name for name in matching_names]

    def _select_newest(self, dist_infos: list[Path]) -> list[Path]:
        """Return the newest .dist-info of each distribution.

        Overwriting an install leaves old ones.
        """

        def get_sort_key(directory: Path) -> tuple[bool, float]:
            version = parse_dist_info_name(directory.name)[1]
            is_declared = self._declared_version in (version, version.partition("+")[0])
            return is_declared, os.path.getmtime(directory)

        by_name: dict[str, list[Path]] = {}
        for directory in dist_infos:
            by_name.setdefault(parse_dist_info_name(directory.name)[0].lower(), []).append(
                directory
            )
        return [max(directories, key=get_sort_key) for directories in by_name.values()]


def get_display_name(package: str) -> str:
    """Return the name of `package` as it is written in messages."""
    return "vLLM" if package == VLLM else package
