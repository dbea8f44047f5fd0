"""The stock and the patched copy of vLLM, and the checkpoint that both serve."""

import os
from pathlib import Path

import pytest

from tests.support import ENVIRONMENTS, get_vllm_python

from .installs import Install


@pytest.fixture(scope="package")
def installs(tmp_path_factory):
    """A stock and a patched copy of the vLLM in $KPATCH_GPU_PYTHON, or of the newest release."""
    python = os.environ.get("KPATCH_GPU_PYTHON")
    if not python and not Path("/dev/nvidiactl").exists():
        pytest.skip("no NVIDIA GPU, and KPATCH_GPU_PYTHON is not set")
    python = Path(python or get_vllm_python(ENVIRONMENTS[-1]))
    copies = {name: Install(python, tmp_path_factory.mktemp(name)) for name in ("stock", "patched")}
    for install in copies.values():
        install.copy_vllm()
    copies["patched"].run_kpatch("apply")  # Without --arch, `apply` must detect the GPU.
    return copies


@pytest.fixture(scope="package")
def model_directory(installs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    installs["stock"].run_module("checkpoint", "tests.gpu.checkpoint", directory)
    return directory
