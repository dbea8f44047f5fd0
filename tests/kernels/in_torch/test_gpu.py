"""Tests of streams, graphs and device selection, which need a GPU, and of the GPU benchmark."""

import json
import time

import pytest
import torch

from benchmarks.kernels import gpu as benchmark
from benchmarks.kernels.libraries import HOST, load_library
from patches.cache_kernels import cache_ops
from patches.cache_kernels.builder.architectures import find_architecture
from patches.cache_kernels.builder.build import build_library
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import Layout
from patches.cache_kernels.cache_ops.manifest import get_device_architecture
from patches.cache_kernels.cache_ops.routing import Router, call_vllm_op

parametrize_layout = pytest.mark.parametrize("layout", Layout, ids=lambda layout: layout.name)


@pytest.mark.gpu
@parametrize_layout
def test_graph_replay_reads_new_operands(gpu, layout):
    operands, memory = WriteCase(layout, padding=0).create_operands(gpu.device)
    gpu.write_cache(layout, operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu.write_cache(layout, operands)
    for seed, scale in [(1, 0.11), (2, 4.0)]:
        case = WriteCase(layout, padding=0, seed=seed, scale=scale)
        for captured, new_tensor in zip(operands, case.create_operands(gpu.device)[0], strict=True):
            captured.copy_(new_tensor)
        graph.replay()
        assert torch.equal(memory.cpu(), case.compute_expected(gpu.library.fp8))


@pytest.mark.gpu
@parametrize_layout
def test_launch_is_async_without_allocation(gpu, layout):
    operands, memory = WriteCase(layout).create_operands(gpu.device)
    # Load the kernel first, because loading can synchronize the device.
    gpu.write_cache(layout, WriteCase(layout).create_operands(gpu.device)[0])
    keys = operands.keys.clone()
    operands.keys.copy_(torch.zeros_like(keys))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        operands.keys.copy_(keys)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        gpu.write_cache(layout, operands)
        assert not stream.query()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    assert torch.equal(memory.cpu(), WriteCase(layout).compute_expected(gpu.library.fp8))


@pytest.mark.gpu
def test_launches_on_tensor_device(gpu):
    last_device = torch.device("cuda", torch.cuda.device_count() - 1)
    assert (
        WriteCase(Layout.FP8).count_mismatches(gpu.write_cache, gpu.library.fp8, last_device) == 0
    )
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_cpu_scale_is_unsupported(gpu):
    operands, _ = WriteCase(Layout.FP8).create_operands(gpu.device)
    assert not gpu.library.write_cache(Layout.FP8, operands._replace(scale=operands.scale.cpu()))


@pytest.mark.gpu
@parametrize_layout
def test_long_prefill(gpu, layout):
    assert gpu.count_mismatches(WriteCase(layout, token_count=16_384, block_size=64)) == 0


@pytest.mark.gpu
def test_first_call_during_capture_falls_back(gpu, tmp_path, monkeypatch):
    architecture = find_architecture(get_device_architecture(gpu.device))
    (tmp_path / "k.so").write_bytes(build_library(architecture, HOST))
    content = {
        "scale_rules": {"fp8_ds_mla": None, "mxfp8": None},
        "architectures": {architecture.name: {"fp8": architecture.fp8, "library": "k.so"}},
    }
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    monkeypatch.setattr(cache_ops, "router", Router(tmp_path))
    monkeypatch.delenv("KPATCH_KERNELS", raising=False)
    operands, _ = WriteCase(Layout.FP8).create_operands(gpu.device)

    def is_handled_during_capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            operands.scale.mul_(1)  # A graph must not be empty.
            return call_vllm_op(cache_ops, "fp8", Layout.FP8, operands)

    assert not is_handled_during_capture()
    assert call_vllm_op(cache_ops, "fp8", Layout.FP8, operands)
    assert is_handled_during_capture()


def test_benchmark_runs_with_cpu_timer(capsys, monkeypatch):
    def time_calls(calls):
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6

    monkeypatch.setattr(benchmark, "MAX_LAUNCH_COUNT", 2)
    monkeypatch.setattr(benchmark, "find_vllm_writer", lambda *_: library.write_cache)
    library = load_library(find_architecture("host"))
    capsys.readouterr()  # A first build reports its progress.
    benchmark.print_report(library, torch.device("cpu"), [1, 4], time_calls)
    _, *rows = capsys.readouterr().out.splitlines()
    expected = [[name, token_count] for name in benchmark.WORKLOADS for token_count in ("1", "4")]
    assert [row.split()[:2] for row in rows] == expected
