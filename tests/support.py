"""Helpers that provide real vLLM releases and environments, cached outside the repository."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from kpatch.environment.tested_releases import RELEASES
from kpatch.environment.wheels import fetch_release
from kpatch.paths import get_cache_directory
from tests.harness import warm_start

__all__ = ["RELEASES"]

REPOSITORY = Path(__file__).resolve().parent.parent
# Releases that are too old for the Kimi patches: the first and last releases that need each
# backport, and the first release that supports the cache kernels.
OLDER_RELEASES = ("0.11.0", "0.11.2", "0.14.1", "0.15.1", "0.16.0")
# The environment of the first release runs every release before 0.25. The second runs the others.
ENVIRONMENTS = ("0.19.1", "0.36.0")
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


def copy_release(version, directory):
    """Copy vLLM `version` to `directory`, and return that path.

    The files are hard links to the cache, so never write to them in place. Replace them instead.
    """
    source, directory = fetch_release(version), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    is_same_device = source.stat().st_dev == directory.stat().st_dev
    subprocess.run(["cp", "-al" if is_same_device else "-a", f"{source}/.", directory], check=True)
    return directory


def replace_file(path, text):
    """Replace the file at `path` with `text`, without changing its other hard links."""
    Path(path).unlink(missing_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def run_kpatch(*arguments, env=None, cwd=None):
    """Run kpatch in a subprocess. `env` contains additional environment variables."""
    command = [sys.executable, "-m", "kpatch", *map(str, arguments)]
    environment = {**os.environ, **OFFLINE, **(env or {})}
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def get_vllm_python(version):
    """Return an interpreter that has the dependencies of vLLM `version`.

    The environment is shared, so never patch the vLLM that is installed in it.
    """
    release = ENVIRONMENTS[tuple(map(int, version.split(".")[:2])) >= (0, 25)]
    if release != ENVIRONMENTS[-1] and os.environ.get("KPATCH_TEST_IS_LONG") == "0":
        raise AssertionError(f"Mark this test `long`: it needs the environment of {release}.")
    directory = get_cache_directory() / "envs" / release
    python = directory / "bin" / "python"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(directory.parent / f".{release}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".ready").exists():
            shutil.rmtree(directory, ignore_errors=True)
            packages = [f"vllm=={release}", "lm-format-enforcer", "orjson", "anthropic", "pytest"]
            run_uv("venv", "--python", sys.executable, directory)
            run_uv("pip", "install", "--python", python, *packages)
            (directory / ".ready").touch()
    return python


def get_warm_python_command(version):
    """Return the command prefix that runs a script for vLLM `version` with a warm start."""
    return warm_start.get_python_command(get_vllm_python(version))


def get_warm_python(version):
    """Return a value for `--python` with which `verify` and `replay` have a warm start."""
    return warm_start.get_python_wrapper(get_vllm_python(version))


def run_uv(*arguments, env=None):
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    environment = {"UV_NATIVE_TLS": "1", **os.environ, **(env or {})}
    subprocess.run(command, check=True, env=environment)


def build_vllm_environment(root):
    """Return the environment variables that make Python import vLLM from `root`."""
    return {**os.environ, **OFFLINE, "PYTHONPATH": str(root)}


def run_in_vllm(version, root, *arguments, warm=False):
    """Run the interpreter for `version` with the vLLM in `root`, and assert that it succeeds."""
    command = [
        *(get_warm_python_command(version) if warm else [get_vllm_python(version)]),
        *map(str, arguments),
    ]
    process = subprocess.run(
        command, env=build_vllm_environment(root), cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, f"{process.stdout[-4000:]}\n{process.stderr[-6000:]}"
    return process
