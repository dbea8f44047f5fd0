"""The transactional writer, which is the only code that writes to an install.

Each file is written to a staged file in the same directory and then renamed, so the target of a
link is never modified. The journals are written first and the records last. A process that is
killed in between leaves an unfinished record, from which `apply` or `revert` recovers.
"""

from __future__ import annotations

import errno
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from kpatch.errors import KpatchError
from kpatch.paths import STAGED_SUFFIX
from kpatch.store.transaction import Transaction


def commit_transaction(transaction: Transaction, warn: Callable[[str], None]) -> bool:
    """Commit `transaction`, skipping files that are up to date. Return whether anything changed."""
    return _TransactionWriter(transaction, warn).run_transaction()


def restore_files(
    files: Mapping[Path, bytes | None], modes: Mapping[Path, int] | None = None
) -> None:
    """Write `files` to undo a script's changes. None deletes a file.

    There is no journal, so the caller must keep its snapshot until this function returns.
    """
    for path, data in sorted(files.items(), key=lambda item: item[1] is not None):
        if data is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace_file(path, data, (modes or {}).get(path), durable=True)
        for bytecode_path in (*_find_bytecode(path), *_find_prefixed_bytecode(path)):
            bytecode_path.unlink(missing_ok=True)
        for directory in path.parents if data is None else ():
            if not _remove_if_empty(directory):
                break


def replace_links_with_copies(paths: Iterable[Path]) -> None:
    """Replace hard links and symlinks with copies, so that a script cannot write through them."""
    for path in paths:
        file_stat = path.stat()
        if file_stat.st_nlink > 1 or path.is_symlink():
            _replace_file(path, path.read_bytes(), None, durable=False)
            # Keep the bytecode valid.
            os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def _replace_file(path: Path, data: bytes, mode: int | None, *, durable: bool) -> None:
    staged = _get_staged_path(path)
    staged.unlink(missing_ok=True)
    reference_stat = (path if path.is_file() else path.parent).stat()
    with open(staged, "xb") as file:
        file.write(data)
        file.flush()
        with suppress(PermissionError):
            os.chown(staged, reference_stat.st_uid, reference_stat.st_gid)
        os.chmod(
            staged,
            mode or stat.S_IMODE(reference_stat.st_mode) & (0o7777 if path.is_file() else 0o666),
        )
        if durable:
            os.fsync(file.fileno())
    os.replace(staged, path)


