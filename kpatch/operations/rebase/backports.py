"""Decide whether a conflicting backport landed upstream, before the code changed again.

The pull requests and commits that a diff names only select the commits to read. The evidence is
always a release or a commit whose files contain the entire diff, because the user may have edited
the diff, or may only refer to a pull request.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from kpatch.diffs.merge import merge_versions
from kpatch.diffs.model import FileChange
from kpatch.diffs.parser import Diff
from kpatch.diffs.writer import FileRevision
from kpatch.environment.tested_releases import RELEASES, parse_version
from kpatch.errors import KpatchError
from kpatch.operations.rebase.patch_stack import DiffApplication, PatchStack, try_apply_diff
from kpatch.operations.rebase.rebase_file import MoveDetector
from kpatch.operations.rebase.repository import Commit, CommitSources, Repository
from kpatch.planning.sources import Sources

_PULL_REQUEST = re.compile(r"(?:#|/pull/|\bPR[ :-]*)(\d+)\b", re.IGNORECASE)
_PULL_REQUEST_IN_FILE_NAME = re.compile(r"(?:pr[-_]?|(?<!\d)(?=[1-9]\d{3}))(\d+)", re.IGNORECASE)
_COMMIT_HASH = re.compile(r"\b[0-9a-f]{7,64}\b")
_REVERT = re.compile(r"revert|roll(s|ed|ing)? ?back|back(s|ed|ing)? ?out|\bundo", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_TITLE_LENGTH = 50
"""The length of the prefix by which titles are compared, because GitHub truncates a revert's."""


class Evidence(NamedTuple):
    is_upstream: bool = False
    description: str = ""


@dataclass(frozen=True)
class Backport:
    diff: Diff
    changes: Sequence[FileChange]
    """The sections of the diff, with resolved paths."""
    revisions: Sequence[FileRevision]
    """The effect of the diff on the old release. Empty if it does not apply there."""
    find_new_paths: Callable[[], Sequence[str]]
    """Returns the files of the new release to which upstream has moved the diff's code."""

    @property
    def paths(self) -> set[str]:
        return {path for change in self.changes for path in (change.old, change.new) if path}

    def get_lines(self, sign: str) -> set[str]:
        """Return the stripped lines that the diff adds (`+`), removes (`-`) or keeps (` `)."""
        lines = (line for change in self.changes for hunk in change.hunks for line in hunk.lines)
        return {text.strip() for line_sign, text in lines if line_sign == sign} - {""}

    def find_state(
        self, sources: Sources, move_detector: MoveDetector | None = None
    ) -> Literal["present", "absent", "unknown"]:
        """Return whether `sources` has the entire change, or lacks a part that still merges."""
        stack = PatchStack(sources, lambda package: sources.get_version(package) is not None)
        application = try_apply_diff(self.diff, stack)
        if (
            isinstance(application, DiffApplication)
            and list(application.resolved.changes) == list(self.changes)
            and not application.files
        ):
            return "present"
        state: Literal["present", "unknown"] = "present" if self.revisions else "unknown"
        for revision in self.revisions:
            content = stack.read_file(revision.path)
            if content is None and move_detector and revision.before and revision.after:
                new_path = move_detector.find_renamed_path(revision.path, revision.before)
                content = stack.read_file(new_path) if new_path else None
            merged = merge_versions(revision.before, revision.after, content)
            if revision.old not in (None, revision.path) or not merged.is_clean:
                state = "unknown"
            elif merged.content != content:
                return "absent"
        return state


