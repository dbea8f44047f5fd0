"""Get the C++, CUDA and HIP sources of a vLLM build from its sdist or from a git checkout.

The sources are always copied to the cache, so a checkout is only read.
"""

from __future__ import annotations

import gzip
import hashlib
import re
import subprocess
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kpatch.environment.package import Package
from kpatch.environment.pip import download_sdist
from kpatch.environment.tested_releases import parse_version
from kpatch.environment.wheels import get_cached_directory, hash_file
from kpatch.errors import KpatchError, format_truncated_list
from kpatch.native.source_options import SourceOptions
from kpatch.paths import CSRC, VLLM, get_cache_directory, is_patchable, scan_files

_SOURCE_PATHS = ("CMakeLists.txt", "cmake", CSRC)
_METADATA_FILE = "PKG-INFO"
_DIGEST_FILE = ".digest"
_LOCAL_COMMIT = re.compile(r"\+(?:.*\.)?g([0-9a-f]{7,40})(?:\.|$)")
_DECLARED_COMMIT = re.compile(rb"(?m)^__commit_id__ = .*['\"]g([0-9a-f]{7,40})['\"]")


class VersionMismatchError(KpatchError):
    """The sources that the user named are not those of the vLLM build."""


class BuildIdentity(NamedTuple):
    """The version of a vLLM build, and the commit that it was built from."""

    version: str
    commit: str = ""
    """An abbreviated hash, or "" if the build does not declare one."""

    @classmethod
    def from_package(cls, package: Package) -> BuildIdentity:
        if match := _LOCAL_COMMIT.search(package.version):
            return cls(package.version, match[1])
        declared = _DECLARED_COMMIT.search(package.read_file("_version.py") or b"")
        return cls(package.version, declared[1].decode() if declared else "")

    @property
    def release(self) -> str | None:
        """The published release with the same sources, or None for a build of another commit."""
        version = parse_version(self.version)
        is_release = any(version.release) and not version.is_devrelease
        return str(version) if is_release and not _LOCAL_COMMIT.search(self.version) else None

    @property
    def source_hint(self) -> str:
        if self.release:
            return (
                f"Pass --vllm-source with the sdist of vLLM {self.release}, or with a clean git "
                f"checkout of the tag v{self.release}."
            )
        if self.commit:
            return f"Pass --vllm-source with a clean git checkout of the commit {self.commit}."
        return "Install a vLLM release, or a nightly build whose version contains its commit."


def fetch_sources(build: BuildIdentity, options: SourceOptions) -> Path:
    """Return a directory with the CMakeLists.txt, cmake/ and csrc/ of `build`.

    Later runs share the directory, so do not modify it.
    """
    release = build.release
    if options.path is not None:
        try:
            return _copy_named_sources(options.path.absolute(), build, options)
        except VersionMismatchError:
            if options.is_exclusive or not release:
                raise
    if not release:
        raise KpatchError(
            f"vLLM {build.version} is not a release, so no sdist has its {CSRC}/ directory.",
            hint=build.source_hint,
        )

    def download_archive(temp_directory: Path) -> Path:
        if not options.can_download:
            raise KpatchError(f"The sources of vLLM {release} are not cached.")
        options.progress(f"Downloading the sdist of vLLM {release} for its {CSRC}/ directory, once")
        try:
            return download_sdist(VLLM, release, temp_directory)
        except KpatchError as error:
            hint = f"Check your index (`pip config list`). {build.source_hint}"
            raise KpatchError(error.message, hint=hint) from None

    directory = _get_cached_sources(release, download_archive, options)
    _check_sdist_version(directory, f"The index's sdist of vLLM {release}", build)
    return directory


def _copy_named_sources(path: Path, build: BuildIdentity, options: SourceOptions) -> Path:
    if path.is_file():
        directory = _get_cached_sources(f"sdist-{hash_file(path)[:16]}", lambda _: path, options)
        _check_sdist_version(directory, str(path), build)
        return directory
    if not path.is_dir():
        raise KpatchError(f"There is no checkout or sdist at {path}.", hint=build.source_hint)
    commit = _get_checkout_commit(path, build)

    def create_archive(temp_directory: Path) -> Path:
        archive = temp_directory / "checkout.tar"
        arguments = [f"--output={archive}", f"--prefix={VLLM}/", commit, *_SOURCE_PATHS]
        _run_git(path, "-c", "core.autocrlf=false", "archive", *arguments)
        return archive

    return _get_cached_sources(f"commit-{commit}", create_archive, options)


