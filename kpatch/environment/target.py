"""Find the installed vLLM without importing it."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError

# `find_spec` does not run the code of a top-level module.
_FIND_VLLM_SCRIPT = """
import importlib.util, os, sys
sys.path[:] = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec("vllm")
fields = ["", spec and spec.origin or "", os.pathsep.join(sys.path), ""]
sys.stdout.buffer.write(b"\\0".join(map(os.fsencode, fields)))
"""
_TARGET_HINT = "Activate vLLM's environment, or pass --python EXE or --path DIR."


class Target(NamedTuple):
    package_directory: Path
    """The vllm/ directory."""
    python: Path
    is_explicit_path: bool = False
    """Whether --path selected the directory, in which case `python` may not have it on sys.path."""
    search_path: tuple[str, ...] = ()
    """The directories to search for other packages, in addition to the parent of vllm/."""
    is_explicit_python: bool = False
    """Whether --python or KPATCH_PYTHON was passed together with --path."""

    @property
    def python_hint(self) -> str:
        """The next step if vLLM's dependencies cannot be imported, or "" if none is known."""
        if self.is_explicit_path and not self.is_explicit_python:
            return "With --path, also pass --python: an interpreter with vLLM's dependencies."
        return ""


def locate_target(python: str | None = None, path: Path | None = None) -> Target:
    """Find the vLLM to patch, from the values of `--python` and `--path`."""
    interpreter = _find_interpreter(python)
    if path is not None:
        return Target(
            _find_package_directory(path),
            interpreter,
            is_explicit_path=True,
            is_explicit_python=python is not None,
        )
    target = _search_standard_layouts(interpreter) or _query_interpreter(interpreter)
    if target is None:
        raise KpatchError(f"No vLLM is installed for {interpreter}.", hint=_TARGET_HINT)
    return target


def _is_package(directory: Path) -> bool:
    return os.path.isfile(directory / "__init__.py")


def _find_package_directory(path: Path) -> Path:
    directory = Path(os.path.abspath(path))
    for candidate in (directory / "vllm", directory, Path(os.path.realpath(directory))):
        if candidate.name == "vllm" and _is_package(candidate):
            return candidate
    raise KpatchError(
        f"{path} holds no vLLM." if directory.is_dir() else f"{path} is not a directory.",
        hint="Set --path to the parent of vllm/ (such as site-packages), or to vllm/ itself.",
    )


def _find_interpreter(python: str | None) -> Path:
    """Return the interpreter's path.

    Symlinks are not resolved, because that would leave the venv.
    """
    if python is None:
        active_venv = os.environ.get("VIRTUAL_ENV")
        if not active_venv:
            return Path(sys.executable)
        python = active_venv
    candidates = [python, f"{python}/bin/python"]
    if os.sep not in python:
        candidates = [
            os.path.join(directory, python) for directory in os.get_exec_path()
        ] + candidates
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return Path(os.path.abspath(candidate))
    raise KpatchError(f"There is no Python interpreter at {python}.", hint=_TARGET_HINT)


def _search_standard_layouts(interpreter: Path) -> Target | None:
    """Find vLLM in the common layouts, without starting a process. `verify` checks the result."""
    prefix = interpreter.parent.parent
    if interpreter == Path(sys.executable):
        directories = sys.path[1:]
    elif interpreter.name.startswith("python") and (prefix / "pyvenv.cfg").is_file():
        directories = [str(directory) for directory in prefix.glob("lib/python3*/site-packages")]
        venv_config = (prefix / "pyvenv.cfg").read_text(errors="replace")
        if len(directories) != 1 or re.search(r"(?i)system-site-packages *= *true", venv_config):
            return None
    else:
        return None
    pythonpath_entries = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    search_path = tuple(map(os.path.abspath, [*pythonpath_entries, *directories]))
    package = next(
        filter(_is_package, (Path(directory, "vllm") for directory in search_path)), None
    )
    return Target(package, interpreter, search_path=search_path) if package else None


def _query_interpreter(interpreter: Path) -> Target | None:
    import subprocess

    try:
        process = subprocess.run(
            [interpreter, "-B", "-c", _FIND_VLLM_SCRIPT],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KpatchError(f"Cannot run {interpreter}: {error}", hint=_TARGET_HINT) from None
    parts = process.stdout.split(b"\0")
    if len(parts) != 4:
        stderr_text = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise KpatchError(
            f"{interpreter} does not work as a Python 3 interpreter. {stderr_text}".strip(),
            hint=_TARGET_HINT,
        )
    package = Path(os.path.abspath(os.fsdecode(parts[1]))).parent
    if not (parts[1] and _is_package(package)):
        return None
    search_path = tuple(map(os.path.abspath, os.fsdecode(parts[2]).split(os.pathsep)))
    return Target(package, interpreter, search_path=search_path)