class _TransactionWriter:
    def __init__(self, transaction: Transaction, warn: Callable[[str], None]) -> None:
        self._transaction = transaction
        self._warn = warn
        self._records = transaction.records
        self._paths = [*self._records, *transaction.writes]
        self._previous_contents = {path: _read_file(path) for path in self._paths}
        self._changes = {
            path: data
            for path, data in transaction.writes.items()
            if data != self._previous_contents[path]
        }
        self._modes = dict(transaction.modes)
        self._module_update = transaction.module_update
        self._undo_log: list[tuple[Path, bytes | Path | None]] = []
        """Each changed path, with its previous content or the path that it was renamed to."""
        self._is_finalizing = False
        self._has_changed_owner = False

    def run_transaction(self) -> bool:
        has_changes = self._changes or self._module_update.journal
        if not has_changes and all(map(self._is_finalized, self._records)):
            return False
        self._check_destinations()
        try:
            self._write_all()
        except BaseException as error:
            is_rolled_back = self._roll_back()
            if not isinstance(error, OSError):
                raise
            raise KpatchError(
                f"Cannot write {error.filename or 'to the install'}: {error.strerror or error}.",
                hint="The install is unchanged. Fix the error and run the command again."
                if is_rolled_back
                else "Fix the error, then finish with `kpatch apply` or `kpatch revert`.",
            ) from None
        return True

    def _is_finalized(self, record: Path) -> bool:
        expected = self._records[record]
        leftover = record.parent if expected is None else _get_staged_path(record)
        return expected == self._previous_contents[record] and not os.path.lexists(leftover)

    def _write_all(self) -> None:
        for path, edit in self._transaction.edit_backups.items():
            self._write_file(path, edit)
            self._warn(f"A copy of your edit is kept at {path}")
        for path, content in self._transaction.journal_writes:
            self._stage_file(path, content)
            self._publish_with_undo(path, content)
            _sync_directories([path, path.parent])
        # Stage all files first, so that a full disk fails before any package file changes.
        for path in self._transaction.writes:
            self._stage_file(path, self._changes.get(path))
        for path, data in self._records.items():
            self._stage_file(path, data)
        self._purge_bytecode()
        for path, data in self._changes.items():
            self._publish_with_undo(path, data)
        self._update_modules()
        # Purge again, in case a running server compiled an old source in the meantime.
        self._purge_bytecode()
        self._prune_directories()
        for path, data in self._changes.items():
            if _read_file(path) != data:
                raise OSError(0, "the content on disk differs from the content written", str(path))
        _sync_directories(self._changes)
        self._is_finalizing = True
        for path, data in self._records.items():
            self._publish_with_undo(path, data)
            self._prune_directories()
            _sync_directories([path, path.parent])

    def _update_modules(self) -> None:
        """Delete and rename AITER's modules. A rollback leaves deleted ones for AITER to build."""
        update = self._module_update
        for path in update.deletions:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for source, destination in update.renames:
            self._undo_log.append((source, destination))
            _rename_file(source, destination)
        _sync_directories([*update.deletions, *(path for pair in update.renames for path in pair)])
        for text in update.warnings:
            self._warn(text)

    def _roll_back(self) -> bool:
        """Undo the completed writes, and return whether the install is back in its previous state.

        If the rollback fails too, the journal remains, and the next command detects it.
        """
        try:
            last_path, record = list(self._records.items())[-1]
            if self._is_finalizing and _read_file(last_path) == record:
                return False
            for path in (*self._transaction.edit_backups, *self._paths):
                with suppress(FileNotFoundError, NotADirectoryError):
                    _get_staged_path(path).unlink()
            has_sources = any(path not in self._records for path, _ in self._undo_log)
            for path, data in reversed(self._undo_log):
                # Finish the cleanup that a journal covers before removing the journal.
                if path in self._records:
                    if has_sources:
                        self._purge_bytecode()
                    self._prune_directories()
                if isinstance(data, Path):
                    if not os.path.lexists(path):
                        _rename_file(data, path)
                elif _read_file(path) != data:
                    self._write_file(path, data)
            self._prune_directories()
        except OSError:
            return False
        return True

    def _publish_with_undo(self, path: Path, data: bytes | None) -> None:
        self._undo_log.append((path, _read_file(path)))
        self._publish_file(path, data)

    def _write_file(self, path: Path, data: bytes | None) -> None:
        self._stage_file(path, data)
        self._publish_file(path, data)

    def _stage_file(self, path: Path, data: bytes | None) -> None:
        staged = _get_staged_path(path)
        if os.path.lexists(staged):
            staged.unlink()
        if data is None:
            return
        package = self._transaction.package_directories[path]
        self._make_directory(path.parent, package)
        # A new file gets the package's mode and owner, not those of the current umask and user.
        reference_path = next(filter(Path.exists, (path, package / "__init__.py", package)))
        mode = stat.S_IMODE(reference_path.stat().st_mode)
        with open(staged, "xb") as file:
            file.write(data)
            file.flush()
            self._copy_owner(staged, reference_path)
            os.chmod(
                staged, mode if reference_path == path else self._modes.get(path, mode & 0o666)
            )
            os.fsync(file.fileno())

    def _publish_file(self, path: Path, data: bytes | None) -> None:
        if data is not None:
            os.replace(_get_staged_path(path), path)
        elif os.path.lexists(path):
            if path.exists():
                self._modes[path] = stat.S_IMODE(path.stat().st_mode)
            path.unlink()

    def _make_directory(self, directory: Path, package: Path) -> None:
        if not directory.is_dir():
            self._make_directory(directory.parent, package)
            directory.mkdir()
            self._copy_owner(directory, package)
            os.chmod(directory, stat.S_IMODE(package.stat().st_mode))

    def _copy_owner(self, path: Path, reference_path: Path) -> None:
        expected, actual = reference_path.lstat(), path.stat()
        if (expected.st_uid, expected.st_gid) != (actual.st_uid, actual.st_gid):
            try:
                os.chown(path, expected.st_uid, expected.st_gid)
            except PermissionError:
                with suppress(PermissionError):
                    os.chown(path, -1, expected.st_gid)
                if not self._has_changed_owner:
                    self._warn(
                        "The patched files now belong to the current user: only root can "
                        "preserve their owner."
                    )
                self._has_changed_owner = True

    def _purge_bytecode(self) -> None:
        """Delete the bytecode of all files, including unchanged ones that a killed run wrote."""
        for path in self._transaction.writes:
            for bytecode_path in (*_find_bytecode(path), *_find_prefixed_bytecode(path)):
                bytecode_path.unlink(missing_ok=True)

    def _prune_directories(self) -> None:
        """Remove the parent directories of deleted files if they contain only bytecode."""
        packages = self._transaction.package_directories
        absent_paths = [path for path in self._paths if not os.path.lexists(path)]
        directories = {
            parent_path
            for path in absent_paths
            for parent_path in path.parents
            if packages[path] in parent_path.parents
        }
        for store in (path.parent for path, record in self._records.items() if record is None):
            directories.update(Path(parent) for parent, _, _ in os.walk(store))
        for directory in sorted(directories, reverse=True):
            _remove_if_empty(directory)

    def _check_destinations(self) -> None:
        update = self._module_update
        for path in (*update.deletions, *(source for source, _ in update.renames)):
            if not _is_writable(path.parent):
                raise KpatchError(
                    f"Cannot remove {path}, so AITER would not rebuild that module: "
                    f"{path.parent} is read-only.",
                    hint="Nothing was written. Run as its owner, or make it writable.",
                )
        for path in self._paths:
            package = self._transaction.package_directories[path]
            resolved_package, is_in_package = package.resolve(), package in path.parents
            if not is_in_package and (package.is_symlink() or path.parent.is_symlink()):
                raise _build_outside_error(package if package.is_symlink() else path.parent)
            if path.is_dir():
                raise KpatchError(
                    f"{path} is a directory, not a file.", hint="Nothing was written."
                )
            for destination in (path, *_find_bytecode(path)):
                directory = next(
                    parent for parent in destination.parents if os.path.lexists(parent)
                )
                if is_in_package and not directory.resolve().is_relative_to(resolved_package):
                    raise _build_outside_error(directory)
                if not _is_writable(directory):
                    raise KpatchError(
                        f"The install is read-only: {directory} cannot be written.",
                        hint="Nothing was written. Run as its owner, or make it writable.",
                    )