def _get_cached_sources(
    name: str, get_archive: Callable[[Path], Path], options: SourceOptions
) -> Path:
    def populate_directory(directory: Path) -> None:
        _extract_sources(get_archive(directory.parent), directory)
        (directory / _DIGEST_FILE).write_bytes(_compute_tree_digest(directory))

    directory = get_cache_directory() / "sources" / name
    return get_cached_directory(directory, _find_corruption, populate_directory, options.progress)


def _extract_sources(archive_path: Path, directory: Path) -> None:
    """Extract the sources below the archive's top directory. Only regular files are created."""
    hint = "Pass a complete vLLM sdist. If the download was truncated, repeat it."
    try:
        with tarfile.open(archive_path) as archive:
            for member in archive:
                path = member.name.partition("/")[2]
                if member.isdir() or path.partition("/")[0] not in (*_SOURCE_PATHS, _METADATA_FILE):
                    continue
                file = archive.extractfile(member) if member.isfile() else None
                if file is None or not is_patchable(path):
                    raise KpatchError(
                        f"{archive_path.name} contains {member.name!r}, which is not a regular "
                        "file inside its source tree.",
                        hint="Pass --vllm-source with vLLM's unmodified sdist or checkout.",
                    )
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_bytes(file.read())
            # Read to the end of the stream, where gzip verifies its checksum.
            while archive.fileobj and archive.fileobj.read(1 << 20):
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        reason = str(error).partition(":\n")[0]
        raise KpatchError(f"{archive_path} is not a readable sdist: {reason}", hint=hint) from None
    if not ((directory / CSRC).is_dir() and (directory / "CMakeLists.txt").is_file()):
        raise KpatchError(f"{archive_path} has no {CSRC}/ and CMakeLists.txt.", hint=hint)


def _compute_tree_digest(directory: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(path for path, _ in scan_files(directory, "") if path != _DIGEST_FILE):
        digest.update(f"{path}\0{hash_file(directory / path)}\0".encode())
    return digest.hexdigest().encode()


def _find_corruption(directory: Path) -> str:
    try:
        is_intact = (directory / _DIGEST_FILE).read_bytes() == _compute_tree_digest(directory)
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    return "" if is_intact else "a file was changed"


def _check_sdist_version(directory: Path, label: str, build: BuildIdentity) -> None:
    metadata_path = directory / _METADATA_FILE
    metadata = metadata_path.read_text(errors="replace") if metadata_path.is_file() else ""
    match = re.search(r"(?m)^Version: *(\S+)", metadata)
    if match is None:
        raise KpatchError(
            f"{label} has no {_METADATA_FILE}, so its version is unknown.", hint=build.source_hint
        )
    commit = _LOCAL_COMMIT.search(match[1])
    if commit and build.commit:
        is_same = commit[1].startswith(build.commit) or build.commit.startswith(commit[1])
    else:
        is_same = build.release is not None and build.release == BuildIdentity(match[1]).release
    if not is_same:
        raise VersionMismatchError(
            f"{label} has the sources of vLLM {match[1]}, not of {build.version}.",
            hint=build.source_hint,
        )


def _get_checkout_commit(checkout: Path, build: BuildIdentity) -> str:
    """Return the checkout's HEAD. Raise KpatchError unless its sources are those of `build`."""
    if not (checkout / ".git").exists():
        raise KpatchError(
            f"{checkout} is not the root of a git checkout, so its version is unknown.",
            hint=build.source_hint,
        )
    head = _run_git(checkout, "rev-parse", "HEAD").strip()
    tags = _run_git(checkout, "tag", "--points-at", head).split()
    has_release_tag = build.release and f"v{build.release}" in tags
    if not (has_release_tag or (build.commit and head.startswith(build.commit))):
        raise VersionMismatchError(
            f"{checkout} is at {' '.join([head[:12], *tags])}, which is not vLLM {build.version}.",
            hint=build.source_hint,
        )
    status = _run_git(checkout, "status", "--porcelain", "-unormal", "--", *_SOURCE_PATHS)
    if changed_paths := [line[3:] for line in status.splitlines()]:
        raise VersionMismatchError(
            f"{checkout} is not vLLM {build.version}, because it has uncommitted changes to "
            f"{format_truncated_list(changed_paths)}.",
            hint="Save those changes as a diff, and pass --vllm-source with a clean checkout. "
            "`git worktree add --detach DIR` creates one.",
        )
    return head


def _run_git(checkout: Path, *arguments: str) -> str:
    # Without --no-optional-locks, `git status` rewrites the checkout's index.
    command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
    hint = "Fix that, or pass --vllm-source with an sdist."
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise KpatchError(f"Reading the checkout {checkout} needs git.", hint=hint) from None
    if process.returncode:
        raise KpatchError(f"git cannot read {checkout}: {process.stderr.strip()}", hint=hint)
    return process.stdout
