"""Time the cache kernels on a GPU, against vLLM's ops and a device copy of the same size.

    python -m benchmarks.kernels.gpu

It needs torch and a compiler. vLLM is optional. The launches are captured in a graph and replayed,
so the times exclude the host. Each launch in a graph has separate tensors, 1 GiB in total for the
larger sizes, so that the data does not stay in the GPU's caches.
"""

import importlib
import statistics
from functools import partial
from typing import NamedTuple

import torch

from patches.cache_kernels.builder.architectures import SUPPORTED, find_architecture
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import Layout
from patches.cache_kernels.cache_ops.manifest import get_device_architecture
from patches.cache_kernels.cache_ops.routing import call_vllm_op
from patches.cache_kernels.cache_ops.self_check import run_self_check

from .libraries import load_library

TOKEN_COUNTS = [4**exponent for exponent in range(8)]
WORKLOADS = {
    "auto": Layout.COPY,
    "fp8": Layout.FP8,
    "fp8_ds_mla": Layout.DS_MLA_POW2,
    "ue8m0": Layout.INDEXER_POW2,
}
WORKING_SET_BYTES = 2**30
MAX_LAUNCH_COUNT = 200
REPLAY_COUNT = 21
# The goals for the largest token count. For the others, the goal is a speed-up of at least 1.
BANDWIDTH_GOAL, SPEEDUP_GOAL = 0.8, 2


class Timings(NamedTuple):
    """The bytes that one launch reads and writes, and times per launch in microseconds."""

    byte_count: int
    copy_time: float
    writer_times: list[float]


def time_graph_replay(calls):
    """Capture `calls` in one graph, and return the median microseconds per call of its replays."""
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT)]
    # The replays are queued without waiting, so that the GPU does not idle during a graph launch.
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return statistics.median(milliseconds) * 1000 / len(calls)


def find_vllm_writer(format_name, layout, device):
    """Return a writer that calls vLLM's op, or None if vLLM is missing or rejects the format."""
    try:
        importlib.import_module("vllm._custom_ops")
        writer = partial(call_vllm_op, torch.ops._C_cache_ops, format_name)
        WriteCase(layout, values="exact", padding=0).run_writer(writer, device)
    except (ImportError, AttributeError, RuntimeError):
        return None
    return writer


def time_writers(writers, layout, token_count, device, timer=time_graph_replay):
    """Time each of `writers`, and a device copy that moves the same number of bytes."""
    case = WriteCase(layout, values="exact", token_count=token_count, block_size=64, padding=0)
    template, _ = case.create_operands(device)
    input_bytes = template.keys.nbytes + (0 if layout.is_indexer else template.rope.nbytes)
    byte_count = input_bytes + token_count * template.cache[0, 0].nbytes
    launches = range(min(MAX_LAUNCH_COUNT, WORKING_SET_BYTES // byte_count + 1))
    operand_sets = [template._make(tensor.clone() for tensor in template) for _ in launches]
    copy_size = (byte_count // 2,)
    sources = [torch.randint(256, copy_size, dtype=torch.uint8, device=device) for _ in launches]
    copy_time = timer([partial(torch.empty_like(source).copy_, source) for source in sources])
    writer_times = [
        timer([partial(writer, layout, operands) for operands in operand_sets])
        for writer in writers
    ]
    return Timings(byte_count, copy_time, writer_times)


def format_timings(timings, token_count):
    """Return the columns of one table row, followed by the goals that it misses."""
    kpatch_time, *vllm_times = timings.writer_times
    is_largest = token_count == TOKEN_COUNTS[-1]
    bandwidth_ratio = timings.copy_time / kpatch_time
    gigabytes_per_second = timings.byte_count / kpatch_time / 1e3
    text = f"{kpatch_time:10.2f} {gigabytes_per_second:7.0f} {bandwidth_ratio:10.0%}"
    if vllm_times:
        speedup, speedup_goal = vllm_times[0] / kpatch_time, SPEEDUP_GOAL if is_largest else 1
        text += f" {vllm_times[0]:8.2f} {speedup:9.2f}"
        if speedup < speedup_goal:
            text += f"  below the speed-up goal of {speedup_goal}"
    else:
        text += f" {'-':>8} {'-':>9}"
    if is_largest and bandwidth_ratio < BANDWIDTH_GOAL:
        text += f"  below the bandwidth goal of {BANDWIDTH_GOAL:.0%}"
    return text


def print_report(library, device, token_counts=TOKEN_COUNTS, timer=time_graph_replay):
    print("format      tokens  kpatch us    GB/s  of a copy  vLLM us  speed-up")
    for format_name, layout in WORKLOADS.items():
        writers = [library.write_cache]
        if vllm_writer := find_vllm_writer(format_name, layout, device):
            writers.append(vllm_writer)
        for token_count in token_counts:
            timings = time_writers(writers, layout, token_count, device, timer)
            print(f"{format_name:11} {token_count:6} {format_timings(timings, token_count)}")


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, but torch finds none.")
    device = torch.device("cuda", torch.cuda.current_device())
    name = get_device_architecture(device)
    architecture = find_architecture(name)
    if architecture is None:
        raise SystemExit(f"The kernels do not support {name}. They support {SUPPORTED}.")
    library = load_library(architecture)
    run_self_check(library, device)
    print(f"{torch.cuda.get_device_name(device)} ({name}), torch {torch.__version__}")
    print_report(library, device)


if __name__ == "__main__":
    main()
