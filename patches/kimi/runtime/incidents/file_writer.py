"""Append lines to a private file of bounded size, without blocking a request."""

import fcntl
import json
import os
import stat
from collections.abc import Callable

from .background import BackgroundQueue

MAX_FILE_BYTES = 64_000_000
"""At this size the file is renamed to FILE.1, which replaces the previous FILE.1."""
_MAX_QUEUED_LINES = 256
LineBuilder = Callable[[], object]


class IncidentFile:
    """A JSON Lines file that several API servers can share.

    Each line is built and written on a background thread.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._queue = BackgroundQueue(
            "kpatch-incidents", _MAX_QUEUED_LINES, "lines for KPATCH_INCIDENTS are being lost"
        )

    def enqueue_line(self, make_line: LineBuilder) -> None:
        """Queue `make_line`, which returns a JSON value. Drop the line if the queue is full."""
        self._queue.submit_task(
            lambda: self._append_line(f"{json.dumps(make_line())}\n".encode()),
            "the disk is too slow",
        )

    def wait_until_written(self) -> None:
        self._queue.wait_until_idle()

    def _append_line(self, line: bytes) -> None:
        if len(line) > MAX_FILE_BYTES:
            raise ValueError(f"an incident is larger than the limit of {MAX_FILE_BYTES} bytes")
        while not self._try_append_line(line):
            pass

    def _try_append_line(self, line: bytes) -> bool:
        """Append `line`. Return False if the file was full, or another server just rotated it."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(self._path, flags, 0o600), "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file_stat = os.fstat(file.fileno())
            if not stat.S_ISREG(file_stat.st_mode):
                raise ValueError(f"{self._path} is not a regular file")
            if not (
                os.path.exists(self._path) and os.path.samestat(file_stat, os.stat(self._path))
            ):
                return False
            os.fchmod(file.fileno(), 0o600)
            if file_stat.st_size + len(line) > MAX_FILE_BYTES:
                os.replace(self._path, f"{self._path}.1")
                return False
            if file.write(line) != len(line):
                file.truncate(file_stat.st_size)  # a partial line would corrupt the next one
                raise OSError(0, "No space left on device")
        return True
