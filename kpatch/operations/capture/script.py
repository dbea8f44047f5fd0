"""Run a user's patch script, and predict which packages it will edit."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from kpatch.environment.target import Target

_MAX_SCRIPT_BYTES = 1 << 20
_MAX_SCRIPT_COUNT = 200


def collect_identifiers(command: str, is_installed: Callable[[Path], bool]) -> set[str]:
    """Return every identifier in `command` and, recursively, in the files that it names.

    Files inside installed packages are skipped, because the script edits them and does not run
    them.
    """
    identifiers: set[str] = set()
    visited_paths: set[Path] = set()
    texts = [(command, Path())]
    while texts:
        text, directory = texts.pop()
        identifiers.update(re.findall(r"[A-Za-z_]\w*", text))
        for token in set(re.findall(r"[\w./~-]{1,255}", text)):
            # Also try the base name, for paths such as `$(dirname "$0")/fix.py`.
            for name in (
                os.path.expanduser(token),
                directory / token,
                directory / Path(token).name,
            ):
                if len(visited_paths) < _MAX_SCRIPT_COUNT and os.path.isfile(name):
                    path = Path(name).resolve()
                    if (
                        path not in visited_paths
                        and not is_installed(path)
                        and (content := _read_script(path))
                    ):
                        visited_paths.add(path)
                        texts.append((content, path.parent))
    return identifiers


def run_script(
    command: str, target: Target, on_output: Callable[[str], None], lock_descriptor: int
) -> str:
    """Run `command` in a shell, and return a description of its failure, or an empty string.

    Its process group is killed afterwards. The script inherits `lock_descriptor`, so that a later
    kpatch process can detect a script that has outlived this one.
    """
    process = subprocess.Popen(
        command,
        shell=True,
        executable="/bin/bash" if os.path.exists("/bin/bash") else None,
        env=_build_environment(target),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock_descriptor],
        start_new_session=True,
    )
    reader = threading.Thread(target=_forward_output, args=(process.stdout, on_output), daemon=True)
    try:
        reader.start()
        exit_code = process.wait()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    reader.join(timeout=5)
    if exit_code < 0:
        return f"was killed by signal {-exit_code}"
    return f"exited with code {exit_code}" if exit_code else ""


def _build_environment(target: Target) -> dict[str, str]:
    """Return environment variables with which `python` and `import vllm` refer to `target`."""
    path_prefixes = {"PATH": str(target.python.parent)}
    if target.is_explicit_path:
        path_prefixes["PYTHONPATH"] = str(target.package_directory.parent)
    search_paths = {
        name: os.pathsep.join(filter(None, [prefix, os.environ.get(name)]))
        for name, prefix in path_prefixes.items()
    }
    return {**os.environ, **search_paths, "KPATCH_SITE": str(target.package_directory.parent)}


def _forward_output(output: IO[bytes], on_output: Callable[[str], None]) -> None:
    with output:
        for line in output:
            # Keep reading if our output is closed, so that the script does not block.
            with suppress(OSError):
                on_output(line.decode(errors="replace").rstrip())


def _read_script(path: Path) -> str:
    with suppress(OSError):
        if path.stat().st_size <= _MAX_SCRIPT_BYTES and b"\0" not in (data := path.read_bytes()):
            return data.decode(errors="replace")
    return ""
