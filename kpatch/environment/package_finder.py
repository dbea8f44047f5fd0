"""Find packages in vLLM's environment as its interpreter would, without running any code."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from kpatch.environment.dist_record import DistRecord
from kpatch.environment.package import Package
from kpatch.environment.target import Target
from kpatch.paths import CSRC, STORE, VLLM, split_path

# The import hook that hatchling and pdm-backend write with the `editables` library.
_EDITABLES_HOOK = re.compile(r"(?m)^F\.map_module\('(\w+)', '([^']+)/__init__\.py'\)")


class Environment:
    """The installed packages that the target's interpreter can import."""

    def __init__(self, target: Target) -> None:
        self.vllm = Package(VLLM, target.package_directory)
        self._packages: dict[str, Package | None] = {VLLM: self.vllm}
        self._candidate_paths: dict[str, list[str]] = {}
        for directory in dict.fromkeys([*target.search_path, str(target.package_directory.parent)]):
            self._index_directory(directory, is_site=True)

    def find_package(self, name: str) -> Package | None:
        """Return the top-level package `name`, or None. The standard library is excluded."""
        if name == CSRC:  # A checkout's directory must not pass for vLLM's native sources.
            return None
        if name not in self._packages:
            locations = (
                [] if name in sys.stdlib_module_names else self._candidate_paths.get(name, [])
            )
            packages = [
                Package(name, Path(location)) for location in locations if os.path.isdir(location)
            ]
            regular_packages = (
                package for package in packages if os.path.isfile(package.directory / "__init__.py")
            )
            namespace_packages = (package for package in packages if package.dist_records)
            self._packages[name] = next(regular_packages, None) or next(namespace_packages, None)
        return self._packages[name]

    def list_packages_with_store(self) -> list[Package]:
        """Return the packages that have a `_kpatch` directory, vLLM first.

        Those of other packages remain when vLLM is reinstalled.
        """
        names = [
            name
            for name, locations in self._candidate_paths.items()
            if any(os.access(f"{location}/{STORE}", os.F_OK) for location in locations)
        ]
        packages = map(self.find_package, dict.fromkeys([VLLM, *sorted(names)]))
        return [
            package for package in packages if package and os.path.isdir(package.directory / STORE)
        ]

    def list_import_roots(self) -> list[Path]:
        """Return the directories that contain packages, except the standard library's."""
        locations = (location for paths in self._candidate_paths.values() for location in paths)
        roots = dict.fromkeys(map(os.path.dirname, locations))
        return [Path(root) for root in roots if not os.path.exists(f"{root}/os.py")]

    def is_in_package(self, path: Path) -> bool:
        """Return whether the resolved `path` is inside an installed package."""
        return any(
            (directory := self.find_directory(parent.name)) and directory.resolve() == parent
            for parent in path.parents
        )

    def get_package(self, name: str) -> Package:
        """Return the package `name`, which must be installed."""
        package = self.find_package(name)
        assert package is not None, name
        return package

    def find_directory(self, package: str) -> Path | None:
        installed = self.find_package(package)
        return installed.directory if installed else None

    def get_distribution(self, package: str) -> tuple[str, str]:
        """Return the distribution name and version of `package`, as a package index knows them."""
        installed = self.get_package(package)
        return (
            installed.dist_records[0].distribution
            if installed.dist_records
            else (package, installed.version)
        )

    def find_dist_record_path(self, package: str) -> Path | None:
        return next(
            (dist_record.path for dist_record in self.get_package(package).dist_records), None
        )

    def get_absolute_path(self, path: str) -> Path:
        package, relative_path = split_path(path)
        return self.get_package(package).directory / relative_path

    def read_file(self, path: str) -> bytes | None:
        """Return the current content of the file at `path`, or None if it does not exist."""
        name, relative_path = split_path(path)
        package = self.find_package(name)
        return package.read_file(relative_path) if package else None

    def find_dist_record(self, path: str) -> DistRecord | None:
        package = self.find_package(split_path(path)[0])
        return package.find_dist_record(path) if package else None

    def get_version(self, package: str) -> str | None:
        installed = self.find_package(package)
        return installed.version if installed else None

    def _index_directory(self, directory: str, *, is_site: bool) -> None:
        try:
            names = sorted(os.listdir(directory))
        except OSError:
            return
        for name in filter(str.isidentifier, names):
            self._candidate_paths.setdefault(name, []).append(f"{directory}/{name}")
        # An editable install is a directory in a .pth file, or an entry in an import hook. With an
        # .egg-link file, the directory is in easy-install.pth.
        for name in names if is_site else ():
            if name.endswith(".pth"):
                for line in _read_text(f"{directory}/{name}").splitlines():
                    if line.strip() and not line.startswith(("#", "import ", "import\t")):
                        self._index_directory(
                            os.path.abspath(os.path.join(directory, line)), is_site=False
                        )
            elif name.startswith("__editable__") and name.endswith("_finder.py"):
                mapping = re.search(
                    r"^MAPPING\b.*", _read_text(f"{directory}/{name}"), re.MULTILINE
                )
                for package, location in re.findall(
                    r"'(\w+)': '([^']+)'", mapping[0] if mapping else ""
                ):
                    self._candidate_paths.setdefault(package, []).append(location)
            elif name.startswith("_") and name.endswith(".py"):
                for package, location in _EDITABLES_HOOK.findall(_read_text(f"{directory}/{name}")):
                    self._candidate_paths.setdefault(package, []).append(location)


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
