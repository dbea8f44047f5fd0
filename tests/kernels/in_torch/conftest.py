"""Fixtures for tests that need only torch, pytest and a compiler. `-m gpu` runs them on a GPU."""

import os
from typing import NamedTuple

import pytest
import torch

from benchmarks.kernels.libraries import load_library
from patches.cache_kernels.builder.architectures import find_architecture
from patches.cache_kernels.cache_ops.library import Library
from patches.cache_kernels.cache_ops.manifest import get_device_architecture

HOST_ARCHITECTURES = [find_architecture(name).emulation for name in ("gfx942", "gfx950", "sm_90")]
HOST_FLAGS = os.environ.get("KERNEL_TEST_FLAGS", "").split()

torch.set_num_threads(1)  # The tensors are small, and idle threads would busy-wait.


class Kernels(NamedTuple):
    """A loaded library, and the device on which it runs."""

    library: Library
    device: torch.device

    def write_cache(self, layout, operands):
        assert self.library.write_cache(layout, operands), "the call is unsupported"

    def count_mismatches(self, case):
        return case.count_mismatches(self.write_cache, self.library.fp8, self.device)


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    device = torch.device("cuda", 0)
    architecture = find_architecture(get_device_architecture(device))
    if architecture is None:
        pytest.skip(f"{get_device_architecture(device)} is not supported")
    return Kernels(load_library(architecture), device)


@pytest.fixture(
    scope="session",
    params=[*HOST_ARCHITECTURES, pytest.param("gpu", marks=pytest.mark.gpu)],
    ids=lambda architecture: getattr(architecture, "name", architecture),
)
def kernels(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpu")
    return Kernels(load_library(request.param, host_flags=HOST_FLAGS), torch.device("cpu"))
