"""Read the tags, commits and files of a git clone of vLLM. The clone is never modified."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kpatch.environment.tested_releases import parse_version
from kpatch.errors import KpatchError
from kpatch.paths import CSRC, VLLM

_RELEASE_TAG = re.compile(r"v\d+(\.\d+)+(\.post\d+)?")
_REPOSITORY_HINT = "Pass --repo with a clone of https://github.com/vllm-project/vllm."
# The first two stop a partial clone from fetching its missing objects.
_GIT_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_LITERAL_PATHSPECS": "1"}


class Commit(NamedTuple):
    hash: str
    parent: str
    """The hash of the first parent, or an empty string if the clone has none."""
    message: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


class Repository:
    """A clone of vLLM. Only names that git itself has listed are passed to it as revisions."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.list_commits = cache(self._list_commits)
        self.list_changed_paths = cache(self._list_changed_paths)
        self.read_file = cache(self._read_file)
        self.is_shallow = self._read_text("rev-parse", "--is-shallow-repository") == "true\n"
        self._tags = self._read_text("for-each-ref", "--format=%(refname)", "refs/tags/v*").split()
        newest_tags = sorted(self._tags, key=lambda tag: parse_version(tag.rpartition("/")[2]))[-1:]
        if not any(
            self.read_file(revision, f"{VLLM}/__init__.py") is not None
            for revision in (*newest_tags, "HEAD")
        ):
            raise KpatchError(f"{directory} is not a clone of vLLM.", hint=_REPOSITORY_HINT)

    def find_tag(self, version: str) -> str | None:
        """Return the full name of the tag of `version`, or else of the newest earlier release."""
        limit = parse_version(version)
        versions = {tag: parse_version(tag.removeprefix("refs/tags/")) for tag in self._tags}
        tags = [
            tag
            for tag, tag_version in versions.items()
            if tag_version == limit
            or (tag_version < limit and _RELEASE_TAG.fullmatch(tag.removeprefix("refs/tags/")))
        ]
        return max(tags, key=versions.__getitem__, default=None)

    def list_paths(self, revision: str, directory: str) -> list[str]:
        options = ["-r", "-z", "--name-only", "--full-tree"]
        return self._read_text("ls-tree", *options, revision, "--", directory).split("\0")[:-1]

    def _list_commits(self, revision: str, excluded_revision: str | None) -> list[Commit]:
        """Return the commits in `revision` but not in `excluded_revision`, oldest first."""
        options = ["--topo-order", "--reverse", "--ignore-missing", "--format=%x00%H %P%n%B"]
        exclusions = [f"^{excluded_revision}"] if excluded_revision else []
        commits = []
        output = self._read_text(
            "log", "--no-show-signature", *options, revision, *exclusions, "--"
        )
        for entry in output.split("\0")[1:]:
            hashes, _, message = entry.partition("\n")
            commit_hash, parent_hash = hashes.split(" ")[:2]
            commits.append(Commit(commit_hash, parent_hash, message))
        return commits

    def _list_changed_paths(self, commit: Commit) -> list[str]:
        options = ["-r", "-z", "--name-only", "--no-renames"]
        return self._read_text("diff-tree", *options, commit.parent, commit.hash).split("\0")[:-1]

    def _read_file(self, revision: str, path: str) -> bytes | None:
        entry = self._read_text("ls-tree", "--full-tree", revision, "--", path).split()
        return self._run_git("cat-file", "blob", entry[2]) if entry[1:2] == ["blob"] else None

    def _read_text(self, *arguments: str) -> str:
        return self._run_git(*arguments).decode(errors="surrogateescape")

    def _run_git(self, *arguments: str) -> bytes:
        # In a git hook, these variables name the user's own repository.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
        }
        try:
            process = subprocess.run(
                ["git", "-C", self.directory.absolute(), *arguments],
                env={**inherited, **_GIT_VARIABLES},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except FileNotFoundError:
            raise KpatchError("--repo needs git on PATH.", hint="Install git.") from None
        if process.returncode:
            raise KpatchError(
                f"git cannot read {self.directory}: "
                f"{process.stderr.decode(errors='replace').strip()}",
                hint=f"{_REPOSITORY_HINT} It must not be a partial clone (--filter).",
            )
        return process.stdout


class CommitSources(NamedTuple):
    """The files of one commit, as `Sources`."""

    repository: Repository
    revision: str

    def get_version(self, package: str) -> str | None:
        return self.revision if package in (VLLM, CSRC) else None

    def list_paths(self, package: str) -> Iterable[str]:
        return self.repository.list_paths(self.revision, package)

    def read_original(self, path: str) -> bytes | None:
        return self.repository.read_file(self.revision, path)
