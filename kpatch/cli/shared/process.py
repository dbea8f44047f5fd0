"""Set up the standard streams and the signal handlers of the kpatch process."""

import io
import os
import signal
import sys
from types import FrameType


class TerminatedError(KeyboardInterrupt):
    """Raised on SIGTERM or SIGHUP. Like Ctrl-C, it rolls back a write and stops subprocesses."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def prepare_streams() -> None:
    """Open /dev/null for each closed standard stream, and escape unencodable output.

    Otherwise the next file that is opened would get the file descriptor of the closed stream.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def install_signal_handlers() -> None:
    def raise_terminated_error(signal_number: int, frame: FrameType | None) -> None:
        raise TerminatedError(signal_number)

    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        # nohup ignores SIGHUP; do not override that.
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, raise_terminated_error)
