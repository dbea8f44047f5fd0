"""Test that a diff to vLLM's cache kernels is built for gfx942, and changes the written bytes."""

import subprocess

import pytest

from kpatch.native.installation import LIBRARY_PATH
from tests.kernels.rocm import create_rocm_python, fetch_rocm
from tests.kernels.sources import (
    CACHE_KERNELS,
    copy_release_with_libraries,
    fetch_release_sources,
    write_cache_kernels_diff,
)
from tests.support import REPOSITORY, get_vllm_python, run_kpatch


@pytest.mark.long
def test_changed_fp8_divisor(tmp_path):
    root = copy_release_with_libraries("0.36.0", tmp_path / "site")
    diff_path = tmp_path / "divisor.patch"
    write_cache_kernels_diff(diff_path, "kFp8ScaleDivisor = 224.f", "kFp8ScaleDivisor = 96.f")
    options = ["--path", root, "--python", create_rocm_python(tmp_path / "python")]
    options += ["--patches", diff_path, "--no-builtin", "--arch", "gfx942"]
    result = run_kpatch("apply", *options, env={"ROCM_PATH": str(fetch_rocm())})
    assert result.returncode == 0, result.stdout + result.stderr

    command = [get_vllm_python("0.36.0"), "-m", "tests.kernels.in_torch.check_divisor"]
    command += [fetch_release_sources("0.36.0") / CACHE_KERNELS, root / "vllm" / LIBRARY_PATH, "96"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
