"""Run the tests in in_torch/, which need torch, in vLLM's environments."""

import os
import subprocess

import pytest

from tests.support import REPOSITORY, get_vllm_python

TEST_DIRECTORY = "tests/kernels/in_torch"


def run_pytest(release, *arguments, env=None):
    command = [get_vllm_python(release), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"--confcutdir={TEST_DIRECTORY}", *arguments]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(env or {})}
    result = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    assert "skipped" not in result.stdout.splitlines()[-1], result.stdout


@pytest.mark.parametrize(
    ("release", "files"),
    [
        ("0.36.0", ["bytes", "values"]),
        ("0.36.0", ["guards", "gpu"]),
        ("0.36.0", ["gfx942", "gfx950"]),
    ],
    ids=["bytes-and-values", "guards", "machine-code"],
)
def test_on_cpu(release, files):
    run_pytest(release, "-m", "not gpu", *(f"{TEST_DIRECTORY}/test_{name}.py" for name in files))


@pytest.mark.long
def test_with_asan_and_ubsan():
    """Each tensor ends with its last row, so a read or write one byte beyond it is detected."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "CXX": "g++",
        "KERNEL_TEST_FLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    # The long sweeps repeat the same accesses, and the huge caches would need shadow memory.
    exclusions = "not (every_block_size or scales or largest_slot or 4_gb)"
    selection = f"(wave64-e4m3fnuz or wave32) and {exclusions}"
    run_pytest(
        "0.19.1", "-s", "-m", "not gpu", "-k", selection, f"{TEST_DIRECTORY}/test_bytes.py", env=env
    )
