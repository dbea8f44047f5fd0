"""A file lock that prevents concurrent kpatch processes from modifying one install."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kpatch.errors import KpatchError
from kpatch.paths import SNAPSHOT


@contextmanager
def lock_directory(
    directory: Path, *, exclusive: bool, on_wait: Callable[[], None]
) -> Iterator[None]:
    """Lock `directory` with flock, and call `on_wait` if another process holds the lock.

    Locking the directory itself needs no write access, and the lock ends with the process.
    """
    # The capture holds the lock, and is waiting for this process.
    if is_inside_capture_script(directory.parent):
        if exclusive:
            raise KpatchError(
                "In a `capture --run` script, kpatch may read the install but not write it.",
                hint="Remove that command from the script, and run it before the capture.",
            )
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, mode)
        except OSError as error:
            if exclusive:
                raise KpatchError(
                    f"Cannot lock {directory}: {error.strerror}.",
                    hint="Patch a copy on a file system that supports flock.",
                ) from None
        yield
    finally:
        os.close(descriptor)


def is_inside_capture_script(site_directory: Path) -> bool:
    """Return whether this process descends from a `capture --run` script on this install.

    The script holds the snapshot directory open. An environment variable would not work, because
    `sudo` and `env -i` remove it.
    """
    snapshot = os.path.realpath(site_directory / SNAPSHOT)
    pid = os.getpid() if os.path.exists(snapshot) else 0
    with suppress(OSError):
        while pid:
            with suppress(PermissionError):
                descriptors = Path(f"/proc/{pid}/fd").iterdir()
                if snapshot in map(os.path.realpath, descriptors):
                    return True
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return False
