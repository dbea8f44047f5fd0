"""Query and download packages with pip, so that the user's index, proxy and credentials apply."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kpatch.environment.package import get_display_name
from kpatch.environment.tested_releases import parse_version
from kpatch.errors import KpatchError

# Select the same wheel on every operating system and Python version, because it is only read.
_PLATFORMS = ["manylinux2014", "linux", *(f"manylinux_2_{minor}" for minor in range(45, 16, -1))]
_WHEEL_OPTIONS = ["--only-binary=:all:", *(f"--platform={name}_x86_64" for name in _PLATFORMS)]
# pip accepts one version per call. PyPI's wheels support several; a ROCm wheel supports only the
# version of its image.
_PYTHON_VERSIONS = ("3.12", "3.14", "3.13", "3.15", "3.11", "3.10")
# `pip download` runs an sdist's setup.py for its metadata, and has no option against that. This
# script stops pip when it has verified the index's hash, and would unpack the file.
_DOWNLOAD_SDIST_SCRIPT = """
import os, runpy, shutil, sys
from unittest import mock
directory = sys.argv.pop(1)
def save_sdist(filename, *arguments, **keywords):
    shutil.copyfile(filename, os.path.join(directory, os.path.basename(filename)))
    os._exit(0)
with mock.patch("pip._internal.operations.prepare.unpack_file", save_sdist):
    runpy.run_module("pip", run_name="__main__")
"""


def download_wheel(
    name: str, version: str, directory: Path, *, show_progress: bool = False
) -> Path:
    """Download a wheel into `directory`, which must be empty, and return its path."""
    arguments = [
        "download",
        "--no-deps",
        "--no-cache-dir",
        f"--dest={directory}",
        f"{name}=={version}",
    ]
    next(
        _iter_pip_outputs(arguments, f"download {get_display_name(name)} {version}", show_progress)
    )
    return next(directory.glob("*.whl"))


def download_sdist(name: str, version: str, directory: Path) -> Path:
    """Download an sdist into `directory`, which must be empty, without running its code."""
    # The script exits before pip deletes its temporary directories.
    environment = {**_get_pip_environment(), "TMPDIR": str(directory)}
    if not find_spec("pip") and (bundled_wheel := _find_bundled_pip()):
        environment["PYTHONPATH"] = str(bundled_wheel)
    options = ["--no-deps", "--no-cache-dir", "--no-binary=:all:", "--ignore-requires-python"]
    arguments = ["download", *options, f"--dest={directory}", f"{name}=={version}"]
    process = subprocess.run(
        [sys.executable, "-c", _DOWNLOAD_SDIST_SCRIPT, str(directory), *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    sdist = next(filter(Path.is_file, directory.iterdir()), None)
    if process.returncode or sdist is None:
        errors = re.findall(r"(?m)^ERROR: (.*)", process.stderr) or process.stderr.splitlines()
        raise KpatchError(
            f"Cannot download the sdist of {get_display_name(name)} {version}. pip reported: "
            f"{errors[-1] if errors else 'nothing'}"
        )
    return sdist


def fetch_latest_version(name: str) -> str:
    outputs = _iter_pip_outputs(
        ["index", "versions", name], f"find the latest {get_display_name(name)}", False
    )
    versions: list[str] = re.findall(rf"^{name} \((\S+)\)", "\n".join(outputs), re.MULTILINE)
    if not versions:
        raise KpatchError(
            f"pip did not report the latest version of {name}.", hint="Pass a version instead."
        )
    return max(versions, key=parse_version)


def _iter_pip_outputs(arguments: list[str], purpose: str, show_progress: bool) -> Iterator[str]:
    """Yield pip's output for each Python version that has a wheel. Raise if none has one."""
    errors = []
    for attempt_count, python_version in enumerate(_PYTHON_VERSIONS, 1):
        process = subprocess.run(
            [
                *_find_pip_command(),
                *arguments,
                f"--python-version={python_version}",
                *_WHEEL_OPTIONS,
            ],
            env=_get_pip_environment(),
            stdout=sys.stderr if show_progress else subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        if process.returncode == 0:
            yield process.stdout or ""
            continue
        errors.append(process.stderr.strip().rpartition("\n")[2])
        is_unreachable = "Retrying (" in process.stderr
        if len(errors) == (attempt_count if is_unreachable else len(_PYTHON_VERSIONS)):
            raise KpatchError(
                f"Cannot {purpose}. pip reported: {errors[0]}",
                hint="Check the version and your index (`pip config list`), or pass a .whl file.",
            )


def _get_pip_environment() -> dict[str, str]:
    environment = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if uv_index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        # uv also accepts NAME=URL.
        environment.setdefault("PIP_INDEX_URL", re.sub(r"^[\w.-]+=", "", uv_index))
    return environment


def _find_bundled_pip() -> Path | None:
    """Return the pip wheel that `ensurepip` bundles. uv's environments have no other pip."""
    if (ensurepip := find_spec("ensurepip")) and ensurepip.origin:
        return next(Path(ensurepip.origin).parent.glob("_bundled/pip-*.whl"), None)
    return None


def _find_pip_command() -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if bundled_wheel := _find_bundled_pip():
        return [sys.executable, str(bundled_wheel / "pip")]
    if pip := shutil.which("pip3") or shutil.which("pip"):
        return [pip]
    raise KpatchError("Fetching a release needs pip.", hint="Install pip, or pass a .whl file.")
