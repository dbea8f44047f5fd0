"""`PatchStack`, a release with patches applied in memory, and the effect of a diff on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kpatch.api.file_content import BuiltFile
from kpatch.api.patch import Patch
from kpatch.diffs.apply import apply_changes
from kpatch.diffs.line_mapping import FileHistory
from kpatch.diffs.merge import merge_versions
from kpatch.diffs.parser import Diff
from kpatch.diffs.path_resolver import ResolvedDiff, resolve_paths
from kpatch.diffs.writer import FileRevision
from kpatch.environment.architectures import Architectures
from kpatch.errors import Drift
from kpatch.paths import split_path
from kpatch.planning.plan import Plan
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import Sources


class PatchStack:
    """A release with patches applied in memory.

    It implements `Sources` for the planner, and `InstalledFiles` for a single diff.
    """

    def __init__(self, release: Sources, has_package: Callable[[str], bool]) -> None:
        self.release = release
        self.has_package = has_package
        self.authors: dict[str, list[str]] = {}
        self._files: dict[str, bytes | None] = {}
        self._built_in: set[str] = set()
        self._after_built_ins: dict[str, bytes | None] = {}

    @property
    def version(self) -> str:
        return self.release.get_version("vllm") or "unknown"

    def read_file(self, path: str) -> bytes | None:
        return self._files[path] if path in self._files else self.release.read_original(path)

    read_original = read_file

    def get_version(self, package: str) -> str | None:
        return self.release.get_version(package) if self.has_package(package) else None

    def list_paths(self, package: str) -> Iterable[str]:
        patched_paths = (path for path in self._files if split_path(path)[0] == package)
        paths = {*self.release.list_paths(package), *patched_paths}
        return sorted(path for path in paths if self._files.get(path, b"") is not None)

    def find_files_by_name(self, package: str, name: str) -> list[str]:
        return [path for path in self.list_paths(package) if path.endswith(f"/{name}")]

    def get_history(self, path: str) -> FileHistory:
        authors = frozenset(self.authors.get(path, ()))
        version = self.release.get_version(split_path(path)[0]) or ""
        built_in = authors & self._built_in
        return FileHistory(version, self.release.read_original(path), built_in, authors - built_in)

    def push_files(self, patch_id: str, files: Mapping[str, bytes | None]) -> None:
        self._files.update(files)
        for path in files:
            self.authors.setdefault(path, []).append(patch_id)

    def push_patches(
        self, patches: Sequence[Patch], applied_ids: Iterable[str], architectures: Architectures
    ) -> Plan:
        """Apply `patches` with the planner, without merging, and skip those that drift.

        Requirements on `applied_ids`, the patches that are already on the stack, count as
        satisfied.
        """
        satisfied_ids = set(applied_ids)
        standalone_patches = [
            replace(
                patch,
                requires=tuple(
                    patch_id for patch_id in patch.requires if patch_id not in satisfied_ids
                ),
            )
            for patch in patches
        ]
        self._built_in.update(patch.id for patch in patches if patch.built_in)
        plan = make_plan(standalone_patches, self, lambda: architectures)
        for path, change in plan.changes.items():
            if not isinstance(change.planned_content, BuiltFile):
                self._files[path] = change.planned_content
                self.authors.setdefault(path, []).extend(change.authors)
                if self._built_in.issuperset(self.authors[path]):
                    self._after_built_ins[path] = change.planned_content
        return plan

    def copy_without_patches(self) -> PatchStack:
        return PatchStack(self.release, self.has_package)

    def copy_without_built_ins(self) -> PatchStack:
        """Return the stack that running `patch` on only the user's patches so far would produce."""
        stack = self.copy_without_patches()
        stack._files = dict(self._files)
        for path, content in self._after_built_ins.items():
            reverted = merge_versions(
                content, self.release.read_original(path), self.read_file(path)
            )
            if reverted.is_clean:
                stack._files[path] = reverted.content
        return stack


@dataclass(frozen=True)
class DiffApplication:
    resolved: ResolvedDiff
    files: dict[str, bytes | None]
    """The files that the diff changes. Empty if the stack already contains the entire diff."""
    revisions: list[FileRevision]
    """The same files with their previous content. A renamed file is a single revision."""
    is_partially_applied: bool
    files_after_section: list[dict[str, bytes | None]]
    """The value of `files` after each section, if several sections change the same file."""


def try_apply_diff(
    diff: Diff, stack: PatchStack, *, is_base: bool = False
) -> DiffApplication | Drift:
    """Return the effect of `diff` on `stack`, or the Drift error. `stack` is not modified."""
    try:
        resolved = resolve_paths(diff, stack)
        sections = resolved.changes
        apply_sections = partial(
            apply_changes,
            diff,
            read_file=stack.read_file,
            is_base=is_base,
            get_history=stack.get_history,
        )
        applied = apply_sections(sections)
        is_series = len({section.new or section.old for section in sections}) < len(sections)
        prefix_count = len(sections) if is_series and not applied.already_applied_count else 0
        files_after_section = [
            apply_sections(sections[: index + 1]).files for index in range(prefix_count)
        ]
    except Drift as drift:
        return drift
    files = dict(applied.files)
    revisions = _build_revisions(resolved, files, stack)
    return DiffApplication(
        resolved, files, revisions, bool(applied.already_applied_count), files_after_section
    )


def get_diff_paths(diff: Diff, stack: PatchStack) -> set[str]:
    """Return the paths of the files that `diff` changes, even if its hunks do not apply."""
    try:
        sections = resolve_paths(diff, stack).changes
    except Drift:
        return set()
    return {path for section in sections for path in (section.old, section.new) if path}


def _build_revisions(
    resolved: ResolvedDiff, files: dict[str, bytes | None], stack: PatchStack
) -> list[FileRevision]:
    original_paths: dict[str, str] = {}
    for change in resolved.changes:
        if change.old and change.new and change.old != change.new and not change.is_copy:
            original_paths[change.new] = original_paths.pop(change.old, change.old)
    renamed = {
        new: old
        for new, old in original_paths.items()
        if files.get(old, b"") is None
        and files.get(new) is not None
        and stack.read_file(new) is None
    }
    return [
        FileRevision(renamed[path], path, stack.read_file(renamed[path]), after)
        if path in renamed
        else FileRevision.from_contents(path, stack.read_file(path), after)
        for path, after in files.items()
        if path not in renamed.values()
    ]
