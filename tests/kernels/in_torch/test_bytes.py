"""The kernels write exactly the reference's bytes, and change no byte outside the written rows."""

import itertools
import math
import random

import pytest
import torch

from patches.cache_kernels.cache_ops import reference
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import Layout
from patches.cache_kernels.cache_ops.self_check import run_self_check

from .scales import EDGE_CASE_SCALES

CPU = torch.device("cpu")
DTYPES_16_BIT = [torch.bfloat16, torch.float16]
PLAIN_LAYOUTS = [Layout.COPY, Layout.FP8, Layout.FP8_UNSCALED]
INDEXER_LAYOUTS = [layout for layout in Layout if layout.is_indexer]
parametrize_layout = pytest.mark.parametrize("layout", Layout, ids=lambda layout: layout.name)


def assert_exact(kernels, cases):
    cases = list(cases)
    assert cases
    assert {
        case: mismatch_count for case in cases if (mismatch_count := kernels.count_mismatches(case))
    } == {}


def test_self_check_passes(kernels):
    assert run_self_check(kernels.library, kernels.device) > 2 * len(Layout)


@parametrize_layout
def test_every_16_bit_pattern(kernels, layout):
    """With seed 0 a tile has adjacent values. With seed 1 it mixes NaN, infinity and numbers."""
    variants = [(0, 16), (1, 16), (0, 1)]
    assert_exact(
        kernels,
        (
            WriteCase(layout, dtype, "patterns", seed=seed, padding=padding)
            for dtype in DTYPES_16_BIT
            for seed, padding in variants
        ),
    )


def test_edge_case_scales(kernels):
    scales = itertools.product(DTYPES_16_BIT, EDGE_CASE_SCALES)
    assert_exact(
        kernels, (WriteCase(Layout.FP8, dtype, "patterns", scale=scale) for dtype, scale in scales)
    )


def test_scales_of_every_exponent(kernels):
    """Only bfloat16 has this range. A scale with few bits puts many quotients on or near a tie."""
    rng = random.Random(kernels.library.name)
    scales = [
        rng.choice([-1, 1])
        * (rng.randrange(17, 32) / 16 + rng.randint(-2, 2) * 2**-23)
        * 2**exponent
        for exponent in range(-149, 128)
    ]
    assert_exact(
        kernels, (WriteCase(Layout.FP8, values="patterns", rope=0, scale=scale) for scale in scales)
    )


@parametrize_layout
def test_padded_and_misaligned_rows(kernels, layout):
    variants = itertools.product(DTYPES_16_BIT, [0, 1, 2, 4, 8, 24, 1600])
    assert_exact(
        kernels,
        (WriteCase(layout, dtype, padding=padding, token_count=11) for dtype, padding in variants),
    )


@pytest.mark.parametrize("layout", [Layout.COPY, Layout.DS_MLA, Layout.INDEXER_POW2])
def test_every_block_size(kernels, layout):
    sizes = range(1, 257)
    assert_exact(
        kernels,
        (WriteCase(layout, block_size=size, token_count=3, padding=0, seed=size) for size in sizes),
    )


@parametrize_layout
def test_partial_waves_and_blocks(kernels, layout):
    counts = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]
    assert_exact(kernels, (WriteCase(layout, token_count=count, block_size=7) for count in counts))


def test_other_widths(kernels):
    shapes = [(256, 32), (256, 64), (512, 0), (8, 8), (512, 256), (512, 520), (1024, 64), (7, 3)]
    cases = [
        WriteCase(layout, width=width, rope=rope_width, token_count=2)
        for layout in PLAIN_LAYOUTS
        for width, rope_width in shapes
    ]
    cases += [
        WriteCase(layout, width=width) for layout in INDEXER_LAYOUTS[:2] for width in (256, 640)
    ]
    cases += [
        WriteCase(Layout.DS_MLA_POW2, rope=0, has_rope_part=has_rope_part)
        for has_rope_part in (True, False)
    ]
    assert_exact(kernels, cases)


