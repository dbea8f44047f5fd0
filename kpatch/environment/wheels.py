"""Published wheels: download them from the user's index, cache them, and read their files."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kpatch.environment.dist_record import format_row, parse_rows
from kpatch.environment.pip import download_wheel, fetch_latest_version
from kpatch.environment.target import locate_target
from kpatch.errors import KpatchError
from kpatch.paths import VLLM, get_cache_directory, is_compiled, scan_files

_GENERATED_RECORD = ".unpacked"
_MAX_UNPACK_SECONDS = 600


def fetch_release(release: str, progress: Callable[[str], None] = lambda _: None) -> Path:
    """Return the parent directory of `vllm/` for a version, `latest`, a wheel, or a directory.

    Later runs share the returned directory, so copy it before modifying it.
    """
    if is_directory_release(release):
        return locate_target(sys.executable, Path(release)).package_directory.parent
    if release.endswith(".whl") or os.sep in release:
        wheel = Path(release)
        if not wheel.is_file():
            raise KpatchError(
                f"There is no wheel or directory at {release}.", hint="Check the path."
            )
        return _get_cached_release(f"wheel-{hash_file(wheel)[:16]}", lambda _: wheel, progress)
    version = release.removeprefix("v")
    if release == "latest":
        progress("Querying the package index for the latest vLLM")
        version = fetch_latest_version("vllm")
    if not re.fullmatch(r"\d[\w.+!-]*", version):
        raise KpatchError(
            f"`{release}` is not a release.",
            hint="Pass a version such as 0.19.1, `latest`, a .whl file, or a directory with vllm/.",
        )
    return _get_cached_release(
        version,
        lambda temp_directory: _download_release(version, temp_directory, progress),
        progress,
    )


def is_directory_release(release: str) -> bool:
    """Return whether `release` is a directory. One named like a version must contain vllm/."""
    is_version = release == "latest" or re.fullmatch(r"v?\d[\w.+!-]*", release)
    return os.path.isdir(os.path.join(release, "vllm") if is_version else release)


def _get_cached_release(
    name: str, get_wheel: Callable[[Path], Path], progress: Callable[[str], None]
) -> Path:
    def populate_directory(directory: Path) -> None:
        _unpack_wheel(get_wheel(directory.parent), directory)
        if _find_corruption(directory):
            _generate_record(directory)

    directory = get_cache_directory() / "releases" / name
    return get_cached_directory(directory, _find_corruption, populate_directory, progress)


def get_cached_directory(
    directory: Path,
    find_corruption: Callable[[Path], str],
    populate_directory: Callable[[Path], None],
    progress: Callable[[str], None],
) -> Path:
    """Return `directory`, after creating it atomically if it is missing or corrupt.

    `populate_directory` creates the directory that it receives, whose parent is temporary.
    """
    if not find_corruption(directory):
        return directory
    parent, name = directory.parent, directory.name
    parent.mkdir(parents=True, exist_ok=True)
    with open(parent / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if corruption := find_corruption(directory):
            if directory.exists():
                progress(
                    f"The cached copy in {directory} is damaged ({corruption}); fetching it again"
                )
            for partial_directory in parent.glob(f".{name}.partial-*"):
                shutil.rmtree(partial_directory, ignore_errors=True)
            with tempfile.TemporaryDirectory(
                prefix=f".{name}.partial-", dir=parent
            ) as temp_directory:
                unpacked = Path(temp_directory, "files")
                populate_directory(unpacked)
                if os.path.lexists(directory):
                    os.rename(directory, Path(temp_directory, "damaged"))
                os.rename(unpacked, directory)
    return directory


def _find_corruption(directory: Path) -> str:
    """Describe the first difference from the wheel's RECORD, or return an empty string.

    All file sizes are compared. A file is hashed only if its modification time shows that it was
    not unpacked together with RECORD.
    """
    try:
        record = next(
            chain(directory.glob(_GENERATED_RECORD), directory.glob("vllm-*.dist-info/RECORD")),
            None,
        )
        if record is None:
            return "it has no RECORD"
        rows, unpack_time = parse_rows(record.read_bytes()), record.stat().st_mtime
        unvisited_paths = {
            path for path in rows if path.startswith("vllm/") and path[-4:] != ".pyc"
        }
        for path, entry in scan_files(directory / "vllm", "vllm/"):
            if path not in rows:
                return f"{path} was added"
            unvisited_paths.discard(path)
            file_stat, row = entry.stat(), rows[path]
            is_unmodified = 0 < unpack_time - file_stat.st_mtime < _MAX_UNPACK_SECONDS
            if str(file_stat.st_size) != row.size or not (
                is_unmodified or row.matches_content(Path(entry).read_bytes())
            ):
                return f"{path} was changed"
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    except KpatchError:
        return "its RECORD is unreadable"
    missing = [path for path in unvisited_paths if not is_compiled(path)]
    return f"{min(missing)} is missing" if missing else ""


def _generate_record(directory: Path) -> None:
    """Write a RECORD for a repacked wheel whose original RECORD does not match its files."""
    files = scan_files(directory / "vllm", "vllm/")
    rows = [format_row(path, Path(entry).read_bytes()) + "\n" for path, entry in files]
    (directory / _GENERATED_RECORD).write_bytes("".join(rows).encode(errors="surrogateescape"))


def _download_release(version: str, directory: Path, progress: Callable[[str], None]) -> Path:
    progress(f"Downloading vLLM {version} (a few hundred MB, once)")
    return download_wheel("vllm", version, directory, show_progress=sys.stderr.isatty())


def _unpack_wheel(wheel: Path, directory: Path) -> None:
    hint = "Pass a complete vLLM wheel. If the download was truncated, repeat it."
    try:
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            if "vllm/__init__.py" not in names:
                raise KpatchError(f"{wheel} contains no vllm package.", hint=hint)
            vllm_members = [name for name in names if re.match(r"vllm(-[^/]+\.dist-info)?/", name)]
            archive.extractall(directory, [name for name in vllm_members if not is_compiled(name)])
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise KpatchError(f"{wheel} is not a readable wheel: {error}", hint=hint) from None


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class PublishedFiles(NamedTuple):
    """The published files in a wheel, or in a directory that contains packages."""

    location: Path

    def has_package(self, package: str) -> bool:
        return self.read_file(f"{package}/__init__.py") is not None

    def read_file(self, path: str) -> bytes | None:
        if self.location.is_dir():
            return (self.location / path).read_bytes() if (self.location / path).is_file() else None
        try:
            with zipfile.ZipFile(self.location) as wheel:
                return wheel.read(path)
        except KeyError:
            return None
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise KpatchError(
                f"{self.location} is not a readable wheel: {error}", hint="Download it again."
            ) from None


def open_published_files(release: str, progress: Callable[[str], None]) -> PublishedFiles:
    """Open `release`: a version of vLLM, or a wheel or directory of any package."""
    path = Path(os.path.abspath(release))
    if path.is_dir():
        return PublishedFiles(path.parent if (path / "__init__.py").is_file() else path)
    if path.is_file() and path.suffix == ".whl":
        return PublishedFiles(path)
    return PublishedFiles(fetch_release(release, progress))


def fetch_published_files(
    distribution: str, version: str, progress: Callable[[str], None]
) -> PublishedFiles:
    """Download and cache the published wheel of `distribution` at `version`.

    A local build such as 0.27.1+rocm721 is not on the index, so its public version is used, which
    has mostly the same files.
    """
    public_version = version.partition("+")[0]
    if distribution == VLLM:
        return PublishedFiles(fetch_release(public_version, progress))
    wheel = get_cache_directory() / "wheels" / f"{distribution}-{public_version}.whl"
    if not wheel.is_file():
        progress(f"Downloading {distribution} {public_version}, once")
        wheel.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=wheel.parent) as temp_directory:
            os.replace(download_wheel(distribution, public_version, Path(temp_directory)), wheel)
    return PublishedFiles(wheel)
