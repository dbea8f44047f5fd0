"""A cached environment with vLLM and the Python version of the default base image."""

import fcntl
import shutil
import subprocess

from kpatch.paths import get_cache_directory
from tests.deploy.helpers import get_default_release
from tests.support import run_uv

VERSION = "3.14"


def prepare_python_environment():
    """Create the environment if it is not cached, and return the path of its interpreter."""
    directory = get_cache_directory() / "envs" / f"{get_default_release()}-python{VERSION}"
    python = directory / "venv/bin/python"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(directory.parent / f".{directory.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".ready").exists():
            shutil.rmtree(directory, ignore_errors=True)
            run_uv(
                "venv", "--python", _install_interpreter(directory / "conda"), directory / "venv"
            )
            run_uv("pip", "install", "--python", python, f"vllm=={get_default_release()}")
            (directory / ".ready").touch()
    return python


def _install_interpreter(prefix):
    """Install conda-forge's Python in `prefix`, and return the value for uv's `--python`.

    Without a conda client, return only the version, so that uv finds or downloads an interpreter.
    """
    conda_executable = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda_executable is None:
        return VERSION
    options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels", "-c", "conda-forge"]
    subprocess.run([conda_executable, "create", *options, f"python={VERSION}"], check=True)
    return prefix / "bin/python"
