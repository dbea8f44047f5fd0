"""Resolve each file name in a diff to an installed file, without an option like git's `-p`.

Names that include their package, or that exist as written, are resolved first. They reveal the root
directory of the diff, which then resolves the rest: new files, bare file names, and the files of
two compared directory trees. A name in `csrc/` that no installed package ships is one of vLLM's
native sources.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from itertools import takewhile
from typing import NamedTuple, Protocol

from kpatch.diffs import repository_layout
from kpatch.diffs.apply import can_apply_change
from kpatch.diffs.model import FileChange
from kpatch.diffs.parser import Diff
from kpatch.diffs.repository_layout import KNOWN_PACKAGES, is_build_path, is_ignorable_path
from kpatch.environment.aiter_sources import AITER, AITER_META
from kpatch.errors import Drift, KpatchError, format_truncated_list
from kpatch.paths import CSRC, VLLM, is_native_path, is_patchable, split_path

_PathParts = tuple[str, ...]
_MAX_REPORTED_CANDIDATES = 12


class InstalledFiles(Protocol):
    """The view of an install that path resolution needs. Paths start with the package name."""

    def read_file(self, path: str) -> bytes | None: ...

    def has_package(self, name: str) -> bool: ...

    def find_files_by_name(self, package: str, name: str) -> list[str]: ...


@dataclass(frozen=True)
class ResolvedDiff:
    changes: tuple[FileChange, ...]
    skipped: tuple[str, ...]
    """The files that do not affect a server, such as tests."""
    ineffective: dict[str, int]
    """The files that cannot be changed in an install, each with its line number in the diff."""
    missing_packages: tuple[str, ...]


class _ExternalKind(Enum):
    """The kind of a repository file that is not part of an installed package."""

    IGNORABLE = 1
    INEFFECTIVE = 2


class _MissingPackage(NamedTuple):
    package: str


_Resolution = str | _ExternalKind | _MissingPackage


class _DiffPath(NamedTuple):
    parts: _PathParts
    """The path components, without the `a/` prefix or the path to site-packages."""
    is_unanchored: bool
    """The path was absolute or started with `..`, so only its suffix is meaningful."""


@dataclass(frozen=True)
class _DiffFile:
    """One file of the diff, with every name that its section uses for it."""

    names: tuple[_DiffPath, ...]
    change: FileChange
    is_new: bool

    @property
    def common_suffix(self) -> _PathParts:
        """The suffix that the names share, which omits the roots of two compared trees."""
        parts = [name.parts for name in self.names]
        return _get_common_suffix(*parts) or min(parts, key=_get_path_length)


def resolve_paths(diff: Diff, sources: InstalledFiles) -> ResolvedDiff:
    """Resolve the file names of `diff`. Raise Drift if one is ambiguous or cannot be found."""
    files = [_get_diff_files(diff, change) for change in diff.changes]
    named_files = [file for pair in files for file in pair if file]
    resolver = _PathResolver(diff, sources)
    resolutions = resolver.resolve_files(named_files)
    if not diff.ignores_csrc and sources.has_package(CSRC):
        resolutions |= resolver.resolve_native_files(named_files, resolutions)
    changes, skipped, missing_packages = [], [], []
    ineffective: dict[str, int] = {}
    for change, pair in zip(diff.changes, files, strict=True):
        old, new = (resolutions[file.names] if file else None for file in pair)
        name = get_display_name(change)
        if missing := [
            resolution.package
            for resolution in (old, new)
            if isinstance(resolution, _MissingPackage)
        ]:
            missing_packages += missing
        elif {old, new} <= {None, _ExternalKind.IGNORABLE} or (
            change.is_copy and new is _ExternalKind.IGNORABLE
        ):
            skipped.append(name)
        elif isinstance(old, _ExternalKind | _MissingPackage) or isinstance(
            new, _ExternalKind | _MissingPackage
        ):
            if is_native_path(name) and resolver.is_for_editable_aiter(named_files, resolutions):
                name = f"the editable AITER's {name} (apply that to its checkout with git)"
            ineffective.setdefault(name, change.diff_line_number)
        elif not all(is_patchable(split_path(path)[1]) for path in (old, new) if path):
            raise _build_outside_error(diff, change)
        elif not change.is_text:
            ineffective.setdefault(name, change.diff_line_number)
        elif old == new and not change.hunks:
            skipped += [f"the mode of {name}"] * change.has_mode_change
        else:
            changes.append(replace(change, old=old, new=new))
    native_changes = [
        change for change in changes if is_native_path(change.new or change.old or "")
    ]
    if native_changes and any(map(repository_layout.is_native_build_path, ineffective)):
        # A library must never be built from only part of a change.
        return resolve_paths(replace(diff, ignores_csrc=True), sources)
    return ResolvedDiff(
        tuple(changes), tuple(skipped), ineffective, tuple(dict.fromkeys(missing_packages))
    )


def get_display_name(change: FileChange) -> str:
    """Return the file name as written in the diff, without its prefix."""
    names = (_normalize_path(name).parts for name in (change.new, change.old) if name)
    return "/".join(next(names, ()))


def _get_diff_files(diff: Diff, change: FileChange) -> tuple[_DiffFile | None, _DiffFile | None]:
    old, new = (
        None if name is None else _normalize_path(name) for name in (change.old, change.new)
    )
    names = tuple(dict.fromkeys(name for name in (new, old) if name))
    if not names or any(not name.parts or ".." in name.parts for name in names):
        raise _build_outside_error(diff, change)
    if old and new and (change.is_rename or change.is_copy):
        return _DiffFile((old,), change, False), _DiffFile((new,), change, True)
    file = _DiffFile(names, change, change.can_create)
    return (file if old else None), (file if new else None)


def _normalize_path(raw_path: str) -> _DiffPath:
    parts = [part for part in raw_path.replace("\\", "/").split("/") if part not in ("", ".")]
    if len(parts) > 1 and len(parts[0]) == 1:
        del parts[0]
    parent_count = len(list(takewhile("..".__eq__, parts)))
    site_indexes = [index for index, part in enumerate(parts[:-1], 1) if part.endswith("-packages")]
    is_unanchored = not site_indexes and (raw_path.startswith("/") or parent_count > 0)
    return _DiffPath(tuple(parts[max([parent_count, *site_indexes]) :]), is_unanchored)


class _PathResolver:
    def __init__(self, diff: Diff, sources: InstalledFiles) -> None:
        self._diff = diff
        self._sources = sources
        self._default_package = diff.header.base.package if diff.header.base else VLLM
        """The package to use for a path that does not name one."""
        self._roots: dict[_PathParts, _PathParts] = {}
        """Maps a path prefix in the diff to its installed directory. `()` is site-packages."""

    def resolve_files(self, files: Sequence[_DiffFile]) -> dict[tuple[_DiffPath, ...], _Resolution]:
        files_by_names = {file.names: file for file in reversed(files)}
        resolutions: dict[tuple[_DiffPath, ...], _Resolution] = {}
        error_messages = []
        # Resolve a name such as tools/x.py last, because its meaning depends on all the other
        # names.
        sorted_files = sorted(
            files_by_names.values(),
            key=lambda diff_file: (
                is_ignorable_path(diff_file.common_suffix),
                diff_file.change.diff_line_number,
            ),
        )
        for resolve_file in (
            self._resolve_directly,
            self._resolve_package_or_checkout,
            self._resolve_by_search,
            self._infer_missing_path,
        ):
            for file in sorted_files:
                try:
                    resolution = None if file.names in resolutions else resolve_file(file)
                except Drift as drift:
                    resolution = _ExternalKind.INEFFECTIVE
                    error_messages.append(
                        f"{self._diff.path.name}:{file.change.diff_line_number}: {drift}"
                    )
                if resolution:
                    resolutions[file.names] = resolution
                    self._record_root(file, resolution)
        if error_messages:
            raise Drift("; ".join(error_messages))
        return resolutions

    def resolve_native_files(
        self, files: Sequence[_DiffFile], resolutions: dict[tuple[_DiffPath, ...], _Resolution]
    ) -> dict[tuple[_DiffPath, ...], _Resolution]:
        """Return new resolutions for the `files` that are in vLLM's csrc/ directory.

        Reading those sources may download them, so the other `resolutions` decide where possible.
        """
        paths = {
            file.names: path
            for file in files
            if (path := repository_layout.find_vllm_source_path(file.common_suffix))
        }
        packages = {
            split_path(resolution)[0] if isinstance(resolution, str) else resolution.package
            for names, resolution in resolutions.items()
            if names not in paths and not isinstance(resolution, _ExternalKind)
        }
        if VLLM not in (packages or {self._default_package}) or (
            paths and self.is_for_editable_aiter(files, resolutions)
        ):
            return {}
        native: dict[tuple[_DiffPath, ...], _Resolution] = {}
        shipped_count, checkout_additions = 0, {}
        for file in (file for file in files if file.names in paths):
            path, resolution = paths[file.names], resolutions[file.names]
            is_documentation = is_ignorable_path(file.common_suffix[-1:])
            native_resolution = _ExternalKind.IGNORABLE if is_documentation else path
            if resolution is _ExternalKind.INEFFECTIVE:
                native[file.names] = native_resolution
            elif resolution == f"{VLLM}/{path}" and file.is_new:
                checkout_additions[file.names] = native_resolution
            elif isinstance(resolution, str) and split_path(resolution)[0] != VLLM:
                if self._prefers_vllm_source(file, resolution, path):
                    native[file.names] = path
                else:
                    shipped_count += 1
        # One csrc/ directory belongs to one repository.
        return {} if shipped_count or not native else {**native, **checkout_additions}

    def is_for_editable_aiter(
        self, files: Sequence[_DiffFile], resolutions: dict[tuple[_DiffPath, ...], _Resolution]
    ) -> bool:
        """Return whether the diff's csrc/ is the one beside an AITER that ships no sources."""
        if self._is_package_missing(AITER) or not self._is_package_missing(AITER_META):
            return False
        if packages := {
            split_path(resolution)[0]
            for resolution in resolutions.values()
            if isinstance(resolution, str)
        }:
            return AITER in packages and VLLM not in packages
        native_files = [file for file in files if file.common_suffix[0] == CSRC]
        paths = [repository_layout.find_vllm_source_path(f.common_suffix) for f in native_files]
        if self._default_package == AITER or None in paths:
            return True
        # If vLLM has none of the files, its csrc/ cannot be meant.
        edited_paths = ["/".join(file.common_suffix) for file in native_files if not file.is_new]
        return (
            bool(edited_paths)
            and not self._diff.ignores_csrc
            and self._sources.has_package(CSRC)
            and all(self._sources.read_file(path) is None for path in edited_paths)
        )

    def _prefers_vllm_source(self, file: _DiffFile, shipped_path: str, vllm_path: str) -> bool:
        """Decide a name that both vLLM and another package may have, such as csrc/topk.cu."""
        if not self._can_apply(file, shipped_path):
            with suppress(KpatchError):  # Without vLLM's sources, report the other file's drift.
                return self._sources.read_file(vllm_path) is not None
        return False

    def _resolve_directly(self, file: _DiffFile) -> _Resolution | None:
        """Resolve a file that exists as written, or whose name includes a known package."""
        sorted_names = sorted(file.names, key=lambda name: _get_path_length(name.parts))
        existing_paths = [
            path for name in sorted_names for path in self._iter_direct_candidates(name)
        ]
        existing_paths = [path for path in dict.fromkeys(existing_paths) if self._has_file(path)]
        if len(existing_paths) > 1 or any(is_ignorable_path(name.parts) for name in sorted_names):
            # For example, both the repository and the package have a benchmarks/ directory.
            applicable_paths = [path for path in existing_paths if self._can_apply(file, path)]
            return (
                applicable_paths[0]
                if applicable_paths
                else existing_paths[0]
                if len(existing_paths) > 1
                else None
            )
        if existing_paths:
            return existing_paths[0]
        _, parts = self._split_at_package(file)
        # Only the other names show whether vllm/tests/ is in the package or in a checkout.
        return (
            self._resolve_in_package(parts)
            if parts and not _classify_external_path(parts[1:])
            else None
        )

    def _resolve_package_or_checkout(self, file: _DiffFile) -> _Resolution | None:
        """Resolve a name such as vllm/tests/x.py, where vllm/ is the package or a checkout.

        The directory is a checkout only if another name shows a package inside it.
        """
        parent_parts, parts = self._split_at_package(file)
        if not parts or not (external_kind := _classify_external_path(parts[1:])):
            return None
        directory = (*parent_parts, parts[0])
        site_prefixes = (prefix for prefix, root in self._roots.items() if not root)
        is_checkout = any(prefix[: len(directory)] == directory for prefix in site_prefixes)
        is_build_input = external_kind is _ExternalKind.INEFFECTIVE and not file.is_new
        return external_kind if is_checkout or is_build_input else self._resolve_in_package(parts)

    def _split_at_package(self, file: _DiffFile) -> tuple[_PathParts, _PathParts]:
        """Split the name before its package. Both parts are empty if it names no package."""
        splits = [
            (name.parts[: -len(parts)], parts)
            for name in sorted(file.names, key=lambda name: _get_path_length(name.parts))
            for parts in self._get_package_suffixes(name)
        ]
        return min(splits, key=lambda split: split[1][0] != VLLM, default=((), ()))

    def _iter_direct_candidates(self, name: _DiffPath) -> Iterator[str]:
        parts = name.parts
        yield from map("/".join, self._get_package_suffixes(name))
        if len(parts) == 1 or name.is_unanchored:
            return
        if parts[0] not in KNOWN_PACKAGES:
            yield "/".join((self._default_package, *parts))
        for directory in repository_layout.SHIPPED_SOURCES.get(parts[0], ()):
            yield "/".join((directory, *parts))
        if not _classify_external_path(parts):
            yield "/".join(_strip_source_root(parts))

    def _get_package_suffixes(self, name: _DiffPath) -> list[_PathParts]:
        """Return the suffixes of `name` that start with a known package, most likely first."""
        parts = name.parts
        is_inside_package = repository_layout.is_vllm_directory(parts[0]) and VLLM not in parts
        if not name.is_unanchored and (is_inside_package or _classify_external_path(parts)):
            return []
        known_packages = {VLLM, self._default_package, *KNOWN_PACKAGES}
        package_indexes = [index for index, part in enumerate(parts[:-1]) if part in known_packages]
        if package_indexes[:1] == [0] and not name.is_unanchored:
            package_indexes = [index for index in package_indexes if parts[index] == parts[0]]
        # A checkout directory has the name of its package, and any parent directory may have it
        # too.
        return [parts[index:] for index in reversed(package_indexes)]

    def _resolve_by_search(self, file: _DiffFile) -> _Resolution | None:
        """Search for files with the same path suffix, and prefer one to which the hunks apply."""
        if file.is_new or any(map(self._is_repository_path, file.names)):
            return None
        suffix = file.common_suffix
        is_single_tree = all(name.parts == suffix and not name.is_unanchored for name in file.names)
        for name in file.names:
            for index in range(1, len(name.parts) - 1):
                for path in (
                    "/".join(name.parts[index:]),
                    "/".join((self._default_package, *name.parts[index:])),
                ):
                    if self._has_file(path) and (not is_single_tree or self._can_apply(file, path)):
                        return path
        suffixes = (
            [suffix] if is_single_tree else [suffix, *(name.parts[-1:] for name in file.names)]
        )
        for suffix in suffixes:
            same_name_paths = self._sources.find_files_by_name(self._default_package, suffix[-1])
            if candidates := sorted(
                path for path in same_name_paths if path.endswith("/" + "/".join(suffix))
            ):
                return self._choose_candidate(file, candidates, is_bare=len(suffix) == 1)
        return None

    def _choose_candidate(
        self, file: _DiffFile, candidates: list[str], *, is_bare: bool
    ) -> _Resolution | None:
        applicable_paths = [path for path in candidates if self._can_apply(file, path)]
        if len(applicable_paths) == 1:
            return applicable_paths[0]
        rooted_paths = [
            "/".join((*root, *relative_parts))
            for root, relative_parts in self._iter_known_roots(file)
        ]
        # git's `a/` prefix shows that the file is in the root directory.
        if is_bare and (file.change.old or "").startswith("a/"):
            rooted_paths.append(f"{self._default_package}/{file.common_suffix[-1]}")
        if likely_paths := [
            path for path in rooted_paths if path in (applicable_paths or candidates)
        ]:
            return likely_paths[0]
        if any(name.is_unanchored for name in file.names) and not applicable_paths:
            return None
        if len(candidates) == 1:
            return candidates[0]
        candidate_list = format_truncated_list(
            applicable_paths or candidates, _MAX_REPORTED_CANDIDATES
        )
        raise Drift(
            f"expected one file named {get_display_name(file.change)} to which the diff applies, "
            "found "
            f"{'several:' if applicable_paths else 'none among'} {candidate_list}; use the full "
            "path in the diff"
        )

    def _infer_missing_path(self, file: _DiffFile) -> _Resolution:
        """Infer the path of a file that does not exist in the install."""
        root, parts = next(self._iter_known_roots(file), (None, file.common_suffix))
        if root and parts[0] not in KNOWN_PACKAGES:
            # The root of the diff is inside a package, so its tools/ or tests/ directory is too.
            path = "/".join((*root, *parts))
            is_created = file.is_new and (path.endswith(".py") or not is_build_path(parts))
            is_package_directory = len(parts) == 1 or repository_layout.is_vllm_directory(parts[0])
            is_inside_package = is_created or is_package_directory or self._has_file(path)
            return path if is_inside_package else _classify_external_path(parts) or path
        if root is None and all(name.is_unanchored for name in file.names):
            raise _build_outside_error(self._diff, file.change)
        if parts[0] == "include" and parts[1:2] and parts[1] in KNOWN_PACKAGES:
            return (
                self._resolve_in_package(parts[1:])
                if self._is_package_missing(parts[1])
                else _ExternalKind.INEFFECTIVE
            )
        if external_kind := _classify_external_path(parts):
            return external_kind
        if len(parts) == 1:
            if file.is_new or root is not None:
                return _ExternalKind.INEFFECTIVE
            if self._is_package_missing(self._default_package):
                return _MissingPackage(self._default_package)
            raise Drift(f"expected a file named {parts[0]} in {self._default_package}/, found none")
        if self._is_default_package_directory(parts[0]) and (
            root is None or self._is_package_missing(parts[0])
        ):
            return self._resolve_in_package((self._default_package, *parts))
        package_parts = _strip_source_root(parts)
        is_module = parts[-1].endswith(".py") and not file.is_new
        if package_parts[0].isidentifier() and (
            package_parts != parts or is_module or not self._is_package_missing(package_parts[0])
        ):
            return self._resolve_in_package(package_parts)
        return _ExternalKind.INEFFECTIVE

    def _is_default_package_directory(self, name: str) -> bool:
        if self._default_package != VLLM and self._is_package_missing(name):
            return name not in repository_layout.SOURCE_ROOTS
        return repository_layout.is_vllm_directory(name) or self._has_file(
            f"{self._default_package}/{name}/__init__.py"
        )

    def _is_repository_path(self, name: _DiffPath) -> bool:
        """Return whether `name` is a repository path that must not be searched for in a package."""
        relative_paths = [
            name.parts[len(prefix) :]
            for prefix in self._get_known_prefixes(name)
            if not self._roots[prefix]
        ]
        parts = relative_paths[0] if relative_paths else name.parts
        is_top_level = bool(relative_paths) and len(parts) == 1 and not parts[0].endswith(".py")
        has_source_root = _strip_source_root(parts) != parts
        return not name.is_unanchored and bool(
            _classify_external_path(parts) or is_top_level or has_source_root
        )

    def _iter_known_roots(self, file: _DiffFile) -> Iterator[tuple[_PathParts, _PathParts]]:
        for name in file.names:
            for prefix in self._get_known_prefixes(name):
                yield self._roots[prefix], name.parts[len(prefix) :]

    def _get_known_prefixes(self, name: _DiffPath) -> list[_PathParts]:
        """Return the prefixes of `name` whose installed directory is known, longest first."""
        min_length = int(name.is_unanchored)
        prefixes = (name.parts[:length] for length in reversed(range(min_length, len(name.parts))))
        return [prefix for prefix in prefixes if prefix in self._roots]

    def _record_root(self, file: _DiffFile, resolution: _Resolution) -> None:
        """Record which installed directory the prefix of each of the file's names maps to."""
        if not isinstance(resolution, str):
            return
        path = tuple(resolution.split("/"))
        for name in file.names:
            length = len(_get_common_suffix(name.parts, path))
            if length and name.parts[0] not in repository_layout.SHIPPED_SOURCES:
                self._roots.setdefault(name.parts[:-length], path[:-length])

    def _resolve_in_package(self, parts: _PathParts) -> _Resolution:
        if parts[0] == CSRC:
            return _ExternalKind.INEFFECTIVE
        return _MissingPackage(parts[0]) if self._is_package_missing(parts[0]) else "/".join(parts)

    def _is_package_missing(self, package: str) -> bool:
        is_import_name = package.isidentifier() and package != CSRC
        return not (is_import_name and self._sources.has_package(package))

    def _has_file(self, path: str) -> bool:
        package, relative_path = split_path(path)
        is_readable = is_patchable(relative_path) and not self._is_package_missing(package)
        return is_readable and self._sources.read_file(path) is not None

    def _can_apply(self, file: _DiffFile, path: str) -> bool:
        return can_apply_change(self._diff, file.change, self._sources.read_file(path) or b"")


def _classify_external_path(parts: _PathParts) -> _ExternalKind | None:
    if is_ignorable_path(parts):
        return _ExternalKind.IGNORABLE
    return _ExternalKind.INEFFECTIVE if is_build_path(parts) else None


def _strip_source_root(parts: _PathParts) -> _PathParts:
    return parts[1:] if len(parts) > 2 and parts[0] in repository_layout.SOURCE_ROOTS else parts


def _get_common_suffix(*names: _PathParts) -> _PathParts:
    columns = zip(*map(reversed, names), strict=False)
    common_parts = [
        column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)
    ]
    return tuple(reversed(common_parts))


def _get_path_length(parts: Iterable[str]) -> int:
    """Return the length of the path. Of `x.py` and `x.py.orig`, the shorter is the real name."""
    return len("/".join(parts))


def _build_outside_error(diff: Diff, change: FileChange) -> KpatchError:
    return KpatchError(
        f"{diff.path}:{change.diff_line_number}: the path {change.new or change.old!r} is outside "
        "the source files of the install.",
        hint="Use a path that starts at a package or inside one, such as vllm/envs.py.",
    )
