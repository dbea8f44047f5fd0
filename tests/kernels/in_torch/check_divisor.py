"""Run the indexer kernel of a rebuilt cache_kernels.cu in the interpreter, and check its bytes.

python -m tests.kernels.in_torch.check_divisor SOURCE LIBRARY DIVISOR
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.kernels.gfx942_machine import run_kernel
from benchmarks.kernels.upstream import UpstreamKernels
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS, Layout


def check_divisor(source_path, library_path, divisor):
    kernels = UpstreamKernels(Path(source_path).read_text(), Path(library_path).read_bytes())

    def write_cache(layout, operands):
        run_kernel(*kernels.get_launch_arguments(layout, operands), operands)

    stock_format = FP8_FORMATS["e4m3fnuz"]
    case = WriteCase(Layout.INDEXER, token_count=6, padding=0)
    actual = case.run_writer(write_cache, torch.device("cpu"))
    assert torch.equal(actual, case.compute_expected(replace(stock_format, divisor=float(divisor))))
    assert not torch.equal(actual, case.compute_expected(stock_format))


if __name__ == "__main__":
    check_divisor(*sys.argv[1:])
