"""Run test_gfx942.py's machine code tests on the gfx950 library. This needs llvm-objdump 20+."""

import numpy as np
import pytest
import torch

from benchmarks.kernels.gfx942_operations import FP8_CONVERSIONS
from benchmarks.kernels.no_gpu import InterpretedGfx950

from .test_gfx942 import (  # noqa: F401
    test_every_16_bit_pattern,
    test_instruction_limit_for_all_scales,
    test_no_scratch_memory_and_full_occupancy,
    test_offset_above_4_gb,
    test_self_check_covers_every_kernel,
)


@pytest.fixture(scope="module")
def interpreter():
    if torch.version.hip:
        pytest.skip("the real HIP runtime would get the launches")
    return InterpretedGfx950()


def test_fp8_conversion_matches_torch():
    bits = np.arange(1 << 16, dtype=np.uint64) << 16
    values = torch.from_numpy(bits.astype(np.uint32).view(np.float32))
    is_in_range = (values.abs() <= 448).numpy()
    expected = values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert (FP8_CONVERSIONS["gfx950"](bits[is_in_range]) == expected[is_in_range]).all()
