"""Rebase diffs in order, advancing the patch stacks of the old and new releases together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from kpatch.api.patch import Patch
from kpatch.diffs.line_mapping import matches_git_hash
from kpatch.diffs.merge import MergeLabels, merge_versions
from kpatch.diffs.parser import Diff, read_diff
from kpatch.diffs.path_resolver import resolve_paths
from kpatch.diffs.rewrite import iter_rewritten_diffs
from kpatch.diffs.writer import FileRevision, format_hunks
from kpatch.errors import Drift, KpatchError
from kpatch.operations.rebase.backports import Backport, BackportFinder, Evidence
from kpatch.operations.rebase.conflicts import ConflictFiles, ConflictResolver
from kpatch.operations.rebase.patch_stack import (
    DiffApplication,
    PatchStack,
    get_diff_paths,
    try_apply_diff,
)
from kpatch.operations.rebase.rebase_file import MoveDetector, RebasedFile, rebase_file
from kpatch.operations.rebase.results import UNRESOLVED_STATUSES, Conflict, RebaseStatus
from kpatch.operations.rebase.saved_state import RebaseState
from kpatch.paths import is_native_path

_Files = Mapping[str, bytes | None]


@dataclass(frozen=True)
class DiffRebase:
    """The planned result of rebasing one diff. Nothing is saved at this stage."""

    status: RebaseStatus
    reason: str = ""
    text: bytes | None = None
    """The rewritten diff, or None if the diff is not rewritten."""
    files: _Files = field(default_factory=dict)
    """The files that the diff changes in the new release."""
    conflicts: tuple[Conflict, ...] = ()
    is_obsolete: bool = False
    """No hunk of the diff is still needed, and its old text would drift."""
    has_missing_packages: bool = False
    """The diff has sections for packages that the releases do not contain."""

    @property
    def is_resolved(self) -> bool:
        return self.status not in UNRESOLVED_STATUSES


class DiffRebaser:
    """Rebases the diffs of a stack. Call `rebase_diff` for each diff, in application order."""

    def __init__(
        self,
        old_stack: PatchStack,
        new_stack: PatchStack,
        state: RebaseState,
        backport_finder: BackportFinder,
    ) -> None:
        self._backport_finder = backport_finder
        self._old_stack, self._new_stack = old_stack, new_stack
        self._state = state
        self._move_detector = MoveDetector(old_stack.release, new_stack.release)
        self._unresolved_paths: dict[str, set[str]] = {}
        self.warnings: list[str] = []

    def rebase_diff(self, patch: Patch, original: bytes) -> DiffRebase:
        diff = read_diff(patch.path, original)
        if self._should_ignore_csrc(patch, diff):
            diff = replace(diff, ignores_csrc=True)
        paths = get_diff_paths(diff, self._old_stack)
        if patch.id in self._state.dropped:
            rebase = self._drop_diff(patch, diff)
        else:
            rebase = self._plan_diff_rebase(patch, diff, original, paths)
        if rebase.is_resolved:
            self._new_stack.push_files(patch.id, rebase.files)
        else:
            self._unresolved_paths[patch.id] = paths
        return rebase

    def _should_ignore_csrc(self, patch: Patch, diff: Diff) -> bool:
        """Return whether to copy the sections for csrc/ unchanged, because they fit no release.

        That is allowed for a partial diff, and for files that belong to another project.
        """
        stacks = (self._old_stack, self._new_stack)
        paths = list(filter(is_native_path, get_diff_paths(diff, self._old_stack)))
        if not paths or not all(isinstance(try_apply_diff(diff, stack), Drift) for stack in stacks):
            return False
        has_file = any(stack.read_file(path) is not None for stack in stacks for path in paths)
        return patch.edit_without_csrc is not None or not has_file

    def _drop_diff(self, patch: Patch, diff: Diff) -> DiffRebase:
        """Mark a diff as obsolete.

        It is still pushed on the old stack, so that later diffs merge with upstream's version.
        """
        old_result = try_apply_diff(diff, self._old_stack)
        application = (
            old_result
            if isinstance(old_result, DiffApplication)
            else self._apply_by_line_numbers(patch, diff)
        )
        if application:
            self._push_on_old_stack(patch.id, application.revisions)
        return DiffRebase("upstream", "dropped", is_obsolete=True)

    def _plan_diff_rebase(
        self, patch: Patch, diff: Diff, original: bytes, paths: set[str]
    ) -> DiffRebase:
        old_result, new_result = (
            try_apply_diff(diff, self._old_stack),
            try_apply_diff(diff, self._new_stack),
        )
        if isinstance(old_result, DiffApplication) and not old_result.resolved.changes:
            packages = ", ".join(
                [*old_result.resolved.missing_packages, *old_result.resolved.ineffective]
            )
            reason = f"it changes {packages or 'files'}, which these releases do not contain"
            return DiffRebase("unchanged", reason, has_missing_packages=True)
        unresolved_requirements = [
            patch_id for patch_id in patch.requires if patch_id in self._unresolved_paths
        ]
        if isinstance(new_result, DiffApplication) and _is_written_for_new_release(
            original, old_result, new_result
        ):
            self._push_on_old_stack(patch.id, new_result.revisions)
            if not unresolved_requirements:
                return self._keep_unchanged(new_result)
        else:
            if isinstance(old_result, Drift):
                old_result = self._apply_by_line_numbers(patch, diff) or old_result
            if isinstance(old_result, DiffApplication):
                self._push_on_old_stack(patch.id, old_result.revisions)
        if blocking_ids := unresolved_requirements or self._find_unresolved_dependencies(
            diff, paths
        ):
            return DiffRebase("waiting", f"it depends on {', '.join(blocking_ids)}")
        if isinstance(old_result, Drift):
            versions = f"neither {self._old_stack.version} nor {self._new_stack.version}"
            reason = f"it applies to {versions}, so it cannot be merged: {old_result}"
            return _add_evidence(DiffRebase("conflict", reason), self._find_evidence(diff))
        if not old_result.files:
            return DiffRebase(
                "upstream", f"{self._old_stack.version} already had this change", is_obsolete=True
            )
        return self._merge_diff(patch, diff, original, old_result, new_result)

    def _merge_diff(
        self,
        patch: Patch,
        diff: Diff,
        original: bytes,
        old_result: DiffApplication,
        new_result: DiffApplication | Drift,
    ) -> DiffRebase:
        labels = MergeLabels(self._old_stack.version, patch.path.name, self._new_stack.version)
        merges = [
            rebase_file(revision, self._new_stack, self._move_detector, labels)
            for revision in old_result.revisions
        ]
        conflict_files = ConflictFiles(self._state, patch.id, original)
        resolver = ConflictResolver(conflict_files, self._new_stack, self._move_detector)
        is_resolved_manually = bool(conflict_files.list_paths())
        find_evidence = cache(lambda: self._find_evidence(diff, merges))
        # Search first if possible, so that no conflict file is written for an upstream diff.
        is_clean = all(file.merged.is_clean for file in merges)
        if not (is_clean or is_resolved_manually) and find_evidence().is_upstream:
            return _add_evidence(DiffRebase("conflict"), find_evidence())
        resolved_files, conflicts = resolver.resolve_merges(merges)
        if conflicts:
            conflict_paths = ", ".join(conflict.path for conflict in conflicts)
            rebase = DiffRebase("conflict", f"in {conflict_paths}", conflicts=tuple(conflicts))
            return _add_evidence(rebase, find_evidence())
        merged_files = {
            path: content for file in resolved_files for path, content in file.files.items()
        }
        files = {
            path: content
            for path, content in merged_files.items()
            if content != self._new_stack.read_file(path)
        }
        self.warnings += (
            self._iter_copy_warnings(patch, resolved_files, files)
            if not is_resolved_manually
            else ()
        )
        if isinstance(new_result, DiffApplication) and new_result.files == files:
            return self._keep_unchanged(new_result)
        if not files and not old_result.resolved.missing_packages:
            return self._mark_upstream(diff, original, old_result, resolved_files)
        revision_pairs = [(file.old_revision, file.revision) for file in resolved_files]
        texts = self._rewrite_diff(diff, original, old_result, revision_pairs)
        if (text := self._find_matching_text(files, diff, texts)) is None:
            return DiffRebase(
                "conflict", "the merge succeeded, but no diff reproduces the merged files exactly"
            )
        notes = [
            *(["resolved manually"] if is_resolved_manually else []),
            *_iter_notes(resolved_files),
        ]
        has_missing_packages = bool(old_result.resolved.missing_packages)
        return DiffRebase(
            "refreshed", "; ".join(notes), text, files, has_missing_packages=has_missing_packages
        )

    def _find_evidence(self, diff: Diff, merges: Sequence[RebasedFile] = ()) -> Evidence:
        """Search the history between the releases for `diff`, if it changes only vLLM."""
        try:
            resolved = resolve_paths(diff, self._old_stack)
        except Drift:
            return Evidence()
        if resolved.missing_packages:
            return Evidence()
        revisions = [file.old_revision for file in merges]

        @cache
        def find_new_paths() -> list[str]:
            return [
                path
                for file in merges
                if not file.merged.is_clean or file.is_renamed_upstream
                for path in (file.target, *file.find_move_destinations(self._move_detector))
            ]

        backport = Backport(diff, resolved.changes, revisions, find_new_paths)
        return self._backport_finder.find_evidence(backport)

    def _iter_copy_warnings(
        self, patch: Patch, resolved_files: Sequence[RebasedFile], files: _Files
    ) -> Iterator[str]:
        """Yield a warning for each file that upstream copied.

        The server may run any of the copies.
        """
        for file in resolved_files:
            if file.old_revision.old == file.target and files.get(file.target):
                copies = self._move_detector.find_copies(
                    file.target, file.old_revision.before or b""
                )
                if unpatched_copies := [path for path in copies if path not in files]:
                    yield (
                        f"{patch.id} still changes {file.target}, which upstream has copied to "
                        f"{', '.join(unpatched_copies)}. Check which of them your server runs."
                    )

    def _keep_unchanged(self, new_result: DiffApplication) -> DiffRebase:
        if (has_missing_packages := bool(new_result.resolved.missing_packages)) or new_result.files:
            return DiffRebase(
                "unchanged", files=new_result.files, has_missing_packages=has_missing_packages
            )
        return DiffRebase(
            "upstream", f"{self._new_stack.version} has this change, so you can delete the diff"
        )

    def _mark_upstream(
        self,
        diff: Diff,
        original: bytes,
        old_result: DiffApplication,
        resolved_files: list[RebasedFile],
    ) -> DiffRebase:
        """Rewrite the diff with the new context lines, so that `apply` also reports `upstream`."""
        reason = f"{self._new_stack.version} has this change, so you can delete the diff"
        reverted = [
            merge_versions(file.old_revision.after, file.old_revision.before, file.theirs)
            for file in resolved_files
        ]
        revision_pairs = [
            (
                file.old_revision,
                FileRevision.from_contents(file.target, before.content, file.theirs),
            )
            for file, before in zip(resolved_files, reverted, strict=True)
        ]
        if all(result.is_clean for result in reverted):
            texts = self._rewrite_diff(diff, original, old_result, revision_pairs)
            if text := self._find_matching_text({}, diff, texts):
                return DiffRebase("upstream", reason, text)
        return DiffRebase(
            "upstream", f"no hunk is still needed on {self._new_stack.version}", is_obsolete=True
        )

    def _rewrite_diff(
        self,
        diff: Diff,
        original: bytes,
        old_result: DiffApplication,
        revision_pairs: Sequence[tuple[FileRevision, FileRevision]],
    ) -> Iterator[bytes]:
        sections = old_result.resolved.changes
        return iter_rewritten_diffs(
            diff,
            original,
            sections,
            old_result.files_after_section,
            revision_pairs,
            self._new_stack.version,
        )

    def _find_matching_text(
        self, files: _Files, diff: Diff, texts: Iterable[bytes]
    ) -> bytes | None:
        """Return the first of `texts` that produces exactly `files` on the new stack, or None."""
        for text in texts:
            try:
                candidate = replace(read_diff(diff.path, text), ignores_csrc=diff.ignores_csrc)
                application = try_apply_diff(candidate, self._new_stack)
            except KpatchError:
                continue
            if isinstance(application, DiffApplication) and application.files == files:
                return text
        return None

    def _apply_by_line_numbers(self, patch: Patch, diff: Diff) -> DiffApplication | None:
        """Apply a diff without context by its line numbers, assuming that FROM is its base."""
        has_context = any(hunk.has_context for change in diff.changes for hunk in change.hunks)
        base = diff.header.base
        if has_context or (
            base and not base.matches_version(self._old_stack.get_version(base.package) or "")
        ):
            return None
        base_stack = self._old_stack if patch.requires else self._old_stack.copy_without_built_ins()
        application = try_apply_diff(diff, base_stack, is_base=True)
        if isinstance(application, Drift):
            return None
        # If the diff has a hash for the original file, that hash must match.
        hashes = {
            change.old: change.blob_hashes[0] for change in reversed(application.resolved.changes)
        }
        for revision in application.revisions:
            expected_hash = hashes.get(revision.old, "")
            if (
                revision.before
                and expected_hash.strip("0")
                and not matches_git_hash(revision.before, expected_hash)
            ):
                return None
        return application

    def _push_on_old_stack(self, patch_id: str, revisions: Sequence[FileRevision]) -> None:
        """Merge a diff into the old stack, even an already rebased one, for later diffs to use."""
        for revision in revisions:
            source = revision.old or revision.path
            merged = merge_versions(
                revision.before, revision.after, self._old_stack.read_file(source)
            )
            if merged.is_clean:
                self._old_stack.push_files(patch_id, {source: None, revision.path: merged.content})

    def _find_unresolved_dependencies(self, diff: Diff, paths: set[str]) -> list[str]:
        """Return the ids of the unresolved diffs that `diff` may depend on."""
        overlapping_ids = [
            patch_id
            for patch_id, other_paths in self._unresolved_paths.items()
            if other_paths & paths
        ]
        if overlapping_ids and isinstance(
            try_apply_diff(diff, self._old_stack.copy_without_patches()), Drift
        ):
            return overlapping_ids
        return []


def _add_evidence(conflict: DiffRebase, evidence: Evidence) -> DiffRebase:
    if evidence.is_upstream:
        return DiffRebase("upstream", evidence.description, is_obsolete=True)
    return replace(
        conflict, reason="; ".join(filter(None, [evidence.description, conflict.reason]))
    )


def _is_written_for_new_release(
    original: bytes, old_result: DiffApplication | Drift, new_result: DiffApplication
) -> bool:
    """Return whether a diff that applies to the new release should be used there as written.

    That is so if it is already rebased, or if it does not fully take effect on the old release.
    """
    if isinstance(old_result, Drift) or old_result.is_partially_applied or not old_result.files:
        return True

    def is_written_for(application: DiffApplication) -> bool:
        text = original.replace(b"\r\n", b"\n")
        return bool(application.files) and all(
            format_hunks(revision) in text for revision in application.revisions
        )

    return is_written_for(new_result) and not is_written_for(old_result)


def _iter_notes(resolved_files: Sequence[RebasedFile]) -> Iterator[str]:
    for file in resolved_files:
        if file.is_renamed_upstream:
            yield f"upstream renamed {file.old_revision.old} to {file.source}"
        elif file.revision.is_empty and not file.old_revision.is_empty:
            yield f"the section for {file.target} is no longer needed"
