"""Tests of the real gfx942 library without a GPU.

Its host code runs on a stub HIP runtime, and its machine code runs in an interpreter.
"""

from dataclasses import replace

import pytest
import torch

from benchmarks.kernels import gfx942_machine
from benchmarks.kernels.instructions import compare_instruction_counts
from benchmarks.kernels.no_gpu import STREAM, InterpretedGfx942
from benchmarks.kernels.upstream import UpstreamKernels, read_source
from patches.cache_kernels.cache_ops import self_check
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS, Layout

from .scales import EDGE_CASE_SCALES

CPU = torch.device("cpu")
FNUZ = FP8_FORMATS["e4m3fnuz"]


@pytest.fixture(scope="module")
def gfx942():
    if torch.version.hip:
        pytest.skip("the real HIP runtime would get the launches")
    return InterpretedGfx942()


@pytest.fixture
def interpreter(gfx942):
    """The library of the tests that test_gfx950.py shares."""
    return gfx942


def test_self_check_covers_every_kernel(interpreter):
    launched_kernels = []

    def write_and_record(layout, operands):
        launched_kernels.append(interpreter.write_cache(layout, operands)[0])

    for case in self_check.iter_cases():
        if case.values != "patterns":
            assert (
                replace(case, token_count=6).count_mismatches(
                    write_and_record, interpreter.library.fp8, CPU
                )
                == 0
            ), case
    assert [
        name for name, kernel in interpreter.kernels.items() if kernel not in launched_kernels
    ] == []


@pytest.mark.parametrize(
    "case",
    [
        WriteCase(Layout.FP8, torch.bfloat16, "patterns", rope=0),
        WriteCase(Layout.FP8, torch.float16, "patterns", rope=0, scale=2.0),
        WriteCase(Layout.FP8, torch.float16, "patterns", rope=0, scale=-7.0),
        WriteCase(Layout.FP8, torch.bfloat16, "patterns", rope=0, scale=3e-39),
        WriteCase(Layout.FP8, torch.bfloat16, "patterns", rope=0, scale=7e36),
        WriteCase(Layout.INDEXER_POW2, torch.bfloat16, "patterns", seed=1),
    ],
)
def test_every_16_bit_pattern(interpreter, case):
    assert case.count_mismatches(interpreter.write_cache, interpreter.library.fp8, CPU) == 0


def test_instruction_limit_for_all_scales(interpreter):
    for scale in EDGE_CASE_SCALES:
        case = WriteCase(Layout.FP8, token_count=4, scale=scale)
        operands, memory = case.create_operands(CPU)
        _, counts = interpreter.write_cache(Layout.FP8, operands)
        assert torch.equal(memory, case.compute_expected(interpreter.library.fp8)), scale
        assert counts.instructions.total() / case.token_count <= 1077 / 4, scale


@pytest.mark.parametrize("layout", [Layout.FP8, Layout.INDEXER])
def test_offset_above_4_gb(interpreter, layout):
    case = WriteCase(layout, token_count=1, block_size=1, padding=0)
    operands, _ = case.create_operands(CPU)
    interpreter.write_cache(layout, operands._replace(slots=torch.tensor([2])))
    cache = torch.empty_strided(operands.cache.shape, (2_300_000_000, 0, 1), dtype=torch.uint8)
    interpreter.write_cache(layout, operands._replace(cache=cache, slots=torch.tensor([2])))
    assert torch.equal(cache[2], operands.cache[2])


def test_no_scratch_memory_and_full_occupancy(interpreter):
    assert {
        (kernel.scratch_bytes, kernel.waves_per_simd) for kernel in interpreter.kernels.values()
    } == {(0, 8)}


def test_launches_once_on_current_stream(gfx942):
    gfx942.events.clear()
    gfx942.write_cache(Layout.FP8, WriteCase(Layout.FP8, token_count=0).create_operands(CPU)[0])
    assert gfx942.events == []
    gfx942.write_cache(Layout.FP8, WriteCase(Layout.FP8, token_count=1).create_operands(CPU)[0])
    assert gfx942.events == ["guard", "stream", f"launch on {STREAM:#x}", "unguard"]


def test_failed_launch_raises(gfx942, monkeypatch):
    monkeypatch.setattr(gfx942, "launch_error", 98)
    with pytest.raises(RuntimeError, match="runtime error 98"):
        gfx942.write_cache(
            Layout.COPY, WriteCase(Layout.COPY, token_count=1).create_operands(CPU)[0]
        )
    assert gfx942.events[-1] == "unguard"


@pytest.mark.parametrize("release", ["0.19.1", "0.36.0"])
def test_compared_with_vllm(gfx942, release):
    """Instruction counts are deterministic. The comparison also checks the bytes of both sides."""
    upstream = UpstreamKernels(read_source(release))
    is_newest = release == "0.36.0"
    assert (upstream.ds_mla_layout is Layout.DS_MLA_POW2) == upstream.has_mxfp8 == is_newest
    for comparison in compare_instruction_counts(gfx942, upstream):
        assert comparison.ratio <= comparison.goal, comparison.name
        assert comparison.kpatch_counts.waves <= comparison.token_count
        assert comparison.kpatch_counts.instructions["global_load_dwordx4"]
        assert bool(comparison.kpatch_counts.instructions["v_cvt_pk_fp8_f32"]) == (
            comparison.name != "MLA auto"
        )

    def write_with_vllm(layout, operands):
        gfx942_machine.run_kernel(*upstream.get_launch_arguments(layout, operands), operands)

    # For bfloat16, vLLM's kernels write the reference's bytes, including special values.
    layouts = [Layout.FP8, upstream.ds_mla_layout, Layout.INDEXER, Layout.INDEXER_POW2]
    for layout in layouts + [Layout.INDEXER_MX] * is_newest:
        assert (
            WriteCase(layout, token_count=6, padding=0).count_mismatches(write_with_vllm, FNUZ, CPU)
            == 0
        ), layout