def test_float32_input(kernels):
    layouts = itertools.product(PLAIN_LAYOUTS + INDEXER_LAYOUTS, [0, 1])
    assert_exact(
        kernels, (WriteCase(layout, torch.float32, padding=padding) for layout, padding in layouts)
    )


@parametrize_layout
def test_invalid_slots_write_nothing(kernels, layout):
    operands, memory = WriteCase(layout, token_count=5).create_operands(kernels.device)
    before = memory.clone()
    capacity = operands.cache.shape[0] * operands.cache.shape[1]
    operands.slots.copy_(torch.tensor([-1, -(2**63), capacity, 2**32, 2**63 - 1]))
    kernels.write_cache(layout, operands)
    assert torch.equal(memory, before)


@parametrize_layout
def test_ignores_rows_without_slots(kernels, layout):
    def truncate_slots(writer):
        return lambda layout, operands: writer(
            layout, operands._replace(slots=operands.slots[:10].clone())
        )

    def write_reference(layout, operands):
        reference.write_cache(layout, operands, kernels.library.fp8)

    actual = WriteCase(layout).run_writer(truncate_slots(kernels.write_cache), kernels.device)
    assert torch.equal(actual, WriteCase(layout).run_writer(truncate_slots(write_reference), CPU))


@pytest.mark.parametrize("block_count", [2, 70_001], ids=["long-stride", "many-blocks"])
@pytest.mark.parametrize("layout", [Layout.COPY, Layout.FP8, Layout.DS_MLA, Layout.INDEXER])
def test_offset_above_4_gb(kernels, layout, block_count):
    """On the CPU, only the accessed pages of the cache use memory."""
    case = WriteCase(layout, token_count=3, block_size=3, padding=0)
    small_operands, _ = case.create_operands(CPU)
    small_operands = small_operands._replace(
        cache=torch.zeros_like(small_operands.cache[:1]), slots=torch.tensor([2, 0, 1])
    )
    reference.write_cache(layout, small_operands, kernels.library.fp8)

    stride = 4_600_000_000 // small_operands.cache.itemsize // (block_count - 1) // 16 * 16
    shape, strides = (
        (block_count, *small_operands.cache.shape[1:]),
        (stride, *small_operands.cache.stride()[1:]),
    )
    cache = torch.empty_strided(
        shape, strides, dtype=small_operands.cache.dtype, device=kernels.device
    )
    cache[-1] = 0
    operands, _ = case.create_operands(kernels.device)
    slots = (small_operands.slots + 3 * (block_count - 1)).to(kernels.device)
    kernels.write_cache(layout, operands._replace(cache=cache, slots=slots))
    assert torch.equal(cache[-1].cpu().view(torch.uint8), small_operands.cache[0].view(torch.uint8))


@pytest.mark.parametrize("block_size", [3, 7, 255, 65_537, 2**30 - 1])
def test_largest_slot_indices(kernels, block_size):
    """Blocks overlap to save memory: row r of block b is at byte 2 * (b + r)."""
    block_count = (2**31 - 1) // block_size
    memory = torch.empty(2 * (block_count + block_size), dtype=torch.uint8, device=kernels.device)
    cache = memory.as_strided((block_count, block_size, 1), (2, 2, 1))
    operands, _ = WriteCase(
        Layout.FP8, values="exact", token_count=1, width=1, rope=0
    ).create_operands(kernels.device)
    operands.keys.fill_(math.nan)
    last_slot = block_count * block_size - 1
    for slot in (last_slot, last_slot - block_size, last_slot - block_size + 1):
        offset = 2 * sum(divmod(slot, block_size))
        memory[offset] = 0
        kernels.write_cache(
            Layout.FP8, operands._replace(cache=cache, slots=operands.slots.fill_(slot))
        )
        assert memory[offset] == kernels.library.fp8.nan


def to_strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


