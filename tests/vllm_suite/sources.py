"""Download vLLM's tests from its sdists, and their dependencies, into the cache."""

import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from kpatch.paths import get_cache_directory
from tests.support import ENVIRONMENTS, get_vllm_python, run_uv

_FETCH_TOKENIZER_SCRIPT = """
from huggingface_hub import snapshot_download
files = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt"]
for name in ("openai-community/gpt2", "gpt2"):
    snapshot_download(name, allow_patterns=files, ignore_patterns="onnx/*")
"""


def fetch_plugins():
    """Return a directory of pytest plugins for PYTHONPATH, outside the shared environments."""
    return _get_cached_directory(
        "plugins",
        lambda directory: _install_packages(directory, "--no-deps", "pytest-asyncio==1.5.0"),
    )


def fetch_tokenizer_cache():
    """Return an HF_HOME directory with GPT-2's tokenizer, which vLLM's serving tests use."""

    def download_tokenizer(directory):
        environment = {**os.environ, "HF_HOME": str(directory), "HF_HUB_OFFLINE": "0"}
        command = [get_vllm_python(ENVIRONMENTS[-1]), "-c", _FETCH_TOKENIZER_SCRIPT]
        subprocess.run(command, env=environment, check=True)

    return _get_cached_directory("hub", download_tokenizer)


def fetch_suite(version):
    """Return the directory that contains `tests/` of vLLM `version`."""

    def download_tests(directory):
        with tempfile.TemporaryDirectory() as temp_directory:
            _unpack_tests(_download_sdist(version, Path(temp_directory)), directory)
        # The fixtures in vLLM's conftest.py load models, and clean up a GPU after every test.
        (directory / "tests" / "conftest.py").unlink()

    return _get_cached_directory(version, download_tests)


def _download_sdist(version, temp_directory):
    """Download the sdist with unearth, because pip and uv would also build it."""
    _install_packages(temp_directory / "client", "unearth")
    index_url = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")
    command = [sys.executable, "-m", "unearth", "--no-binary", "--python-version", "3.12"]
    command += ["--index-url", index_url] if index_url else []
    command += ["--download", temp_directory, f"vllm=={version}"]
    environment = {**os.environ, "PYTHONPATH": str(temp_directory / "client")}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return next(temp_directory.glob("*.tar.gz"))


def _unpack_tests(sdist, directory):
    with tarfile.open(sdist) as archive:
        for member in archive:
            member.name = member.name.partition("/")[2]
            if member.isfile() and member.name.startswith(("tests/", "examples/")):
                archive.extract(member, directory, filter="data")


def _install_packages(directory, *requirements):
    run_uv("pip", "install", "--python", sys.executable, "--target", directory, *requirements)


def _get_cached_directory(name, populate_directory):
    directory = get_cache_directory() / "vllm-suite" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(directory.parent / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".ready").exists():
            shutil.rmtree(directory, ignore_errors=True)
            populate_directory(directory)
            (directory / ".ready").touch()
    return directory
