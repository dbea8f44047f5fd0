"""Find the files that were edited manually, and their content before each edit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kpatch.discovery.selection import Selection
from kpatch.environment.package import get_display_name
from kpatch.environment.wheels import PublishedFiles, fetch_published_files
from kpatch.errors import KpatchError
from kpatch.operations.capture.packages import select_edited_packages
from kpatch.operations.context import OperationContext
from kpatch.paths import compute_optional_sha256, split_path
from kpatch.planning.plan import PlannedChange
from kpatch.store.install import Install
from kpatch.store.local_changes import EditKind, find_changed_files


@dataclass(frozen=True)
class ManualEdits:
    changes: dict[str, tuple[bytes | None, bytes | None]]
    """The content of each file before and after the edit.

    For a patched file, the former is the content that kpatch wrote.
    """
    originals: dict[str, bytes | None]
    """The content of the same files as they were shipped."""
    unknown_reasons: dict[str, str]
    """Maps each file whose previous content is unavailable to the reason."""
    patched: dict[str, PlannedChange]
    """The changes that the applied patches make to these files."""


def load_manual_edits(
    context: OperationContext,
    install: Install,
    paths: Collection[str],
    *,
    bases: Sequence[PublishedFiles] = (),
    download: bool = True,
) -> ManualEdits:
    """Load the content of `paths` before and after their manual edits.

    Originals of unpatched files come from `bases` or, if `download` is set, from the package index.
    """
    before: dict[str, bytes | None] = {}
    unknown_reasons: dict[str, str] = {}
    patched_paths = [path for path in paths if install.is_patched(path)]
    planned = replan_applied_changes(context, install, paths)
    for path in patched_paths:
        content = planned[path].planned_content if path in planned else install.read_original(path)
        written_hash = install.record.files[path].written
        if (content is None or isinstance(content, bytes)) and compute_optional_sha256(
            content
        ) == written_hash:
            before[path] = content
        else:
            unknown_reasons[path] = _describe_unknown_content(context, install, path)
    finder = _OriginalFinder(context, install, bases, download=download)
    for path in sorted(set(paths).difference(patched_paths)):
        try:
            before[path] = finder.find_original(path)
        except LookupError as error:
            unknown_reasons[path] = str(error)
    return ManualEdits(
        {path: (before[path], install.environment.read_file(path)) for path in sorted(before)},
        {
            path: install.read_original(path) if path in patched_paths else before[path]
            for path in before
        },
        unknown_reasons,
        planned,
    )


def replan_applied_changes(
    context: OperationContext, install: Install, paths: Collection[str]
) -> dict[str, PlannedChange]:
    """Plan the applied patches again for `paths`, because the record stores only hashes."""
    if not install.record.applied_ids or install.record.files.keys().isdisjoint(paths):
        return {}
    applied_context = context._replace(selection=Selection(only=tuple(install.record.applied_ids)))
    comparison = applied_context.compute_status(install, force=True, replan=True).comparison
    changes = comparison.plan.changes if comparison else {}
    return {path: changes[path] for path in paths if path in changes}


def _describe_unknown_content(context: OperationContext, install: Install, path: str) -> str:
    entry = install.record.files[path]
    if entry.recipe:
        return "it is a built file"
    if missing_ids := [
        patch_id for patch_id in entry.patches if patch_id not in context.catalog.sources
    ]:
        return f"{', '.join(missing_ids)} patched it, but was not given to this run with --patches"
    return (
        f"{', '.join(entry.patches)} would write it differently now, so the manual edit cannot "
        "be isolated; use the kpatch version and the patch files of the last apply"
    )


class _OriginalFinder:
    """Finds original files. A candidate must match its hash in RECORD, if there is a RECORD."""

    def __init__(
        self,
        context: OperationContext,
        install: Install,
        bases: Sequence[PublishedFiles],
        *,
        download: bool,
    ) -> None:
        self._context, self._install = context, install
        self._bases, self._can_download = bases, download
        self._fetched: dict[str, PublishedFiles | KpatchError] = {}

    def find_original(self, path: str) -> bytes | None:
        """Return the shipped content of `path`, or None for a new file.

        Raise `LookupError` if unknown.
        """
        is_absent_from_record = self._install.classifier.is_as_shipped(path, None)
        if is_absent_from_record:
            return None
        package = split_path(path)[0]
        if is_absent_from_record is None:
            if base := next((base for base in self._bases if base.has_package(package)), None):
                return base.read_file(path)
            raise LookupError(f"{package} has no RECORD to verify the original file with")
        for source in self._iter_sources(package):
            content = source.read_file(path)
            if content is not None and self._install.classifier.is_as_shipped(path, content):
                return content
        source_names = ["--base"] * bool(self._bases) + ["the index's wheel"] * self._can_download
        if not source_names:
            raise LookupError("there is no --base, and downloading its original is disabled")
        raise LookupError(f"RECORD's hash does not match {' or '.join(source_names)}")

    def _iter_sources(self, package: str) -> Iterator[PublishedFiles]:
        yield from self._bases
        if not self._can_download:
            return
        if package not in self._fetched:
            try:
                name, version = self._install.environment.get_distribution(package)
                self._fetched[package] = fetch_published_files(
                    name, version, self._context.progress
                )
            except KpatchError as error:
                self._fetched[package] = error
        fetched = self._fetched[package]
        if isinstance(fetched, KpatchError):
            prefix = "RECORD's hash does not match --base. " if self._bases else ""
            raise LookupError(prefix + fetched.message.rstrip("."))
        yield fetched


def find_manual_edits(context: OperationContext, install: Install) -> dict[str, EditKind]:
    packages = select_edited_packages(install)
    for name in packages:
        if not install.environment.get_package(name).dist_records:
            context.warn(
                f"{get_display_name(name)} has no RECORD, so only its patched files are compared."
            )
    return find_changed_files(install, packages)
