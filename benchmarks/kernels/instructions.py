"""Count the instructions per token of kpatch's and vLLM's kernels on gfx942, without a GPU.

    python -m benchmarks.kernels.instructions [RELEASE]...

Both are compiled with the same compiler and flags. An interpreter runs the disassembly on the same
bfloat16 tokens, and counts every instruction that any wave executes, including waits and no-ops.
Both must write the reference's bytes. The exit code is 1 if a goal is missed.
"""

import argparse
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import torch

from patches.cache_kernels.builder.build import find_hip
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS, Layout

from . import gfx942_machine
from .libraries import HOST
from .no_gpu import InterpretedGfx942
from .upstream import UpstreamKernels, read_source


class Comparison(NamedTuple):
    name: str
    token_count: int
    kpatch_counts: gfx942_machine.ExecutionCounts
    vllm_counts: gfx942_machine.ExecutionCounts
    goal: Fraction

    @property
    def ratio(self):
        return Fraction(
            self.kpatch_counts.instructions.total(), self.vllm_counts.instructions.total()
        )


def compare_instruction_counts(interpreter, upstream):
    def write_with_kpatch(layout, operands):
        return interpreter.write_cache(layout, operands)[1]

    def write_with_vllm(layout, operands):
        return gfx942_machine.run_kernel(*upstream.get_launch_arguments(layout, operands), operands)

    # These token counts fill whole thread blocks of kpatch's kernels.
    mla = WriteCase(Layout.FP8, values="exact", token_count=4, block_size=64, padding=0)
    indexer = replace(mla, layout=Layout.INDEXER, token_count=16)
    workloads = [
        ("MLA auto", replace(mla, layout=Layout.COPY), Fraction(1, 8)),
        ("MLA fp8, scale 0.37", replace(mla, scale=0.37), Fraction(1, 4)),
        ("MLA fp8, scale 2", replace(mla, scale=2.0), Fraction(1, 4)),
        ("MLA fp8, scale 1e-30", replace(mla, scale=1e-30), Fraction(1, 4)),
        ("ds_mla", replace(mla, layout=upstream.ds_mla_layout), Fraction(3, 4)),
        ("indexer, blocks of 1", replace(indexer, block_size=1), Fraction(1, 4)),
        ("indexer, ue8m0", replace(indexer, layout=Layout.INDEXER_POW2), Fraction(1, 4)),
    ]
    return [
        Comparison(
            name,
            case.token_count,
            _run_checked(case, write_with_kpatch),
            _run_checked(case, write_with_vllm),
            goal,
        )
        for name, case, goal in workloads
    ]


def _run_checked(case, writer):
    """Run `writer` on `case`, assert that its bytes are correct, and return its counts."""
    operands, memory = case.create_operands(torch.device("cpu"))
    counts = writer(case.layout, operands)
    assert torch.equal(memory, case.compute_expected(FP8_FORMATS["e4m3fnuz"])), (
        f"wrong bytes for {case}"
    )
    return counts


def format_resource_usage(kernels):
    scratch_bytes = max(kernel.scratch_bytes for kernel in kernels)
    register_count = max(kernel.metadata["vgpr_count"] for kernel in kernels)
    wave_count = min(kernel.waves_per_simd for kernel in kernels)
    return (
        f"{len(kernels)} kernels: at most {scratch_bytes} bytes of scratch, "
        f"at most {register_count} vector registers, at least {wave_count} of 8 waves per SIMD"
    )


def format_comparison(comparison):
    both_counts = comparison.kpatch_counts, comparison.vllm_counts
    waves = [counts.waves / comparison.token_count for counts in both_counts]
    totals = [counts.instructions.total() / comparison.token_count for counts in both_counts]
    loads = sorted(name for name in both_counts[0].instructions if name.startswith("global_load"))
    return (
        f"{comparison.name:22} {waves[0]:5g} {f'({waves[1]:g})':>6}  {totals[0]:12.0f} "
        f"{f'({totals[1]:.0f})':>6}  {float(comparison.ratio):.3f}  {comparison.goal}   "
        + " ".join(loads)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", default=["0.19.1", "0.36.0"], metavar="RELEASE")
    releases = parser.parse_args().releases
    interpreter = InterpretedGfx942()
    print(find_hip("gfx942", HOST.python).compiler.version.splitlines()[0])
    print(format_resource_usage(interpreter.kernels.values()))
    meets_goals = True
    for release in releases:
        print(f"\n{'vLLM ' + release:22} waves (vLLM)  instructions (vLLM)  ratio  goal  loads")
        upstream = UpstreamKernels(read_source(release))
        for comparison in compare_instruction_counts(interpreter, upstream):
            print(format_comparison(comparison))
            meets_goals &= comparison.ratio <= comparison.goal
    raise SystemExit(0 if meets_goals else "A ratio exceeds its goal.")


if __name__ == "__main__":
    main()
