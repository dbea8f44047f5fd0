"""Load every installed kernel library, and compare what the kernels write with the reference."""

import ctypes
from functools import partial
from typing import Any
from unittest import mock

import torch
from vllm._kpatch import cache_ops
from vllm._kpatch.cache_ops.cases import WriteCase
from vllm._kpatch.cache_ops.library import export_hip_runtime, open_library
from vllm._kpatch.cache_ops.manifest import get_device_architecture
from vllm._kpatch.cache_ops.rebuilt import INDEXER_OP, MLA_OP, get_rebuilt_ops
from vllm._kpatch.cache_ops.routing import Router, call_vllm_op, is_disabled
from vllm._kpatch.cache_ops.self_check import run_self_check

from .._gpus import open_gpus
from .._lookup import import_defining_module

_custom_ops = import_defining_module(
    "_custom_ops:concat_and_cache_mla", containing="indexer_k_quant_and_cache"
)

_MLA_FORMATS = ("auto", "fp8", "fp8_ds_mla")


def check() -> str:
    """Run the check and return a summary. Raise an exception for a wrong byte or a load error."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The tensors are small, and idle threads would busy-wait.
    try:
        return _check_libraries()
    finally:
        torch.set_num_threads(thread_count)


def _check_libraries() -> str:
    manifest = cache_ops.router.manifest
    _open_libraries(manifest)
    report = []
    untested = dict.fromkeys(manifest.architectures)
    gpus = _get_gpu_per_architecture()
    if not gpus and torch.cuda.is_available():
        report.append("a GPU is listed here, but the runtime cannot open it")
    for gpu_architecture, device in gpus.items():
        if architecture := manifest.select_architecture(device):
            summary = _run_smoke_test(manifest.load_library(architecture), device)
            report.append(f"{architecture} ran on the GPU: {summary}")
            untested.pop(architecture, None)
        else:
            report.append(
                f"nothing was built for this {gpu_architecture} GPU, so it uses vLLM's kernels"
            )

    names_by_emulation: dict[Any, list[str]] = {}
    for name in untested:
        names_by_emulation.setdefault(manifest.load_library(name, emulated=True), []).append(name)
    for library, names in names_by_emulation.items():
        summary = _run_smoke_test(library, torch.device("cpu"))
        gpu_names = ", ".join(name for name in names if name != "host")
        host_summary = f"the host build ({library.name}) ran on the CPU, not on a GPU: {summary}"
        report.append(
            f"{gpu_names} loaded but did not run; {host_summary}" if gpu_names else host_summary
        )
    if ops := " and ".join(get_rebuilt_ops()):
        report.append(f"a diff to csrc/ rebuilds {ops}, so a server would use that code instead")
    if is_disabled():
        report.append("KPATCH_KERNELS is off here, so a server would use vLLM's kernels")
    return "; ".join(report)


def _open_libraries(manifest: Any) -> None:
    """Load every library. If torch has no HIP runtime, gfx libraries bind to the stub."""
    if any(name.startswith("gfx") for name in manifest.architectures):
        stub_path = manifest.directory / "lib" / "hip-stub.so"
        if not export_hip_runtime():
            open_library(stub_path)
            ctypes.CDLL(str(stub_path), mode=ctypes.RTLD_GLOBAL)
    for entry in manifest.architectures.values():
        for file in (entry["library"], entry["emulation"]):
            try:
                open_library(manifest.directory / file)["kpatch_register"]
            except AttributeError:
                raise AssertionError(f"{file} is not a library of cache kernels") from None


def _get_gpu_per_architecture() -> dict[str, Any]:
    return {get_device_architecture(device): device for device in reversed(open_gpus())}


def _run_smoke_test(library: Any, device: Any) -> str:
    """Run the self-check on `device`, then write each format through vLLM's wrappers."""
    write_count = run_self_check(library, device)
    # Use a new router, so that neither KPATCH_KERNELS nor a cached route bypasses the kernels.
    router = Router(cache_ops.router.manifest.directory)
    router.libraries[device] = library
    scale_rules = router.manifest.scale_rules
    formats = [(name, router.mla, scale_rules.get_mla_layout(name, False)) for name in _MLA_FORMATS]
    formats.append(("ue8m0", router.indexer, scale_rules.get_indexer_layout("ue8m0")))
    fallback_notes = ""
    for name, routes, layout in formats:
        op = routes[device, name, False]
        if op is None:
            if (INDEXER_OP if routes is router.indexer else MLA_OP) not in get_rebuilt_ops():
                fallback_notes += f", and {name} uses vLLM's kernel"
            continue
        spy = mock.Mock(wraps=op)
        routes[device, name, False] = spy
        with mock.patch.object(cache_ops, "router", router):
            wrapper = partial(call_vllm_op, _custom_ops, name)
            mismatch_count = WriteCase(layout).count_mismatches(wrapper, library.fp8, device)
        if not spy.called:
            raise AssertionError(f"vLLM's wrapper did not reach kpatch's kernel for {name}")
        if mismatch_count:
            raise AssertionError(f"{mismatch_count} wrong bytes for {name} through vLLM's wrapper")
        write_count += 1
    return f"{write_count} writes equal the torch reference{fallback_notes}"
