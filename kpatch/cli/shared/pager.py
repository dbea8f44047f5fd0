"""Choose and run a pager, with git's conventions."""

import os
import shutil
import signal
import subprocess

_VARIABLES = ("KPATCH_PAGER", "PAGER")
_DEFAULT_PAGER = "less"
# Show colours, exit if the text fits one screen, and leave the text on the screen.
_DEFAULT_ENVIRONMENT = {"LESS": "FRX", "LV": "-c"}
# The shell's exit codes for a command that is not executable, and for one that is not found.
_LAUNCH_FAILURE_CODES = (126, 127)


def run_pager(data: bytes) -> bool:
    """Show `data` in the pager, and wait until it exits. Return False if no pager was started."""
    if not (command := _get_pager_command()):
        return False
    # Ctrl-C is for the pager. If kpatch exited, the pager and the shell would share the terminal.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        # `run` ignores the broken pipe of a pager that exits before the end of `data`.
        process = subprocess.run(
            command, shell=True, input=data, env={**_DEFAULT_ENVIRONMENT, **os.environ}
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return process.returncode not in _LAUNCH_FAILURE_CODES


def _get_pager_command() -> str:
    """Return the pager's shell command, or "" if paging is disabled or unavailable."""
    for variable in _VARIABLES:
        if variable in os.environ:
            return os.environ[variable].strip()
    is_usable = os.environ.get("TERM", "dumb") != "dumb" and shutil.which(_DEFAULT_PAGER)
    return _DEFAULT_PAGER if is_usable else ""
