"""Tests of the checks and fallbacks that run before a library writes a server's cache."""

import ctypes
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.kernels.libraries import HOST, save_temporary_file
from kpatch.native.target import loader
from kpatch.paths import KERNELS
from patches.cache_kernels import cache_ops
from patches.cache_kernels.builder.architectures import get_host_architecture
from patches.cache_kernels.builder.build import build_library
from patches.cache_kernels.cache_ops import activity, library, manifest, rebuilt, reference, routing
from patches.cache_kernels.cache_ops.cases import WriteCase
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS, Layout
from tests.kernels.injected_bugs import BUGS, inject_bug

CPU = torch.device("cpu")
ARCHITECTURE = get_host_architecture(64, "e4m3fnuz")
FP8 = FP8_FORMATS[ARCHITECTURE.fp8]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that installs a library as `kpatch apply` does, with a new router."""

    def install_library(data=None, architectures=("host",), pow2=False, mxfp8=False):
        (tmp_path / "k.so").write_bytes(build_library(ARCHITECTURE, HOST) if data is None else data)
        entry = {"fp8": ARCHITECTURE.fp8, "library": "k.so", "emulation": "k.so"}
        content = {
            "scale_rules": {"fp8_ds_mla": pow2, "mxfp8": mxfp8},
            "architectures": dict.fromkeys(architectures, entry),
        }
        (tmp_path / "manifest.json").write_text(json.dumps(content))
        monkeypatch.setattr(cache_ops, "router", routing.Router(tmp_path))

    monkeypatch.delenv("KPATCH_KERNELS", raising=False)
    return install_library


def is_handled(name, layout):
    """Return whether kpatch handles the call. Assert correct bytes if so, and no write if not."""
    operands, memory = WriteCase(layout).create_operands(CPU)
    before = memory.clone()
    handled = routing.call_vllm_op(cache_ops, name, layout, operands)
    assert torch.equal(memory, WriteCase(layout).compute_expected(FP8) if handled else before)
    return handled


def get_warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def assert_falls_back_with_one_warning(caplog, *expected_parts):
    for _ in range(2):
        assert not is_handled("auto", Layout.COPY)
        assert not is_handled("fp8", Layout.FP8)
        assert not is_handled("ue8m0", Layout.INDEXER_POW2)
    (warning,) = get_warnings(caplog)
    assert all(part in warning for part in ("Using vLLM's cache kernels", *expected_parts)), warning


@pytest.mark.parametrize(
    ("has_new_rules", "ds_mla", "mxfp8"),
    [(False, Layout.DS_MLA, Layout.INDEXER), (True, Layout.DS_MLA_POW2, Layout.INDEXER_MX)],
)
def test_format_names_select_layouts(install, caplog, has_new_rules, ds_mla, mxfp8):
    install(pow2=has_new_rules, mxfp8=has_new_rules)
    calls = [
        *(("auto", Layout.COPY), ("bfloat16", Layout.COPY), ("float16", Layout.COPY)),
        *(("fp8", Layout.FP8), ("fp8_e4m3", Layout.FP8), ("fp8", Layout.FP8_UNSCALED)),
        *(("ue8m0", Layout.INDEXER_POW2), ("fp8", Layout.INDEXER), ("", Layout.INDEXER)),
        *(("fp8_ds_mla", ds_mla), ("mxfp8", mxfp8)),
    ]
    assert [call for call in calls if not is_handled(*call)] == []
    assert get_warnings(caplog) == []


def test_unknown_formats_fall_back(install, caplog):
    install(pow2=None, mxfp8=None)
    assert not is_handled("fp8_ds_mla", Layout.DS_MLA)
    assert not is_handled("mxfp8", Layout.INDEXER_MX)
    assert not is_handled("fp8_e5m2", Layout.FP8)
    assert not is_handled("nvfp4_ds_mla", Layout.DS_MLA)
    assert not is_handled("auto", Layout.FP8)
    operands, _ = WriteCase(Layout.INDEXER).create_operands(CPU)
    assert not cache_ops.indexer_k_quant_and_cache(
        operands.keys, operands.cache, operands.slots, 64, ""
    )
    assert is_handled("auto", Layout.COPY)
    assert get_warnings(caplog) == []


@pytest.mark.parametrize("bug", BUGS)
def test_buggy_kernel_falls_back(install, caplog, bug):
    install(build_library(ARCHITECTURE, HOST, inject_bug(bug), ["-O0"]))
    assert_falls_back_with_one_warning(caplog, "did not launch" if "wave" in bug else "wrong bytes")


@pytest.mark.parametrize("size", [0, 5000, -1])
def test_truncated_library_falls_back(install, caplog, size):
    install(build_library(ARCHITECTURE, HOST)[:size])
    assert_falls_back_with_one_warning(caplog, "k.so is damaged")


@pytest.mark.parametrize("file", ["k.so", "manifest.json"])
def test_missing_file_falls_back(install, caplog, tmp_path, file):
    install()
    (tmp_path / file).unlink()
    assert_falls_back_with_one_warning(caplog, file)


def test_missing_architecture_falls_back(install, caplog):
    install(architectures=["gfx942"])
    assert_falls_back_with_one_warning(caplog, "none was built for host")


def test_environment_variable_disables_kernels(install, caplog, monkeypatch):
    install()
    monkeypatch.setenv("KPATCH_KERNELS", "0")
    assert_falls_back_with_one_warning(caplog, "KPATCH_KERNELS=0")


@pytest.mark.parametrize("op", [rebuilt.MLA_OP, rebuilt.INDEXER_OP])
def test_rebuilt_op_takes_precedence(install, monkeypatch, request, tmp_path, op):
    install()
    library = tmp_path / "rebuilt.so"
    library.write_bytes(loader.append_manifest(b"", {"ops": [[f"_C_cache_ops::{op}", "CUDA"]]}))
    monkeypatch.setattr(rebuilt, "_LIBRARY", library)
    monkeypatch.setitem(sys.modules, "vllm._kpatch.native", loader)
    rebuilt.get_rebuilt_ops.cache_clear()
    request.addfinalizer(rebuilt.get_rebuilt_ops.cache_clear)
    assert is_handled("auto", Layout.COPY) == (op != rebuilt.MLA_OP)
    indexer_layout = cache_ops.router.manifest.scale_rules.get_indexer_layout("ue8m0")
    assert is_handled("ue8m0", indexer_layout) == (op != rebuilt.INDEXER_OP)
    assert op in activity.inactive(None, mock.Mock())["cache-kernels"]


def test_self_check_runs_once_after_capture(install, monkeypatch):
    install()
    monkeypatch.setattr(
        routing, "run_self_check", self_check := mock.Mock(wraps=routing.run_self_check)
    )
    with mock.patch.object(routing, "_is_capturing", return_value=True):
        assert not is_handled("auto", Layout.COPY)
    assert self_check.call_count == 0
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_handled, ["auto", "fp8"] * 2, [Layout.COPY, Layout.FP8] * 2))
    with mock.patch.object(routing, "_is_capturing", return_value=True):
        assert is_handled("auto", Layout.COPY)
    assert self_check.call_count == 1


def test_self_check_ignores_global_torch_state(install):
    install()
    operands, _ = WriteCase(Layout.COPY).create_operands(CPU)
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            assert routing.call_vllm_op(cache_ops, "auto", Layout.COPY, operands)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_compiled_graph_keeps_vllm_op(install):
    install()
    assert is_handled("auto", Layout.COPY)
    keys, rope, cache, slots, scale = WriteCase(Layout.COPY).create_operands(CPU)[0]

    @torch.compile(backend="eager", fullgraph=True)
    def call_in_graph():
        return scale * 0 + cache_ops.concat_and_cache_mla(keys, rope, cache, slots, "auto", scale)

    assert call_in_graph() == 0


@pytest.mark.parametrize(
    ("vllm_layout", "divisor", "handled"),
    [
        (Layout.DS_MLA, 224.0, True),
        (Layout.DS_MLA, 448.0, True),
        (None, 224.0, True),
        (Layout.DS_MLA_POW2, 224.0, False),
    ],
    ids=["agrees", "has-the-old-bug", "rejects", "has-another-scale-rule"],
)
def test_layout_is_compared_with_vllm(install, caplog, monkeypatch, vllm_layout, divisor, handled):
    def run_fake_vllm_op(keys, rope, cache, slots, name, scale):
        if vllm_layout is None or name != "fp8_ds_mla":
            raise RuntimeError("Unsupported data type of kv cache")
        fp8 = replace(FP8, divisor=divisor)
        reference.write_cache(vllm_layout, reference.Operands(keys, rope, cache, slots, scale), fp8)

    install(pow2=False)
    ops = SimpleNamespace(concat_and_cache_mla=run_fake_vllm_op)
    monkeypatch.setattr(torch.ops, "_C_cache_ops", ops, raising=False)
    monkeypatch.setattr(routing, "_is_gpu", lambda _: True)
    monkeypatch.setattr(routing, "_is_capturing", lambda _: False)
    assert [is_handled("fp8_ds_mla", Layout.DS_MLA) for _ in range(2)] == [handled] * 2
    assert is_handled("auto", Layout.COPY)
    assert len(get_warnings(caplog)) == (not handled)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx90a", None),
        ((8, 9), "sm_86"),
        ((8, 0), None),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100f"),
        ((12, 1), None),
    ],
)
def test_selects_library_for_gpu(install, monkeypatch, gpu, expected):
    install(architectures=["gfx942", "host", "sm_86", "sm_90a", "sm_100f", "sm_120a"])
    is_amd = isinstance(gpu, str)
    properties = {"gcnArchName": gpu} if is_amd else {"major": gpu[0], "minor": gpu[1]}
    monkeypatch.setattr(torch.version, "hip", "7.2" if is_amd else None)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)
    )
    assert cache_ops.router.manifest.select_architecture(torch.device("cuda", 0)) == expected
    assert manifest.get_device_architecture(CPU) == "host"


def test_missing_stable_abi_raises():
    path = save_temporary_file("k.so", build_library(ARCHITECTURE, HOST))
    with pytest.raises(OSError, match="torch does not export aoti_torch_device_type_cpu"):
        library.Library(path, FP8, find_symbol=lambda _: None)


def test_exports_hip_runtime_symbols(monkeypatch, tmp_path):
    (tmp_path / "runtime.cpp").write_text('extern "C" void only_in_this_runtime() {}')
    subprocess.run(["c++", "-shared", "runtime.cpp", "-o", "runtime.so"], cwd=tmp_path, check=True)
    function = ctypes.CDLL(str(tmp_path / "runtime.so")).only_in_this_runtime
    assert not hasattr(ctypes.CDLL(None), "only_in_this_runtime")
    monkeypatch.setattr(
        library, "find_torch_symbol", lambda _: ctypes.cast(function, ctypes.c_void_p).value
    )
    assert library.export_hip_runtime()
    assert hasattr(ctypes.CDLL(None), "only_in_this_runtime")


def test_abi_declarations_match_torch():
    source = """
        #include <torch/csrc/inductor/aoti_torch/c/shim.h>
        #include <type_traits>
        #include "torch_abi.h"
        using kpatch::Torch;
        #define SAME(name, parameters) \\
          static_assert(std::is_same_v<decltype(Torch::name), decltype(&aoti_torch_##name)>);
        KPATCH_TORCH_FUNCTIONS(SAME)
        KPATCH_TORCH_GPU_FUNCTIONS(SAME)
    """
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{KERNELS}"]
    command = ["c++", "-std=c++20", "-DUSE_CUDA", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    if torch.version.cuda or torch.version.hip:
        for name in ("create_cuda_guard", "delete_cuda_guard", "get_current_cuda_stream"):
            assert library.find_torch_symbol(f"aoti_torch_{name}")
