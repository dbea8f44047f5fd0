"""Tests of `apply` and `verify` on real releases, and of vLLM's wrappers after patching."""

import json
import os
from pathlib import Path

import pytest

from kpatch import Host
from kpatch.environment.architectures import Architectures
from kpatch.patches.cache_kernels.builder.architectures import find_architecture
from kpatch.patches.cache_kernels.builder.build import build_library
from kpatch.paths import PATCHES, get_cache_directory, list_files
from tests.kernels.injected_bugs import inject_bug
from tests.support import copy_release, get_vllm_python, run_in_vllm, run_kpatch

DRIVERS = Path(__file__).parent / "drivers"


def run_on_install(release, root, command, *arguments, env=None):
    target = ["--path", root, "--python", get_vllm_python(release), "--only", "cache-kernels"]
    return run_kpatch(command, *target, *arguments, env=env)


def create_patched_tree(release, directory, architecture):
    root = copy_release(release, directory)
    result = run_on_install(release, root, "apply", "--arch", architecture)
    assert result.returncode == 0, result.stderr
    return root


@pytest.mark.long
def test_verify_needs_no_gpu_or_compiler(tmp_path):
    root = create_patched_tree("0.14.1", tmp_path / "tree", "gfx942")
    library = root / "vllm/_kpatch/cache_ops/lib/gfx942.so"
    assert b"amdgcn-amd-amdhsa--gfx942" in library.read_bytes()
    before = list_files(root)
    minimal_environment = {"PATH": str(tmp_path), "CXX": "false", "KPATCH_CACHE": os.devnull}
    result = run_on_install(
        "0.14.1", root, "verify", env={**minimal_environment, "KPATCH_KERNELS": "0"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    output = " ".join(result.stdout.split())
    assert "gfx942 loaded but did not run" in output
    assert "(host-wave64-e4m3fnuz) ran on the CPU, not on a GPU" in output
    assert "KPATCH_KERNELS is off" in output
    assert list_files(root) == before

    library.write_bytes(library.read_bytes()[:5000])
    result = run_on_install("0.14.1", root, "verify")
    assert result.returncode == 1
    assert "gfx942.so" in result.stdout + result.stderr


def test_smoke_test_failures(tmp_path):
    root = create_patched_tree("0.36.0", tmp_path / "tree", "gfx942")
    host = Host(get_vllm_python("0.36.0"), root, get_cache_directory(), Architectures(), print)
    emulation = find_architecture("gfx942").emulation
    for bug in ("wrong divisor", "broken shuffle"):
        (tmp_path / bug).write_bytes(build_library(emulation, host, inject_bug(bug), ["-O0"]))
    result = run_in_vllm(
        "0.36.0", root, DRIVERS / "smoke_test_failures.py", PATCHES.parent, tmp_path, warm=True
    )
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert "writes equal the torch reference" in outcomes.pop("none")
    for kernels_result, attention_result in outcomes.pop("listed"):
        assert kernels_result.startswith("a GPU is listed here, but the runtime cannot open it; ")
        assert "ran on the CPU, not on a GPU" in kernels_result
        assert attention_result.startswith("not run: it needs AITER and an AMD GPU")
    expected = {
        "wrong divisor": "wrong bytes",
        "broken shuffle": "wrong bytes",
        "damaged": "gfx942.so is damaged",
        "unloadable": "invalid ELF header",
        "bypassed": "wrapper did not reach",
    }
    assert outcomes.keys() == expected.keys()
    for bug, outcome in outcomes.items():
        assert outcome.startswith("failed: ") and expected[bug] in outcome, bug


def test_wrappers_dispatch_and_fall_back(tmp_path):
    root = create_patched_tree("0.36.0", tmp_path, "host")
    result = run_in_vllm("0.36.0", root, DRIVERS / "wrappers.py", warm=True)
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "auto": "kpatch",
        "fp8": "kpatch",
        "fp8, skip_scale": "kpatch",
        "fp8_ds_mla": "kpatch",
        "ue8m0": "kpatch",
        "mxfp8": "kpatch",
        "fp8_e5m2": "vllm",
        "auto, wrong cache": "vllm",
        "attention backend": "kpatch",
    }


@pytest.mark.parametrize("architecture", ["gfx942", "host"])
def test_missing_compiler_changes_nothing(tmp_path, architecture):
    root = copy_release("0.36.0", tmp_path)
    before = list_files(root), (root / "vllm/_custom_ops.py").read_bytes()
    result = run_on_install(
        "0.36.0", root, "apply", "--arch", architecture, env={"PATH": "", "CXX": ""}
    )
    assert result.returncode == 2
    assert "Install" in result.stderr
    assert "Traceback" not in result.stderr
    assert (list_files(root), (root / "vllm/_custom_ops.py").read_bytes()) == before
