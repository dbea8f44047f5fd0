"""Tests of compiler selection, the build cache, and reproducible builds."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kpatch import Host, KpatchError
from kpatch.environment.architectures import Architectures
from kpatch.native import toolchain
from kpatch.native.cache import get_or_build
from kpatch.patches.cache_kernels.builder.architectures import find_architecture
from kpatch.patches.cache_kernels.builder.build import (
    build_hip_stub,
    build_library,
    find_hip,
    read_sources,
)
from kpatch.paths import get_cache_directory
from tests.support import get_vllm_python


def create_host(cache, python=None, progress=lambda _: None):
    return Host(python or get_vllm_python("0.36.0"), cache, cache, Architectures(), progress)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("architecture", ["host", "gfx942", "sm_90"])
def test_build_is_reproducible(tmp_path, monkeypatch, architecture):
    first_build = build_library(find_architecture(architecture), create_host(get_cache_directory()))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if architecture == "gfx942":
        headers = find_hip("gfx942", get_vllm_python("0.36.0")).headers
        if headers:
            shutil.copytree(headers / "hip", tmp_path / "ro cm/include/hip")
            monkeypatch.setenv("ROCM_PATH", str(tmp_path / "ro cm"))
    assert (
        build_library(find_architecture(architecture), create_host(tmp_path / "elsewhere"))
        == first_build
    )


def test_builds_gfx950():
    assert b"amdgcn-amd-amdhsa--gfx950" in build_library(
        find_architecture("gfx950"), create_host(get_cache_directory())
    )


def test_prefers_hipcc_with_hipified_source(tmp_path, monkeypatch):
    body = '[ "$1" = --version ] && exec echo AMD clang version 20; echo "$@"; cat *.hip; exit 1'
    write_script(tmp_path / "bin/hipcc", body)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(KpatchError, match="hipcc exited with 1") as raised:
        build_library(find_architecture("gfx942"), create_host(tmp_path))
    for expected in ("--offload-arch=gfx942", "hipLaunchKernel(", "<hip/hip_runtime.h>"):
        assert expected in raised.value.message
    assert "-nogpulib" not in raised.value.message


def test_compile_error_is_reported_not_cached(tmp_path):
    sources = read_sources() | {"binding.cpp": b"#error out of order\n", "cache_ops.cu": b""}
    with pytest.raises(KpatchError, match=r"binding\.cpp:1:2: error: .*out of order"):
        build_library(find_architecture("host"), create_host(tmp_path), sources)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("host", "Install g++ or clang"), ("gfx942", "Install ROCm"), ("sm_90", "CUDA toolkit")],
)
def test_missing_compiler_hint(tmp_path, monkeypatch, architecture, expected):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(KpatchError, match=f"for {architecture} needs") as raised:
        build_library(find_architecture(architecture), create_host(tmp_path))
    assert expected in raised.value.hint


def test_skips_old_clang(tmp_path, monkeypatch):
    write_script(tmp_path / "hipcc", "echo HIP version: 5.2; echo clang version 15.0.6")
    write_script(tmp_path / "clang++", "echo clang version 14.0.6")
    write_script(tmp_path / "clang++-19", "echo clang version 19.1.7")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "_ROCM", str(tmp_path))
    assert find_hip("gfx942", get_vllm_python("0.36.0")).compiler.name == "clang++-19"
    with pytest.raises(KpatchError, match="gfx950 needs a recent hipcc, or clang 20 or later"):
        find_hip("gfx950", get_vllm_python("0.36.0"))


def test_hipify_requires_torch(tmp_path):
    python = write_script(tmp_path / "python", f'exec {sys.executable} -S "$@"')
    with pytest.raises(KpatchError, match="has no torch"):
        build_library(find_architecture("gfx942"), create_host(tmp_path, python))


@pytest.mark.parametrize(
    ("body", "expected"),
    [("echo no licence >&2; exit 3", "no licence"), ("true", "no ELF library")],
)
def test_broken_cxx_raises(tmp_path, monkeypatch, body, expected):
    monkeypatch.setenv("CXX", str(write_script(tmp_path / "cxx", body)))
    with pytest.raises(KpatchError, match=expected):
        build_hip_stub(create_host(tmp_path))


def test_cache_key_covers_sources_and_compiler(tmp_path, monkeypatch):
    body = '[ "$1" = --version ] && echo "$VERSION" || printf "\\177ELF" > out.so'
    monkeypatch.setenv("CXX", str(write_script(tmp_path / "cxx", body)))

    def is_recompiled(version, sources=None):
        monkeypatch.setenv("VERSION", version)
        progress_lines = []
        build_library(
            find_architecture("host"),
            create_host(tmp_path, progress=progress_lines.append),
            sources,
        )
        return bool(progress_lines)

    assert [is_recompiled("1"), is_recompiled("1"), is_recompiled("2"), is_recompiled("1")] == [
        True,
        False,
        True,
        False,
    ]
    assert is_recompiled("1", read_sources() | {"write_params.h": b""})


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]]
)
def test_rebuilds_corrupt_entry(tmp_path, corrupt):
    get_or_build(tmp_path, "key", lambda: b"first")
    (tmp_path / "key").write_bytes(corrupt((tmp_path / "key").read_bytes()))
    assert get_or_build(tmp_path, "key", lambda: b"second") == b"second"
    assert get_or_build(tmp_path, "key", lambda: b"third") == b"second"


def test_rebuilds_renamed_entry(tmp_path):
    get_or_build(tmp_path, "gfx950", lambda: b"gfx950")
    (tmp_path / "gfx950").rename(tmp_path / "gfx942")
    assert get_or_build(tmp_path, "gfx942", lambda: b"gfx942") == b"gfx942"


def test_concurrent_cache_access(tmp_path):
    data = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda index: get_or_build(tmp_path, f"key{index // 8}", lambda: data), range(64)
        )
        assert set(results) == {data}
    assert len(list(tmp_path.iterdir())) == 8


def test_ignores_unwritable_cache():
    assert get_or_build(Path("/dev/null/cache"), "key", lambda: b"made") == b"made"