def _is_writable(directory: Path) -> bool:
    # os.access always succeeds for root, so also respect a mode that has no write bit.
    return os.access(directory, os.W_OK | os.X_OK) and bool(directory.stat().st_mode & 0o222)


def _rename_file(source: Path, destination: Path) -> None:
    os.replace(source, destination)
    if os.path.lexists(source):  # A rename does nothing if both are hard links to one file.
        source.unlink()


def _remove_if_empty(directory: Path) -> bool:
    is_empty = directory.is_dir() and set(os.listdir(directory)) <= {"__pycache__"}
    if is_empty:
        shutil.rmtree(directory)
    return is_empty


def _build_outside_error(directory: Path) -> KpatchError:
    return KpatchError(
        f"{directory} leads outside the install, to {directory.resolve()}.",
        hint="Nothing was written, since other environments may share that directory. "
        "Replace the link with a copy.",
    )


def _get_staged_path(path: Path) -> Path:
    return path.with_name(path.name + STAGED_SUFFIX)


def _read_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _find_bytecode(source: Path) -> list[Path]:
    """Return the bytecode of all interpreters and optimization levels, and the legacy .pyc."""
    if source.suffix != ".py":
        return []
    candidates = [
        *_find_tagged_bytecode(source.parent / "__pycache__", source),
        source.with_suffix(".pyc"),
    ]
    return list(filter(os.path.lexists, candidates))


def _find_prefixed_bytecode(source: Path) -> list[Path]:
    prefix = os.environ.get("PYTHONPYCACHEPREFIX")
    if not prefix or source.suffix != ".py":
        return []
    return _find_tagged_bytecode(Path(prefix, *source.parent.parts[1:]), source)


def _find_tagged_bytecode(directory: Path, source: Path) -> list[Path]:
    return list(directory.glob(f"{glob.escape(source.stem)}.*.pyc"))


def _sync_directories(files: Iterable[Path]) -> None:
    for directory in sorted({path.parent for path in files if path.parent.is_dir()}):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot sync a directory.
                raise
        finally:
            os.close(descriptor)
