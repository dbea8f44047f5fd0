"""The saved state of a rebase in progress: a hidden directory with original diffs and conflicts."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from kpatch.errors import KpatchError
from kpatch.operations.atomic_files import write_atomically
from kpatch.paths import compute_sha256

STATE_DIRECTORY = ".kpatch-rebase"
# The state directory is created and deleted atomically, by renaming it from and to this name. A
# leftover directory with this name can always be deleted.
_TEMPORARY_DIRECTORY = f"{STATE_DIRECTORY}.tmp"
_STATE_FILE = "state.json"
_ADDED_DIFF_FILE = "added"
_FORMAT = 1


@contextmanager
def lock_directories(directories: Iterable[Path], on_wait: Callable[[], None]) -> Iterator[None]:
    """Lock each existing directory exclusively, and call `on_wait` before blocking."""
    with ExitStack() as exit_stack:
        for directory in sorted(
            {directory.resolve() for directory in directories if directory.exists()}
        ):
            descriptor = os.open(directory, os.O_RDONLY)
            exit_stack.callback(os.close, descriptor)
            with suppress(OSError):  # Not every file system supports locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            shutil.rmtree(directory / _TEMPORARY_DIRECTORY, ignore_errors=True)
        yield


@dataclass
class RebaseState:
    """A rebase in progress. Nothing is written to disk until there is state to preserve."""

    directory: Path
    old: str
    new: str
    stack: list[str]
    """The ids that the first run selected."""
    to_resolve: list[str] = field(default_factory=list)
    versions: dict[str, list[str]] = field(default_factory=dict)
    """For each rewritten diff, the hash of its original, then of every version written since."""
    dropped: list[str] = field(default_factory=list)
    added: Path | None = None
    """The destination of the diff that `add` is rebasing.

    Until it applies, it is in `directory`.
    """
    added_text: bytes = b""
    repository: Path | None = None
    """The value of --repo, which `--continue` needs to reach the same results."""

    @classmethod
    def load_from_directories(cls, directories: Sequence[Path]) -> RebaseState | None:
        directory = next(
            (
                parent / STATE_DIRECTORY
                for parent in directories
                if (parent / STATE_DIRECTORY).exists()
            ),
            None,
        )
        if directory is None:
            return None
        try:
            fields = json.loads((directory / _STATE_FILE).read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError(f"expected format {_FORMAT}, got {fields['format']!r}")
            return cls(
                directory,
                str(fields["from"]),
                str(fields["to"]),
                list(map(str, fields["stack"])),
                list(map(str, fields["to_resolve"])),
                {name: list(map(str, hashes)) for name, hashes in fields["versions"].items()},
                list(map(str, fields.get("dropped", ()))),
                directory.parent.resolve() / added if (added := fields.get("added")) else None,
                (directory / _ADDED_DIFF_FILE).read_bytes() if added else b"",
                Path(repository) if (repository := fields.get("repo")) else None,
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _build_corruption_error(
                directory, f"{_STATE_FILE} cannot be read ({error})"
            ) from None

    def get_conflict_directory(self, patch_id: str) -> Path:
        return self.directory / "conflicts" / quote(patch_id.replace("/", "+"), safe="+ ")

    def has_conflict_files(self, patch_id: str) -> bool:
        return self.get_conflict_directory(patch_id).exists()

    def read_original(self, diff_path: Path) -> bytes:
        """Return the diff as it was before this rebase, or as it is now if the user edited it."""
        content = diff_path.read_bytes()
        original_hash, *written_hashes = self.versions.get(self._get_relative_path(diff_path)) or [
            ""
        ]
        if compute_sha256(content) not in written_hashes:
            return content
        backup_path = self.directory / "originals" / original_hash
        if not backup_path.is_file() or compute_sha256(backup_path.read_bytes()) != original_hash:
            raise _build_corruption_error(
                self.directory, f"the backup of {diff_path.name} is missing or corrupt"
            )
        return backup_path.read_bytes()

    def rewrite_diff(self, diff_path: Path, original: bytes, content: bytes) -> None:
        """Back up `original`, record both hashes, and then write `content` to `diff_path`."""
        if self.read_original(diff_path) != original:
            raise KpatchError(
                f"{diff_path} changed during the rebase.", hint="Run the command again."
            )
        if diff_path.read_bytes() == content:
            return
        self.save_state()
        write_atomically(self.directory / "originals" / compute_sha256(original), original)
        known_hashes = self.versions.get(self._get_relative_path(diff_path), [])
        earlier_hashes = known_hashes[1:] if known_hashes[:1] == [compute_sha256(original)] else []
        self.versions[self._get_relative_path(diff_path)] = [
            compute_sha256(original),
            *earlier_hashes,
            compute_sha256(content),
        ]
        self.save_state()
        write_atomically(diff_path, content)

    def restore_diffs(self) -> tuple[list[Path], list[Path]]:
        """Restore the original diffs.

        Return the restored paths, and the paths that were skipped because the user edited them.
        """
        paths = (Path(os.path.normpath(self._patch_directory / name)) for name in self.versions)
        originals = {path: self.read_original(path) for path in paths if path.is_file()}
        restored, skipped = [], []
        for path, original in originals.items():
            if compute_sha256(original) != self.versions[self._get_relative_path(path)][0]:
                skipped.append(path)
            elif path.read_bytes() != original:
                write_atomically(path, original)
                restored.append(path)
        return restored, skipped

    def save_state(self) -> None:
        fields = {
            "format": _FORMAT,
            "from": self.old,
            "to": self.new,
            "stack": self.stack,
            "to_resolve": self.to_resolve,
            "versions": self.versions,
            "dropped": self.dropped,
            "added": self.added and self.added.name,
            "repo": self.repository and str(self.repository),
        }
        directory = (
            self.directory
            if self.directory.exists()
            else self.directory.with_name(_TEMPORARY_DIRECTORY)
        )
        write_atomically(directory / _STATE_FILE, json.dumps(fields, indent=1).encode())
        if directory != self.directory:
            write_atomically(directory / ".gitignore", b"*\n")
            if self.added:
                write_atomically(directory / _ADDED_DIFF_FILE, self.added_text)
            directory.rename(self.directory)

    def delete_state(self) -> None:
        if self.directory.exists():
            shutil.rmtree(self.directory.rename(self.directory.with_name(_TEMPORARY_DIRECTORY)))

    @property
    def _patch_directory(self) -> Path:
        return self.directory.parent.resolve()

    def _get_relative_path(self, diff_path: Path) -> str:
        """Return a relative path, which stays valid if the checkout moves during a rebase."""
        return os.path.relpath(diff_path.parent.resolve() / diff_path.name, self._patch_directory)


def _build_corruption_error(directory: Path, reason: str) -> KpatchError:
    return KpatchError(
        f"{directory} is corrupt: {reason}.",
        hint="Nothing was changed. Move that directory elsewhere and run the rebase again. Diffs "
        "that are already rebased will not change.",
    )
