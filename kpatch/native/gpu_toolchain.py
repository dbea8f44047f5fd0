"""Select the compilers, headers and libraries that match the target's torch."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from kpatch.errors import KpatchError
from kpatch.native import toolchain
from kpatch.native.toolchain import CompilerCommand, Purpose

_ARCH_HINT = "Pass the architecture of the server's GPUs with --arch."
_AMD_ARCHITECTURES = ("gfx942", "gfx950")
# Every unit includes these. triton's subset of the HIP headers is not sufficient.
_ROCM_HEADERS = ("hip/hip_version.h", "hip/hip_fp16.h", "hipblas/hipblas.h")


class GpuToolchain(NamedTuple):
    language: Literal["CUDA", "HIP"]
    architectures: tuple[str, ...]
    python: Path
    torch_directory: Path
    torch_version: str
    cmake: CompilerCommand
    cxx: CompilerCommand
    compiler: CompilerCommand
    """The GPU compiler. Its command includes the arguments that locate its own files."""
    compiler_version: str
    toolkit_directory: Path
    include_directories: tuple[Path, ...]
    runtime_libraries: tuple[Path, ...]


def find_gpu_toolchain(architectures: Sequence[str], python: Path) -> GpuToolchain:
    purpose = Purpose(
        f"vLLM's sources for {', '.join(architectures)}", "Or leave the diff out with --skip."
    )
    torch_path = toolchain.find_package_directories(python)["torch"]
    if not torch_path:
        raise purpose.create_error(
            f"torch, and {python} has none", "Pass the interpreter that runs vLLM with --python."
        )
    torch_directory = Path(torch_path)
    version_text = (torch_directory / "version.py").read_text()
    versions = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](\d+(?:\.\d+)*)", version_text, re.MULTILINE))
    _check_architectures(architectures, versions, python)
    language: Literal["CUDA", "HIP"] = "HIP" if "hip" in versions else "CUDA"
    major_version = int(versions[language.lower()].partition(".")[0])
    if language == "CUDA":
        compiler = toolchain.find_nvcc(purpose, python, major_version)
        compiler_version = toolchain.get_cuda_version(compiler)
        toolkit = toolchain.find_cuda_toolkit(compiler)
        # A minimal toolkit lacks the headers of cuBLAS and cuSPARSE, which torch's wheels include.
        packages = toolchain.list_nvidia_packages(python)
        names = (f"cu{major_version}", "cublas", "cusparse", "cusolver")
        roots = [toolkit, *(package for package in packages if package.name in names)]
        pattern = f"lib*/libcudart.so.{major_version}"
        libraries = [file for root in (*packages, toolkit) for file in root.glob(pattern)][:1]
    else:
        compiler, toolkit = _find_hip_compiler(purpose, max(architectures), python, major_version)
        compiler_version = str(toolchain.get_clang_major_version(compiler))
        # Bind to the HIP runtime that libtorch depends on: a second one corrupts device state.
        roots, libraries = [toolkit], []
    # `-isystem /usr/include` would break the `#include_next` directives of libstdc++.
    includes = [root / "include" for root in roots if root != Path("/usr")]
    return GpuToolchain(
        language=language,
        architectures=tuple(architectures),
        python=python,
        torch_directory=torch_directory,
        torch_version=versions["__version__"],
        cmake=toolchain.find_cmake(purpose, python),
        cxx=toolchain.find_cxx(purpose),
        compiler=compiler,
        compiler_version=compiler_version,
        toolkit_directory=toolkit,
        include_directories=tuple(filter(Path.is_dir, includes)),
        runtime_libraries=tuple(libraries),
    )


def _check_architectures(
    architectures: Sequence[str], torch_versions: dict[str, str], python: Path
) -> None:
    """Raise unless the torch of `python` can load a library for each of the `architectures`."""
    if "hip" in torch_versions:
        platform, pattern, examples = "ROCm", "|".join(_AMD_ARCHITECTURES), "gfx942 and gfx950"
    elif "cuda" in torch_versions:
        platform, pattern, examples = "CUDA", r"sm_\d+[af]?", "names such as sm_90"
    else:
        raise KpatchError(
            f"Cannot build GPU sources: the torch of {python} supports neither CUDA nor ROCm.",
            hint="Pass the interpreter that runs vLLM with --python.",
        )
    if not architectures:
        raise KpatchError("Cannot build vLLM's sources: no GPU was found.", hint=_ARCH_HINT)
    for name in architectures:
        if not re.fullmatch(pattern, name):
            raise KpatchError(
                f"Cannot build vLLM's sources for {name}: the installed torch is for {platform}, "
                f"where kpatch supports {examples}.",
                hint=_ARCH_HINT,
            )


def _find_hip_compiler(
    purpose: Purpose, architecture: str, python: Path, major_version: int
) -> tuple[CompilerCommand, Path]:
    """Return the HIP compiler, and the ROCm directory that has its headers."""
    compiler, headers = toolchain.find_hip(purpose, architecture, python)
    hint = f"Install ROCm {major_version} with its development packages, and set ROCM_PATH."
    configured_roots, default_roots = toolchain.list_rocm_roots(python)
    compiler_root = Path(compiler.command[0]).resolve().parent.parent
    for root in map(Path, (*configured_roots, str(compiler_root), *default_roots)):
        if all((root / "include" / header).is_file() for header in _ROCM_HEADERS):
            break
    else:
        raise purpose.create_error(f"ROCm's headers, such as {_ROCM_HEADERS[-1]}", hint)
    root = root.absolute()
    version_text = (root / "include" / _ROCM_HEADERS[0]).read_text()
    if not re.search(rf"#define HIP_VERSION_MAJOR {major_version}\b", version_text):
        raise purpose.create_error(
            f"ROCm {major_version}, like the installed torch, but {root} has another version", hint
        )
    # CMake calls ROCm's clang directly. Without this option, an older hipcc forces inlining.
    hipcc_arguments = ["--hipcc-func-supp"] if major_version < 7 else []
    arguments = [f"--rocm-path={root}"] if headers else hipcc_arguments
    return CompilerCommand((*compiler.command, *arguments), compiler.version + version_text), root
