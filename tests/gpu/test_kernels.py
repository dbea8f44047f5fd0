"""`apply`, `verify`, the kernel tests and the kernel benchmark on the GPU."""

import re

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.xdist_group("gpu")]


def test_verify_runs_kernels_on_detected_gpu(installs):
    output = installs["patched"].run_kpatch("verify")
    print(f"\n{output}")
    assert re.search(r"cache-kernels +passed +(sm_|gfx)\w+ ran on the GPU", output)


def test_kernel_tests_pass(installs):
    directory = "tests/kernels/in_torch"
    options = ["-q", "-p", "no:cacheprovider", "-m", "gpu", f"--confcutdir={directory}"]
    output = installs["stock"].run_module(
        "kernel-tests", "pytest", *options, directory, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    summary = output.splitlines()[-1]
    print(f"\nKernel tests: {summary}")
    assert "passed" in summary
    assert "skipped" not in summary


def test_benchmark_times_kpatch_and_vllm(installs):
    """The times are printed and not asserted, because other processes can share the GPU."""
    output = installs["stock"].run_module("benchmark", "benchmarks.kernels.gpu")
    print(f"\n{output}")
    for cache_format in ("auto", "fp8"):
        assert re.search(rf"^{cache_format} +16384( +[\d.]+%?){{5}}", output, re.MULTILINE)
