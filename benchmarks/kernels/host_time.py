"""Compare the host time per call of kpatch's gfx942 library and of a plain C++ torch op.

    python -m benchmarks.kernels.host_time DIRECTORY

DIRECTORY contains a vllm/ that was patched with `--arch gfx942`. No GPU is needed: on both sides
the launch, the device guard and the stream lookup are no-ops, so only the path from vLLM's wrapper
to the launch is timed. A real launch adds the same time to both. The exit code is 1 if a ratio
exceeds 1.3.
"""

import argparse
import ctypes
import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

from kpatch.native import toolchain

from .libraries import create_temporary_directory
from .no_gpu import create_symbol_finder, load_hip_stub, set_launch_handler

MAX_RATIO = 1.3
ROUND_COUNT, CALLS_PER_ROUND = 60, 5000


def call_plain_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
    torch.ops.plain_cache_ops.concat_and_cache_mla(
        kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale
    )


def call_plain_indexer(k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype):
    torch.ops.plain_cache_ops.indexer_k_quant_and_cache(
        k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype
    )


def load_plain_op():
    torch_directory = Path(torch.__file__).parent
    output = create_temporary_directory() / "plain_op.so"
    command = [
        *toolchain.find_cxx(toolchain.Purpose("the benchmark", "")).command,
        "-std=c++20",
        "-O2",
        "-fPIC",
        "-shared",
    ]
    command += [
        Path(__file__).with_name("plain_op.cpp"),
        f"-I{torch_directory}/include",
        f"-L{torch_directory}/lib",
    ]
    toolchain.run_command([*command, "-ltorch_cpu", "-lc10", "-o", output], "compile the plain op")
    return ctypes.CDLL(str(output))


def compare_host_times(kpatch_function, plain_function, arguments):
    """Return the median microseconds per call of each function, and the median ratio.

    Rounds alternate and measure CPU time, so that other processes affect both functions equally.
    """
    timers = [
        timeit.Timer(
            "call(*arguments)",
            timer=time.thread_time,
            globals={"call": function, "arguments": arguments},
        )
        for function in (kpatch_function, plain_function)
    ]
    rounds = [
        [timer.timeit(CALLS_PER_ROUND) / CALLS_PER_ROUND * 1e6 for timer in timers]
        for _ in range(ROUND_COUNT)
    ]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    return *times, statistics.median(a / b for a, b in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    sys.path.insert(0, str(parser.parse_args().directory))
    load_hip_stub()
    no_op = load_plain_op().no_op
    set_launch_handler(no_op)

    from vllm import _custom_ops
    from vllm._kpatch.cache_ops import router
    from vllm._kpatch.cache_ops.cases import WriteCase
    from vllm._kpatch.cache_ops.formats import FP8_FORMATS, Layout
    from vllm._kpatch.cache_ops.library import Library

    cpu = torch.device("cpu")
    gpu_functions = ["create_cuda_guard", "delete_cuda_guard", "get_current_cuda_stream"]
    path = router.manifest.directory / router.manifest.architectures["gfx942"]["library"]
    find_symbol = create_symbol_finder(dict.fromkeys(gpu_functions, no_op))
    router.libraries[cpu] = Library(path, FP8_FORMATS["e4m3fnuz"], find_symbol)

    print(f"torch {torch.__version__}\n{'':10} kpatch us  plain us  ratio")
    max_ratio = 0
    with torch.inference_mode():
        for name, layout in [("auto", Layout.COPY), ("fp8", Layout.FP8), ("ue8m0", Layout.INDEXER)]:
            (keys, rope, cache, slots, scale), _ = WriteCase(layout).create_operands(cpu)
            if layout.is_indexer:
                functions = _custom_ops.indexer_k_quant_and_cache, call_plain_indexer
                kpatch_time, plain_time, ratio = compare_host_times(
                    *functions, (keys, cache, slots, 128, name)
                )
            else:
                functions = _custom_ops.concat_and_cache_mla, call_plain_mla
                kpatch_time, plain_time, ratio = compare_host_times(
                    *functions, (keys, rope, cache, slots, name, scale)
                )
            print(f"{name:10} {kpatch_time:9.2f} {plain_time:9.2f}  {ratio:.2f}")
            max_ratio = max(max_ratio, ratio)
    raise SystemExit(0 if max_ratio <= MAX_RATIO else f"The goal of {MAX_RATIO} was missed.")


if __name__ == "__main__":
    main()
