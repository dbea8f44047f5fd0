"""Start vLLM's interpreter with torch, transformers and other dependencies already imported.

These imports take three quarters of the startup time, and the test suite starts vLLM dozens of
times. One parent process for each environment therefore imports them, and forks for each script.
vLLM itself is always imported again, from the tree under test. Set `KPATCH_WARM_START=0` to use
ordinary processes, as the benchmarks do.
"""

import atexit
import fcntl
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
_DIRECTORY_VARIABLE = "KPATCH_WARM_HOME"
# kpatch starts the subprocess for its checks as `python -c CODE .../subprocess_main.py ...`.
_WRAPPER_SCRIPT = """#!/bin/sh
case $3 in */subprocess_main.py) exec {warm_command} "$@" ;; esac
exec {python} "$@"
"""


def enable_warm_start():
    """Enable warm starts for this process and its pytest workers.

    They share the parent processes, which exit when this process exits.
    """
    if os.environ.get("KPATCH_WARM_START") == "0" or _DIRECTORY_VARIABLE in os.environ:
        return
    state_directory = os.environ[_DIRECTORY_VARIABLE] = tempfile.mkdtemp(prefix="kpatch-warm-")
    os.mkfifo(f"{state_directory}/alive")
    # This is the only writer, so the parents read end-of-file however this process exits.
    os.open(f"{state_directory}/alive", os.O_RDWR)
    atexit.register(shutil.rmtree, state_directory, ignore_errors=True)


def get_python_command(python):
    """Return the arguments that replace `python` in a command, before a script or `-m`."""
    if _DIRECTORY_VARIABLE not in os.environ:
        return [python]
    directory = Path(os.environ[_DIRECTORY_VARIABLE], python.parents[1].name)
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-I", "-S", PACKAGE_DIRECTORY / "relay.py", directory / "socket"]
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "socket").exists():
            _start_parent(python, directory)
            _write_wrapper(directory / "python", python, command)
    return command


def get_python_wrapper(python):
    """Return an executable for kpatch's `--python` that gives `verify` and `replay` a warm start.

    Every other command runs in `python` itself.
    """
    if _DIRECTORY_VARIABLE not in os.environ:
        return python
    return get_python_command(python)[-1].with_name("python")


def _write_wrapper(path, python, warm_command):
    path.write_text(
        _WRAPPER_SCRIPT.format(
            warm_command=shlex.join(map(str, warm_command)), python=shlex.quote(str(python))
        )
    )
    path.chmod(0o755)


def _start_parent(python, directory):
    with (
        socket.socket(socket.AF_UNIX) as listener,
        open(directory.parent / "alive") as liveness_pipe,
    ):
        listener.bind(str(directory / "socket"))
        listener.listen()
        arguments = [str(listener.fileno()), directory / "bytecode"]
        parent = subprocess.Popen(
            [python, PACKAGE_DIRECTORY / "parent.py", *arguments],
            env={
                **os.environ,
                "PYTHONPATH": str(PACKAGE_DIRECTORY.parent),
                "HF_MODULES_CACHE": str(directory),
            },
            pass_fds=[listener.fileno()],
            stdin=liveness_pipe,
            stdout=subprocess.DEVNULL,
        )
    # Keep a reference to the process, but do not wait for it: other workers may still need it.
    atexit.register(parent.poll)
