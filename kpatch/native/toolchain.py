"""Find compilers and headers, and run them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError

_PROBE_SCRIPT = Path(__file__).with_name("torch_probe.py")
_OLDEST_CMAKE = (3, 22)
_ROCM = "/opt/rocm"
_OLDEST_CLANG = {"gfx942": 19, "gfx950": 20}
# ROCm's clang supports new GPUs in earlier versions than upstream clang.
_OLDEST_ROCM_CLANG = {"gfx942": 17, "gfx950": 19}
# Compilers read these environment variables.
_COMPILER_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "HIPCC_COMPILE_FLAGS_APPEND",
    "LIBRARY_PATH",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
)


class Purpose(NamedTuple):
    """What a tool is needed for. It appears in the error if the tool is missing."""

    description: str
    """For example, "the cache kernels for sm_90"."""
    alternative: str
    """A sentence for the hint that says how to continue without the tool."""

    def create_error(self, requirement: str, hint: str) -> KpatchError:
        return KpatchError(
            f"Building {self.description} needs {requirement}.", hint=f"{hint} {self.alternative}"
        )


class CompilerCommand(NamedTuple):
    command: tuple[str, ...]
    version: str
    """The complete output of `--version`."""

    @property
    def name(self) -> str:
        return Path(self.command[0]).name


class HipCompiler(NamedTuple):
    compiler: CompilerCommand
    headers: Path | None
    """The HIP include directory for plain clang. It is None for hipcc, which finds its headers."""


def run_command(
    command: Sequence[str | Path],
    action: str,
    cwd: Path | None = None,
    hint: str = "",
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run `command` and return its stdout.

    On failure, raise a KpatchError that starts with "Could not `action`" and includes the output.
    """
    try:
        result = subprocess.run(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    except OSError as error:
        raise KpatchError(f"Could not {action}: {error}", hint=hint) from None
    if result.returncode:
        message = (result.stderr + result.stdout).strip() or "(no output)"
        raise KpatchError(
            f"Could not {action}: {Path(command[0]).name} exited with {result.returncode}.\n"
            f"{message}",
            hint=hint,
        )
    return result.stdout


def find_cxx(purpose: Purpose) -> CompilerCommand:
    """Return $CXX, or else the first working C++ compiler."""
    if command := shlex.split(os.environ.get("CXX", "")):
        hint = "Set CXX to a C++ compiler, or unset it."
        command[0] = os.path.abspath(path) if (path := shutil.which(command[0])) else command[0]
        return CompilerCommand(
            tuple(command), run_command([*command, "--version"], "run $CXX", hint=hint)
        )
    for compiler in _iter_working_compilers(["c++", "g++", *_list_clang_names()]):
        return compiler
    raise purpose.create_error(
        "a C++ compiler, and none was found", "Install g++ or clang, or set CXX."
    )


def find_nvcc(purpose: Purpose, python: Path, major_version: int | None = None) -> CompilerCommand:
    """Return the first nvcc of CUDA `major_version`. pip's nvcc in `python` is tried last."""
    roots = _get_environment_values("CUDA_HOME", "CUDA_PATH")
    paths = [*(f"{root}/bin/nvcc" for root in roots), "nvcc", "/usr/local/cuda/bin/nvcc"]
    paths += [str(root / "bin/nvcc") for root in list_nvidia_packages(python)]
    hint = "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
    mismatches = []
    for compiler in _iter_working_compilers(paths):
        version = get_cuda_version(compiler)
        if major_version is None or version.startswith(f"{major_version}."):
            return compiler
        mismatches.append(f"{compiler.command[0]} is {version}")
    if mismatches:
        raise purpose.create_error(
            f"nvcc of CUDA {major_version}, like the installed torch, but {mismatches[0]}", hint
        )
    raise purpose.create_error("nvcc, and none was found", hint)


def get_cuda_version(nvcc: CompilerCommand) -> str:
    match = re.search(r"\bV(\d+\.\d+\.\d+)", nvcc.version)
    return match[1] if match else "of an unknown version"


def find_cuda_toolkit(nvcc: CompilerCommand) -> Path:
    """Return the toolkit directory that `nvcc` uses. `nvcc` may be a wrapper script elsewhere."""
    command = [*nvcc.command, "--dryrun", "-E", "-x", "cu", os.devnull]
    output = subprocess.run(command, capture_output=True, errors="replace").stderr
    match = re.search(r"^#\$ TOP=(.+)", output, re.MULTILINE)
    return Path(match[1]).resolve() if match else Path(nvcc.command[0]).resolve().parent.parent


def list_nvidia_packages(python: Path) -> list[Path]:
    """Return the directories of NVIDIA's wheels in `python`, such as nvidia/cu13."""
    parent = find_package_directories(python)["nvidia"]
    return sorted(Path(parent).iterdir()) if parent else []


def list_rocm_roots(python: Path) -> tuple[list[str], list[str]]:
    """Return the ROCm directories that the user has configured, and the default ones."""
    sdk_directory = find_package_directories(python)["_rocm_sdk_devel"]
    return _get_environment_values("ROCM_PATH"), [root for root in (sdk_directory, _ROCM) if root]


def find_hip(purpose: Purpose, architecture: str, python: Path) -> HipCompiler:
    """Return a hipcc that supports `architecture`, or else plain clang with HIP's headers."""
    packages = find_package_directories(python)
    configured_roots, default_roots = list_rocm_roots(python)
    hipcc_paths = [
        *(f"{root}/bin/hipcc" for root in configured_roots),
        "hipcc",
        *(f"{root}/bin/hipcc" for root in default_roots),
    ]
    for compiler in _iter_working_compilers(hipcc_paths):
        if get_clang_major_version(compiler) >= _OLDEST_ROCM_CLANG[architecture]:
            return HipCompiler(compiler, None)

    min_version = _OLDEST_CLANG[architecture]
    for clang in _iter_working_compilers(_list_clang_names()):
        if get_clang_major_version(clang) >= min_version:
            break
    else:
        raise purpose.create_error(
            f"a recent hipcc, or clang {min_version} or later, and neither was found",
            "Install ROCm and set ROCM_PATH, or install the packages clang-N, lld-N and "
            f"clang-tools-N for an N of {min_version} or more.",
        )
    triton_roots = [f"{packages['triton']}/backends/amd"] if packages["triton"] else []
    for root in (*configured_roots, *triton_roots, *default_roots):
        if Path(root, "include/hip/hip_runtime.h").is_file():
            return HipCompiler(clang, Path(root, "include").absolute())
    raise purpose.create_error(
        f"HIP's headers for {clang.name}, and none were found",
        f"Set ROCM_PATH, or install triton for {python}.",
    )


def find_cmake(purpose: Purpose, python: Path) -> CompilerCommand:
    """Return a recent cmake from PATH, or one that pip installed for `python` or for kpatch."""
    paths = ["cmake", *(str(Path(path).with_name("cmake")) for path in (python, sys.executable))]
    for cmake in _iter_working_compilers(paths):
        match = re.search(r"version (\d+)\.(\d+)", cmake.version)
        if match and (int(match[1]), int(match[2])) >= _OLDEST_CMAKE:
            return cmake
    raise purpose.create_error(
        "CMake {}.{} or later, and none was found".format(*_OLDEST_CMAKE),
        "Install it with `pip install cmake`.",
    )


def get_compiler_variables() -> list[str | None]:
    """Return the values of the environment variables that compilers read, for a cache key."""
    return [os.environ.get(name) for name in _COMPILER_VARIABLES]


@cache
def find_package_directories(python: Path) -> dict[str, str | None]:
    """Return the directories of torch, triton, and the CUDA and ROCm wheels in `python`."""
    command = get_probe_command(python, "locate", "torch", "triton", "nvidia", "_rocm_sdk_devel")
    output = run_command(command, f"locate the packages of {python}")
    directories: dict[str, str | None] = json.loads(output.splitlines()[-1])
    return directories


def get_probe_command(python: Path, *arguments: str) -> list[str]:
    """Return a command that runs torch_probe.py. With -B it writes no bytecode in the target."""
    return [str(python), "-B", str(_PROBE_SCRIPT), *arguments]


def _get_environment_values(*names: str) -> list[str]:
    return [os.environ[name] for name in names if os.environ.get(name)]


def _list_clang_names() -> list[str]:
    """Return clang's names, oldest first, so that installing a newer one changes no build."""
    names = {
        path.name
        for directory in os.get_exec_path()
        for path in Path(directory).glob("clang++-[0-9]*")
    }
    return ["clang++", *sorted(names, key=lambda name: (len(name), name))]


def get_clang_major_version(compiler: CompilerCommand) -> int:
    match = re.search(r"clang version (\d+)", compiler.version)
    return int(match[1]) if match else 0


def _iter_working_compilers(names: Iterable[str]) -> Iterator[CompilerCommand]:
    for path in filter(None, map(shutil.which, names)):
        try:
            version = run_command([path, "--version"], f"run {path}")
        except KpatchError:
            continue
        yield CompilerCommand((os.path.abspath(path),), version)
