"""Tests of the compile commands that CMake gives vLLM's real sources. Nothing is compiled."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from kpatch import KpatchError
from kpatch.native import compile_commands, toolchain
from kpatch.native.compile_commands import get_compile_commands
from kpatch.native.gpu_toolchain import find_gpu_toolchain
from kpatch.paths import get_cache_directory
from tests.kernels.rocm import create_rocm_python, fetch_rocm
from tests.kernels.sources import CACHE_KERNELS, fetch_release_sources
from tests.kernels.test_build import write_script
from tests.support import get_vllm_python

MINIMAL_PROJECT = """
cmake_minimum_required(VERSION 3.26)
project(vllm_extensions LANGUAGES CXX)
find_package(Torch REQUIRED)
add_library(_C MODULE csrc/op.cu)
"""


def describe_build(*architectures, sources=None, python=None, cache=None):
    return get_compile_commands(
        sources or fetch_release_sources("0.36.0"),
        architectures,
        python or get_vllm_python("0.36.0"),
        cache or get_cache_directory(),
    )


def get_flags(description):
    """Return the compiler arguments by module name and repository path."""
    return {
        library.module_name: {path: unit.arguments for path, unit in library.units.items()}
        for library in description.libraries
    }


def get_targets(arguments):
    return re.findall(r"(?:code=|--offload-arch=)(\w+)", " ".join(arguments))


def write_project(directory, extra_commands=""):
    write_script(directory / "csrc/op.cu", "")
    (directory / "CMakeLists.txt").write_text(MINIMAL_PROJECT + extra_commands)
    return directory


@pytest.fixture(scope="module")
def rocm_python(tmp_path_factory):
    return create_rocm_python(tmp_path_factory.mktemp("rocm-python"))


def test_per_file_flags():
    flags = get_flags(describe_build("sm_90"))
    units = flags["_C_stable_libtorch"]
    assert {
        *("-std=c++20", "-DNDEBUG", "-DENABLE_FP8", "-DUSE_CUDA", "-DUSE_C10D_NCCL"),
        *("-DTORCH_TARGET_VERSION=0x020B000000000000ULL", "--expt-extended-lambda", "-Icsrc"),
        "csrc/cutlass_extensions/sm107_compat.h",
    } <= set(units[CACHE_KERNELS])
    assert "-D__CUDA_NO_HALF_OPERATORS__" not in units[CACHE_KERNELS]
    assert get_targets(units[CACHE_KERNELS]) == ["sm_90"]
    assert get_targets(units["csrc/beam/allreduce_norm.cu"]) == ["sm_90a"]
    assert get_targets(units["csrc/quantization/marlin/marlin.cu"]) == ["sm_80", "compute_80"]
    assert "--fmad=false" in units["csrc/beam/allreduce_norm.cu"]
    assert "--fmad=false" not in units["csrc/ergo/allreduce_norm.cu"]
    assert "csrc/nvfp4_kv_cache_kernels.cu" not in units
    assert Path(units["csrc/torch_bindings.cpp"][0]).name != "nvcc"
    assert "csrc/moe/topk_softmax_kernels.cu" in flags["_moe_C_stable_libtorch"]


def test_every_unit_has_a_source():
    description = describe_build("sm_90")
    paths = {path for units in get_flags(description).values() for path in units}
    assert paths <= description.files.keys()
    assert any("marlin/sm80_kernel_" in path for path in paths), "generated units are missing"


@pytest.mark.long
def test_several_architectures():
    units = get_flags(describe_build("sm_100", "sm_86"))["_C_stable_libtorch"]
    assert get_targets(units[CACHE_KERNELS]) == ["sm_86", "sm_100"]
    assert get_targets(units["csrc/nvfp4_kv_cache_kernels.cu"]) == ["sm_100f"]
    assert "-DENABLE_NVFP4_SM100=1" in units[CACHE_KERNELS]


@pytest.mark.long
def test_hip_flags(tmp_path, monkeypatch, rocm_python):
    monkeypatch.setenv("ROCM_PATH", str(fetch_rocm()))
    description = describe_build("gfx942", "gfx950", python=rocm_python, cache=tmp_path / "cache")
    flags = get_flags(description)
    units = flags["_C_stable_libtorch"]
    assert {path for units in flags.values() for path in units} <= description.files.keys()
    assert get_targets(units[CACHE_KERNELS]) == ["gfx942", "gfx950"]
    assert {"-DUSE_ROCM", "-O2", "-fno-gpu-rdc", "-DHIPBLAS_V2"} <= set(units[CACHE_KERNELS])
    assert "-amdgpu-mfma-vgpr-form" in flags["_C"]["csrc/attention/octave_decode_mfma_cdna.cu"]
    assert "csrc/rocm/skinny_gemms_llmm1.cu" in units, "an object library is missing"


@pytest.mark.long
@pytest.mark.parametrize("release", ["0.19.1", "0.36.0"])
def test_hipifies_changed_source(tmp_path, monkeypatch, rocm_python, release):
    monkeypatch.setenv("ROCM_PATH", str(fetch_rocm()))
    sources = fetch_release_sources(release)
    description = describe_build("gfx942", sources=sources, python=rocm_python, cache=tmp_path)
    (library,) = (entry for entry in description.libraries if CACHE_KERNELS in entry.units)
    unit, root = library.units["csrc/cuda_view.cu"], tmp_path / "source tree"
    description.write_sources(root, {unit.source: b"f(cudaMalloc(&p, 7));\n"}, [unit])
    assert "hipMalloc(&p, 7)" in (root / unit.compiled_path).read_text()
    assert not (root / library.units[CACHE_KERNELS].compiled_path).exists()


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("unknown_command()", "Unknown CMake command"),
        ("include(FetchContent)\nFetchContent_Populate(x)", "Unknown CMake command"),
        ('message(FATAL_ERROR "no such GPU")', "no such GPU"),
        ("cmake_minimum_required(VERSION 99.0)", "99.0 or higher is required"),
    ],
)
def test_refuses_failed_configure(tmp_path, commands, expected):
    with pytest.raises(KpatchError, match=f"(?s)Could not determine the compiler.*{expected}"):
        describe_build("sm_90", sources=write_project(tmp_path, commands), cache=tmp_path)


def test_refuses_dropped_architecture(tmp_path):
    sources = write_project(tmp_path, 'set(CMAKE_CUDA_FLAGS "-gencode arch=compute_80,code=sm_80")')
    describe_build("sm_80", "sm_86", sources=sources, cache=tmp_path)
    with pytest.raises(KpatchError, match="does not build for sm_90"):
        describe_build("sm_80", "sm_90", sources=sources, cache=tmp_path)


def test_cached_by_content(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAFLAGS", "--use_fast_math")
    first = describe_build("sm_90", sources=write_project(tmp_path / "a"), cache=tmp_path)
    assert "--use_fast_math" not in get_flags(first)["_C"]["csrc/op.cu"]
    changed_sources = write_project(tmp_path / "b", "add_definitions(-DCHANGED)")
    changed = describe_build("sm_90", sources=changed_sources, cache=tmp_path)
    assert "-DCHANGED" in get_flags(changed)["_C"]["csrc/op.cu"]
    monkeypatch.setattr(compile_commands, "run_configure", None)
    assert describe_build("sm_90", sources=write_project(tmp_path / "c"), cache=tmp_path) == first


@pytest.mark.parametrize(
    ("architectures", "expected"),
    [(["gfx942"], "torch is for CUDA"), (["sm_90", "host"], "for host"), ([], "no GPU")],
)
def test_refuses_other_platform(architectures, expected):
    with pytest.raises(KpatchError, match=expected):
        find_gpu_toolchain(architectures, get_vllm_python("0.36.0"))


def test_requires_torch(tmp_path):
    python = write_script(tmp_path / "python", f'exec {sys.executable} -S "$@"')
    with pytest.raises(KpatchError, match="needs torch"):
        find_gpu_toolchain(["sm_90"], python)


def test_nvcc_matches_torch(tmp_path, monkeypatch):
    old_nvcc = write_script(tmp_path / "bin/nvcc", "echo release 12.8, V12.8.93")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    purpose, python = toolchain.Purpose("a test", ""), get_vllm_python("0.36.0")

    def which(name, which=shutil.which):
        return which(name) if name == str(old_nvcc) or "nvidia" in name else None

    monkeypatch.setattr(shutil, "which", which)
    assert toolchain.find_nvcc(purpose, python, 12).command == (str(old_nvcc),)
    assert toolchain.find_nvcc(purpose, python, 13).command[0].endswith("nvidia/cu13/bin/nvcc")
    with pytest.raises(KpatchError, match=r"nvcc of CUDA 14, .* is 12\.8\.93"):
        toolchain.find_nvcc(purpose, python, 14)


def test_rocm_matches_torch(tmp_path, monkeypatch, rocm_python):
    write_script(tmp_path / "bin/hipcc", "echo AMD clang version 20")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "_ROCM", str(tmp_path))
    with pytest.raises(KpatchError, match="needs ROCm's headers"):
        find_gpu_toolchain(["gfx942"], rocm_python)
    for header in ("hip/hip_version.h", "hip/hip_fp16.h", "hipblas/hipblas.h"):
        write_script(tmp_path / "include" / header, "#define HIP_VERSION_MAJOR 5")
    with pytest.raises(KpatchError, match="needs ROCm 6, like the installed torch"):
        find_gpu_toolchain(["gfx942"], rocm_python)
    with pytest.raises(KpatchError, match="torch is for ROCm"):
        find_gpu_toolchain(["sm_90"], rocm_python)
