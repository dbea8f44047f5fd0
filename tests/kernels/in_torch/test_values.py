"""Tests with expected bytes derived from the format definitions, including vLLM's known bugs.

They do not use the reference, so they also check its assumptions.
"""

import math

import pytest
import torch

from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import Layout


def is_fnuz(kernels):
    return kernels.library.fp8.dtype == torch.float8_e4m3fnuz


def write_rows(kernels, layout, keys, scale=1.0):
    """Write `keys` and return their cache rows. A block size of 1 keeps indexer rows contiguous."""
    case = WriteCase(
        layout, keys.dtype, token_count=len(keys), block_size=1, padding=0, scale=scale
    )
    operands, _ = case.create_operands(kernels.device)
    operands.keys.copy_(keys.expand_as(operands.keys))
    operands.slots.copy_(torch.arange(len(keys)))
    kernels.write_cache(layout, operands)
    return operands.cache[: len(keys), 0].cpu()


def quantize_values(kernels, values, dtype, scale=1.0):
    keys = torch.tensor(values, dtype=dtype)[:, None]
    return write_rows(kernels, Layout.FP8, keys, scale)[:, 0].tolist()


def get_scales(layout, rows):
    return (rows[:, 128:] if layout.is_indexer else rows[:, 512:528]).clone().view(torch.float32)


def compute_relative_error(kernels, layout, dtype, sigma):
    width = 128 if layout.is_indexer else 512
    keys = (sigma * torch.randn(64, width, generator=torch.Generator().manual_seed(0))).to(dtype)
    rows = write_rows(kernels, layout, keys)
    values = rows[:, :width].view(kernels.library.fp8.dtype).float()
    restored = values * get_scales(layout, rows).repeat_interleave(128, 1)
    return float((restored - keys.float()).norm() / keys.float().norm())


@pytest.mark.parametrize("sigma", [1.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [Layout.DS_MLA, Layout.INDEXER])
def test_error_matches_fp8_precision(kernels, layout, dtype, sigma):
    """A maximum over raw float16 bits gives up to 69%, and 448 on e4m3fnuz gives 21%."""
    assert 0.024 < compute_relative_error(kernels, layout, dtype, sigma) < 0.027


def test_float32_indexer_error(kernels):
    assert 0.024 < compute_relative_error(kernels, Layout.INDEXER, torch.float32, 1.0) < 0.027


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [Layout.DS_MLA, Layout.INDEXER])
def test_scale_is_amax_over_divisor(kernels, layout, dtype):
    rows = write_rows(kernels, layout, torch.tensor([[-3.5]], dtype=dtype))
    assert set(get_scales(layout, rows)[0].tolist()) == {1 / 64 if is_fnuz(kernels) else 1 / 128}
    assert rows[0, 0] == 0xFE  # -224 in e4m3fnuz, and -448 in e4m3fn


def test_float16_quotient_is_rounded_once(kernels):
    """1.0625 lies halfway between 1 and 1.125. Float16 would round this quotient onto it."""
    code_of_one = 0x40 if is_fnuz(kernels) else 0x38
    assert quantize_values(kernels, [1.0625], torch.float16, scale=0.9999) == [code_of_one + 1]
    assert quantize_values(kernels, [1.0625, 1.1875], torch.float16) == [
        code_of_one,
        code_of_one + 2,
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_quotient_saturates(kernels, dtype):
    expected = [0x7F, 0xFF] if is_fnuz(kernels) else [0x7E, 0xFE]
    assert quantize_values(kernels, [1000, -1000], dtype, scale=0.01) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zeros_infinities_and_nan(kernels, dtype):
    values = [0.0, -0.0, -1e-5, math.inf, -math.inf, math.nan, -math.nan]
    fnuz = [0x00, 0x00, 0x00, 0x80, 0x80, 0x80, 0x80]
    fn = [0x00, 0x80, 0x80, 0x7E, 0xFE, 0x7F, 0x7F]
    assert quantize_values(kernels, values, dtype) == (fnuz if is_fnuz(kernels) else fn)


def test_scale_minimum_and_rounding(kernels):
    keys = torch.tensor([[0.0], [3.5], [3.75]], dtype=torch.bfloat16)
    divisor = 224 if is_fnuz(kernels) else 448
    exact_scale = 3.5 / divisor
    expected = {
        Layout.DS_MLA: [2.0**-126, exact_scale, 3.75 / divisor],
        Layout.DS_MLA_POW2: [2.0**-13, exact_scale, 2 * exact_scale],
        Layout.INDEXER: [1e-4 / divisor, exact_scale, 3.75 / divisor],
        Layout.INDEXER_POW2: [2.0**-21 * 224 / divisor, exact_scale, 2 * exact_scale],
    }
    for layout, scales in expected.items():
        actual = get_scales(layout, write_rows(kernels, layout, keys))[:, 0].tolist()
        assert actual == pytest.approx(scales, rel=1e-7, abs=0), layout
    exponent = 127 + int(math.log2(exact_scale))
    assert write_rows(kernels, Layout.INDEXER_MX, keys)[1, 128:].tolist() == [exponent] * 4


def test_skip_scale_never_reads_the_scale(kernels):
    keys = torch.tensor([[1.0]], dtype=torch.bfloat16)
    code = write_rows(kernels, Layout.FP8_UNSCALED, keys, scale=math.nan)[0, 0]
    assert code == (0x40 if is_fnuz(kernels) else 0x38)
