"""Compile the sources in kernels/ into a shared library.

Compilers run in a temporary directory and receive only relative paths, so that the same inputs
produce the same bytes in any location.
"""

import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kpatch import Host, KpatchError
from kpatch.native import toolchain
from kpatch.native.cache import get_or_build
from kpatch.paths import KERNELS, list_files

from .architectures import Architecture

_OUTPUT_NAME = "out.so"
_BASE_FLAGS = ["-std=c++17", "-O2"]
_CODEGEN_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_LINK_FLAGS = ["-shared", "-s", "-Wl,--build-id=none", "-o", _OUTPUT_NAME]
_ALTERNATIVES_HINT = "Or select another architecture with --arch, or pass --skip cache-kernels."


class BuildStep(NamedTuple):
    """One compiler invocation. The HIP headers under `headers` are part of the cache key."""

    compiler: toolchain.CompilerCommand
    arguments: Sequence[str]
    headers: Path | None = None


def read_sources() -> dict[str, bytes]:
    return {name: (KERNELS / name).read_bytes() for name in list_files(KERNELS)}


def build_library(
    architecture: Architecture,
    host: Host,
    sources: Mapping[str, bytes] | None = None,
    host_flags: Sequence[str] = (),
) -> bytes:
    """Return the library for `architecture`, from the build cache if possible.

    Tests pass `sources` to replace the files in kernels/, and `host_flags` to add compiler flags to
    a host build.
    """
    sources = dict(sources or read_sources())
    if architecture.platform == "nvidia":
        steps = [_create_nvcc_step(architecture, host.python)]
    elif architecture.platform == "amd":
        sources["cache_ops.hip"] = hipify_source(sources["cache_ops.cu"], host.python)
        hip = find_hip(architecture.name, host.python)
        # Do not link a HIP runtime: the library must bind to the one that torch has loaded.
        compile_arguments = ["-c", "cache_ops.hip", "-o", "cache_ops.o"]
        steps = [
            BuildStep(
                hip.compiler, [*get_hip_flags(architecture, hip), *compile_arguments], hip.headers
            ),
            _create_cxx_step(
                architecture.name, [*architecture.defines, "binding.cpp", "cache_ops.o"]
            ),
        ]
    else:
        files = ["binding.cpp", "-x", "c++", "cache_ops.cu"]
        steps = [_create_cxx_step("host", [*architecture.defines, *host_flags, *files])]
    return _run_build(architecture.name, steps, sources, host)


def build_hip_stub(host: Host) -> bytes:
    """Return the stub HIP runtime, with which a gfx library loads on a machine without ROCm."""
    return _run_build(
        "the HIP stub", [_create_cxx_step("host", ["hip_stub.cpp"])], read_sources(), host
    )


def find_hip(architecture: str, python: Path) -> toolchain.HipCompiler:
    return toolchain.find_hip(_get_purpose(architecture), architecture, python)


def get_hip_flags(architecture: Architecture, hip: toolchain.HipCompiler) -> list[str]:
    flags = ["-x", "hip", f"--offload-arch={architecture.name}", "-cuid=kpatch"]
    flags += ["-std=c++17", "-O3", *_CODEGEN_FLAGS, *architecture.defines]
    if hip.headers:
        flags += ["-nogpulib", "-nogpuinc", "-fhip-new-launch-api", "-D__HIP_PLATFORM_AMD__"]
        flags += ["-include", "__clang_hip_runtime_wrapper.h", "-include", "no_device_libs.h"]
        flags += ["-isystem", str(hip.headers)]
    return flags


def hipify_source(source: bytes, python: Path) -> bytes:
    """Translate the CUDA `source` to HIP with the torch of the interpreter `python`."""
    if not toolchain.find_package_directories(python)["torch"]:
        raise KpatchError(
            f"Building for AMD GPUs needs torch's hipify, and {python} has no torch.",
            hint="Pass the interpreter that runs vLLM with --python.",
        )
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "cache_ops.cu")
        file.write_bytes(source)
        return toolchain.run_command(
            toolchain.get_probe_command(python, "hipify", str(file)), "run hipify"
        ).encode()


def _get_purpose(architecture: str) -> toolchain.Purpose:
    return toolchain.Purpose(f"the cache kernels for {architecture}", _ALTERNATIVES_HINT)


def _create_cxx_step(name: str, arguments: Sequence[str]) -> BuildStep:
    return BuildStep(
        toolchain.find_cxx(_get_purpose(name)),
        [*_BASE_FLAGS, *_CODEGEN_FLAGS, *arguments, *_LINK_FLAGS],
    )


def _create_nvcc_step(architecture: Architecture, python: Path) -> BuildStep:
    nvcc = toolchain.find_nvcc(_get_purpose(architecture.name), python)
    arguments = [
        *_BASE_FLAGS,
        *architecture.defines,
        f"-gencode=arch={architecture.name.replace('sm_', 'compute_')},code={architecture.name}",
        f"-Xcompiler={','.join(_CODEGEN_FLAGS)}",
        "-Xlinker=-s,--build-id=none,--exclude-libs=ALL",
        "--keep",  # Without --keep, the library contains temporary file names with a process id.
        *("-shared", "cache_ops.cu", "binding.cpp", "-o", _OUTPUT_NAME),
    ]
    # nvcc searches lib64/, but pip installs its libraries in lib/.
    library_directory = Path(nvcc.command[0]).parent.with_name("lib")
    if (library_directory / "libcudart_static.a").is_file():
        arguments.append(f"-L{library_directory}")
    return BuildStep(nvcc, arguments)


def _run_build(
    name: str, steps: Sequence[BuildStep], sources: Mapping[str, bytes], host: Host
) -> bytes:
    def run_steps() -> bytes:
        host.progress(f"compiling the cache kernels: {name}, with {steps[0].compiler.name}")
        with tempfile.TemporaryDirectory(prefix="kpatch-") as temporary_path:
            directory = Path(temporary_path)
            for file, data in sources.items():
                (directory / file).write_bytes(data)
            for step in steps:
                hint = f"Repair or replace {step.compiler.command[0]}."
                if step.headers:
                    hint += " For HIP, clang-N needs the packages lld-N and clang-tools-N."
                command = [*step.compiler.command, *step.arguments]
                action = f"compile the cache kernels for {name}"
                toolchain.run_command(command, action, directory, f"{hint} {_ALTERNATIVES_HINT}")
            library = (
                (directory / _OUTPUT_NAME).read_bytes()
                if (directory / _OUTPUT_NAME).exists()
                else b""
            )
        if not library.startswith(b"\x7fELF"):
            compiler = steps[-1].compiler.command[0]
            raise KpatchError(f"{compiler} reported success for {name}, but wrote no ELF library.")
        # The run-time code verifies this digest before it loads the library.
        return library + hashlib.sha256(library).digest()

    return get_or_build(host.cache / "kernels", _compute_cache_key(steps, sources), run_steps)


def _compute_cache_key(steps: Sequence[BuildStep], sources: Mapping[str, bytes]) -> str:
    variables = toolchain.get_compiler_variables()
    digest = hashlib.sha256(repr((steps, sorted(sources.items()), variables)).encode())
    for step in steps:
        for header in sorted(step.headers.glob("hip/**/*.h")) if step.headers else ():
            digest.update(header.read_bytes())
    return digest.hexdigest()