class _References:
    """The pull request numbers, commit hashes and titles that identify a change."""

    def __init__(self, diff: Diff) -> None:
        header = "".join(diff.lines[: diff.changes[0].span.start])
        self.numbers = {
            *_PULL_REQUEST.findall(header),
            *_PULL_REQUEST_IN_FILE_NAME.findall(diff.path.stem),
        }
        self.hashes = set(_COMMIT_HASH.findall(f"{diff.path.stem} {header}"))
        self._titles: set[str] = set()
        self._add_title(diff.header.why.partition("\n")[0])

    def add_commit(self, commit: Commit) -> None:
        self.numbers.update(_PULL_REQUEST.findall(commit.subject)[-1:])
        self.hashes.add(commit.hash[:7])
        self._add_title(commit.subject)

    def matches_commit(self, commit: Commit) -> bool:
        text = f"{commit.hash} {commit.message}"
        return (
            any(title in commit.subject for title in self._titles)
            or any(commit_hash in text for commit_hash in self.hashes)
            or any(number in text and re.search(rf"\b{number}\b", text) for number in self.numbers)
        )

    def _add_title(self, subject: str) -> None:
        title = re.sub(r"( \(#\d+\))+$", "", subject.strip())[:_TITLE_LENGTH]
        if " " in title:
            self._titles.add(title)


class BackportFinder:
    def __init__(
        self,
        old_release: Sources,
        new_release: Sources,
        open_release: Callable[[str], Sources],
        repository: Repository | None,
    ) -> None:
        self._old_release, self._new_release = old_release, new_release
        self._old_version = old_release.get_version("vllm") or "unknown"
        self._new_version = new_release.get_version("vllm") or "unknown"
        self._open_release = cache(open_release)
        self._get_move_detector = cache(
            lambda version: MoveDetector(old_release, self._open_release(version))
        )
        self._repository = repository
        self._versions = [
            version
            for version in reversed(RELEASES)
            if parse_version(self._old_version)
            < parse_version(version)
            < parse_version(self._new_version)
        ]
        self.warnings: list[str] = []

    def find_evidence(self, backport: Backport) -> Evidence:
        """Return whether the new release has `backport`, or else what the user should know."""
        references = _References(backport.diff)
        # Do not download releases for the user's own diffs.
        is_backport = bool(references.numbers or references.hashes)
        evidence, is_reverted = Evidence(), False
        if self._repository:
            evidence, is_reverted = self._search_repository(self._repository, backport, references)
        if evidence.is_upstream or is_reverted or not is_backport:
            return evidence
        release_evidence = self._search_releases(backport)
        return release_evidence if release_evidence.description else evidence

    def _search_repository(
        self, repository: Repository, backport: Backport, references: _References
    ) -> tuple[Evidence, bool]:
        """Return the evidence in the clone, and whether it has a revert of `backport`."""
        tag = repository.find_tag(self._new_version)
        name = (tag or "").removeprefix("refs/tags/")
        if tag is None or parse_version(name) <= parse_version(self._old_version):
            self._warn(
                f"{repository.directory} has no tag of a release after {self._old_version}, up to "
                f"{self._new_version}. Run `git fetch --tags` there."
            )
            return Evidence(), False
        has_new_tag = parse_version(name) == parse_version(self._new_version)
        commits = repository.list_commits(tag, repository.find_tag(self._old_version))
        history = _BackportHistory(repository, backport, references)
        for commit in commits:
            history.add_commit(commit)
        if history.landed and not has_new_tag:
            # The new release may have any revert that follows the tag.
            for commit in repository.list_commits("HEAD", tag):
                if _REVERT.search(commit.message):
                    history.add_commit(commit)
        if history.reverted:
            return Evidence(False, f"{_describe_commit(history.reverted)} reverted it"), True
        if history.landed:
            description = f"{name} contains {_describe_commit(history.landed)}"
            detect_revert = self._has_restored_lines if has_new_tag else self._may_be_reverted
            is_reverted = detect_revert(backport, CommitSources(repository, history.landed.hash))
            return self._build_evidence(description, is_reverted), is_reverted
        if history.different:
            commit_name = _describe_commit(history.different)
            return Evidence(False, f"{name} contains {commit_name}, but the diff differs"), False
        if repository.is_shallow:
            self._warn(
                f"{repository.directory} is a shallow clone, so it may lack the commits of your "
                "backports. Run `git fetch --unshallow --tags` there."
            )
        return Evidence(), False

    def _search_releases(self, backport: Backport) -> Evidence:
        """Search from the newest release backwards, to see a revert before the change."""
        was_absent = False
        for version in list(self._versions):
            try:
                sources = self._open_release(version)
                state = backport.find_state(sources, self._get_move_detector(version))
            except KpatchError as error:
                # An earlier release is no evidence if this one may have reverted the change.
                self._warn(f"Cannot search vLLM {version} for backports: {error.message}")
                self._versions = self._versions[: self._versions.index(version)]
                break
            if state == "present":
                is_reverted = was_absent or self._may_be_reverted(backport, sources)
                return self._build_evidence(f"{version} has this change", is_reverted)
            was_absent |= state == "absent"
        return Evidence()

    def _build_evidence(self, description: str, may_be_reverted: bool) -> Evidence:
        if may_be_reverted:
            return Evidence(False, f"{description}, but {self._new_version} may have reverted it")
        return Evidence(True, description)

    def _has_restored_lines(self, backport: Backport, landed: Sources) -> bool:
        """Return whether the new release has a line that the change removed from `landed`."""
        removed_lines = backport.get_lines("-") - _read_lines(landed, backport)
        return not removed_lines.isdisjoint(_read_lines(self._new_release, backport))

    def _may_be_reverted(self, backport: Backport, landed: Sources) -> bool:
        """Return whether the new release looks reverted, when its commits cannot be read.

        That is so if removed lines are back, or if the added code is gone but its context is not.
        """
        old_lines = _read_lines(self._old_release, backport)
        new_lines = _read_lines(self._new_release, backport)
        added_lines = backport.get_lines("+") - backport.get_lines("-")

        def has_remainder(added: set[str], old: set[str], new: set[str]) -> bool:
            return len((added - old) & new) * 2 >= max(len(added - old), 1)

        line_sets = (added_lines, old_lines, new_lines)
        word_sets = (set(_WORD.findall(" ".join(lines))) for lines in line_sets)
        has_additions = not added_lines or has_remainder(*line_sets) or has_remainder(*word_sets)
        has_context = has_remainder(backport.get_lines(" "), set(), new_lines)
        return (has_context and not has_additions) or self._has_restored_lines(backport, landed)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


