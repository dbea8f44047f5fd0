"""Compare the FP8 kernel's reciprocal division with IEEE division for all pairs of significands."""

import subprocess
from pathlib import Path

import pytest

from kpatch.patches.cache_kernels.builder.architectures import find_architecture
from kpatch.patches.cache_kernels.builder.build import read_sources
from tests.kernels.injected_bugs import inject_bug


@pytest.mark.parametrize("bug", [None, "truncated reciprocal"])
def test_every_quotient_rounds_to_the_same_fp8(bug, tmp_path):
    for name, data in (inject_bug(bug) if bug else read_sources()).items():
        (tmp_path / name).write_bytes(data)
    flags = ["-std=c++17", "-O3", "-march=native", *find_architecture("gfx942").emulation.defines]
    source, program = Path(__file__).with_name("all_quotients.cpp"), tmp_path / "all_quotients"
    subprocess.run(["c++", *flags, f"-I{tmp_path}", source, "-o", program], check=True)
    pair_count, mismatch_count = map(int, subprocess.check_output([program]).split())
    assert pair_count == 2**33
    assert bool(mismatch_count) == bool(bug)
