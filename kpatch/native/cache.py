"""Cache build results between runs, under a key that covers all inputs of the build."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def get_or_build(directory: Path, key: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry `key` in `directory`, or call `build` and store its result.

    An entry ends with a digest of its key and data, so a corrupt or renamed entry is rebuilt.
    Entries are created by an atomic rename. Concurrent runs write the same bytes and need no lock.
    """
    entry_path = directory / key
    with contextlib.suppress(OSError):
        stored = entry_path.read_bytes()
        if stored[-_DIGEST_SIZE:] == _compute_digest(key, stored[:-_DIGEST_SIZE]):
            return stored[:-_DIGEST_SIZE]
    data = build()
    # Ignore write errors: without the entry, the next run builds it again.
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
            staged_path = Path(staging_directory, key)
            staged_path.write_bytes(data + _compute_digest(key, data))
            os.replace(staged_path, entry_path)
    return data


def _compute_digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