UNSUPPORTED_CALLS = {
    "float64 input": (
        Layout.FP8,
        lambda operands: {"keys": operands.keys.double(), "rope": operands.rope.double()},
    ),
    "mixed input types": (Layout.FP8, lambda operands: {"rope": operands.rope.half()}),
    "a cache of another type": (
        Layout.COPY,
        lambda operands: {"cache": operands.cache.view(torch.float16)},
    ),
    "an e5m2 cache": (
        Layout.FP8,
        lambda operands: {"cache": operands.cache.view(torch.float8_e5m2)},
    ),
    "short cache rows": (Layout.COPY, lambda operands: {"cache": operands.cache[..., :-8]}),
    "a flat cache": (Layout.COPY, lambda operands: {"cache": operands.cache[0]}),
    "empty blocks": (Layout.COPY, lambda operands: {"cache": operands.cache[:, :0]}),
    "non-contiguous rows": (Layout.COPY, lambda operands: {"keys": to_strided(operands.keys)}),
    "a head axis": (Layout.COPY, lambda operands: {"rope": operands.rope[:, None]}),
    "too few key rows": (Layout.COPY, lambda operands: {"keys": operands.keys[:3]}),
    "too few RoPE rows": (Layout.COPY, lambda operands: {"rope": operands.rope[:3]}),
    "int32 slots": (Layout.COPY, lambda operands: {"slots": operands.slots.int()}),
    "strided slots": (Layout.COPY, lambda operands: {"slots": to_strided(operands.slots)}),
    "a scalar slot": (Layout.COPY, lambda operands: {"slots": operands.slots[0]}),
    "a float64 scale": (Layout.FP8, lambda operands: {"scale": operands.scale.double()}),
    "an empty scale": (Layout.FP8, lambda operands: {"scale": operands.scale[:0]}),
    "float32 ds_mla": (
        Layout.DS_MLA,
        lambda operands: {"keys": operands.keys.float(), "rope": operands.rope.float()},
    ),
    "no RoPE with the old scale rule": (
        Layout.DS_MLA,
        lambda operands: {"rope": operands.rope[:, :0]},
    ),
    "RoPE in 528-byte rows": (
        Layout.DS_MLA_POW2,
        lambda operands: {"cache": operands.cache[..., :528]},
    ),
    "half a tile": (Layout.INDEXER, lambda operands: {"keys": operands.keys[:, :64]}),
    "rows without scale bytes": (
        Layout.INDEXER,
        lambda operands: {"cache": operands.cache[..., :128].clone()},
    ),
    "non-contiguous indexer block": (
        Layout.INDEXER,
        lambda operands: {"cache": operands.cache[:, ::2]},
    ),
    "another device": (Layout.COPY, lambda operands: {"keys": operands.keys.to("meta")}),
}


@pytest.mark.parametrize("name", UNSUPPORTED_CALLS)
def test_unsupported_call_writes_nothing(kernels, name):
    layout, get_changes = UNSUPPORTED_CALLS[name]
    operands, memory = WriteCase(layout).create_operands(kernels.device)
    before = memory.clone()
    assert not kernels.library.write_cache(layout, operands._replace(**get_changes(operands)))
    assert torch.equal(memory, before)


def test_requires_native_fp8_dtype(kernels):
    operands, _ = WriteCase(Layout.FP8).create_operands(kernels.device)
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        is_supported = kernels.library.write_cache(
            Layout.FP8, operands._replace(cache=operands.cache.view(dtype))
        )
        assert is_supported == (dtype == kernels.library.fp8.dtype)


@parametrize_layout
def test_releases_tensor_references(kernels, layout):
    operands, _ = WriteCase(layout, token_count=1).create_operands(kernels.device)
    before = [tensor._use_count() for tensor in operands]
    kernels.write_cache(layout, operands)
    assert not kernels.library.write_cache(layout, operands._replace(slots=operands.slots.int()))
    assert [tensor._use_count() for tensor in operands] == before
