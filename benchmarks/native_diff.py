"""Measure `apply` of a diff to one CUDA file against the bare compile of that file.

.venv/bin/python -m benchmarks.native_diff

The first `apply` has the sdist in its cache, but no compiler flags and no object files.
"""

import os
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import KPATCH
from kpatch.native.compile_commands import get_compile_commands
from kpatch.paths import get_cache_directory
from tests.kernels.sources import (
    CACHE_KERNELS,
    copy_release_with_libraries,
    fetch_release_sources,
    write_cache_kernels_diff,
)
from tests.support import OFFLINE, get_vllm_python

RELEASE, ARCHITECTURE, GOAL = "0.36.0", "sm_90", 1.5


class Measurement(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    compile_count: int


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(command: list[object], directory: Path, scratch: Path) -> Measurement:
    """Run `command` in `directory`, with the cache and the nvcc wrapper that are in `scratch`."""
    environment = {**os.environ, **OFFLINE, "KPATCH_CACHE": f"{scratch}/cache"}
    environment["CUDA_HOME"] = str(scratch)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    (scratch / "nvcc.log").write_text("")
    cpu_start, wall_start = get_child_cpu_seconds(), time.perf_counter()
    result = subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return Measurement(
        get_child_cpu_seconds() - cpu_start,
        time.perf_counter() - wall_start,
        (scratch / "nvcc.log").read_text().split().count("-c"),
    )


def run_benchmark(scratch: Path) -> None:
    python, sources = get_vllm_python(RELEASE), fetch_release_sources(RELEASE)
    description = get_compile_commands(sources, [ARCHITECTURE], python, get_cache_directory())
    (unit,) = filter(None, (library.units.get(CACHE_KERNELS) for library in description.libraries))
    description.write_sources(scratch / "tree", {}, [unit])
    shutil.copytree(sources, scratch / "cache" / sources.relative_to(get_cache_directory()))
    wrapper = scratch / "bin/nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\necho "$@" >>"$CUDA_HOME/nvcc.log"\nexec "{unit.arguments[0]}" "$@"\n'
    )
    wrapper.chmod(0o755)
    diff_path = scratch / "divisor.patch"
    write_cache_kernels_diff(diff_path, "kFp8ScaleDivisor = 448.f", "kFp8ScaleDivisor = 384.f")

    def measure_apply(install_name: str) -> Measurement:
        root = scratch / install_name
        if not root.exists():
            copy_release_with_libraries(RELEASE, root)
        command = [KPATCH, "apply", "--path", root, "--python", python, "--no-builtin"]
        command += ["--patches", diff_path, "--arch", ARCHITECTURE]
        return measure_command(command, scratch, scratch)

    bare = measure_command([wrapper, *unit.get_command("bare.o")[1:]], scratch / "tree", scratch)
    print(f"vLLM {RELEASE}, {CACHE_KERNELS}, {ARCHITECTURE}. The goal is a ratio of {GOAL}.")
    print(f"{'':<22}{'CPU':>9}{'ratio':>7}{'wall':>9}{'ratio':>7}  compiles")
    rows = {
        "bare compile": bare,
        "first apply": measure_apply("first"),
        "second apply": measure_apply("first"),
        "another install": measure_apply("second"),
    }
    for label, (cpu_seconds, wall_seconds, compile_count) in rows.items():
        print(
            f"{label:<22}{cpu_seconds:7.1f} s{cpu_seconds / bare.cpu_seconds:7.2f}"
            f"{wall_seconds:7.1f} s{wall_seconds / bare.wall_seconds:7.2f}{compile_count:10}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        run_benchmark(Path(temp_directory))