class _BackportHistory:
    """Follows a backport through the commits of a clone: its merge, reverts and relands."""

    def __init__(self, repository: Repository, backport: Backport, references: _References) -> None:
        self._repository, self._backport, self._references = repository, backport, references
        self.landed: Commit | None = None
        self.reverted: Commit | None = None
        self.different: Commit | None = None
        """The first commit that the diff names, whose files do not contain the diff."""

    def add_commit(self, commit: Commit) -> None:
        is_related = self._references.matches_commit(commit)
        if self.landed is None:
            if is_related and self._has_backport(commit.hash):
                self.landed, self.reverted = commit, None
                self._references.add_commit(commit)
            elif is_related and _REVERT.search(commit.subject):
                self.different = None
            elif is_related and not self.different:
                self.different = commit
        elif (
            _REVERT.search(commit.message if is_related else commit.subject)
            and (is_related or self._follows_backport(commit))
            and not self._has_backport(commit.hash)
        ):
            self.landed, self.reverted = None, commit
            self._references.add_commit(commit)

    def _follows_backport(self, commit: Commit) -> bool:
        """Return whether `commit` changes the backport's files while they still contain it."""
        return (
            bool(commit.parent)
            and not self._backport.paths.isdisjoint(self._repository.list_changed_paths(commit))
            and self._has_backport(commit.parent)
        )

    def _has_backport(self, revision: str) -> bool:
        return self._backport.find_state(CommitSources(self._repository, revision)) == "present"


def _describe_commit(commit: Commit) -> str:
    numbers = _PULL_REQUEST.findall(commit.subject)
    return f"commit {commit.hash[:10]}" + (f" (#{numbers[-1]})" if numbers else "")


def _read_lines(sources: Sources, backport: Backport) -> set[str]:
    contents = map(sources.read_original, {*backport.paths, *backport.find_new_paths()})
    text = b"\n".join(filter(None, contents)).decode(errors="surrogateescape")
    return set(map(str.strip, text.split("\n")))
