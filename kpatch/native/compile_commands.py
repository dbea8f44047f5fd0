"""The commands with which vLLM's CMake compiles each file, and the tree that they run in."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kpatch.errors import KpatchError
from kpatch.native.cache import get_or_build
from kpatch.native.configure import (
    BUILD_DIRECTORY,
    CMAKE_MODULES,
    read_build_inputs,
    run_configure,
    write_files,
)
from kpatch.native.gpu_toolchain import GpuToolchain, find_gpu_toolchain
from kpatch.native.toolchain import get_compiler_variables, run_command
from kpatch.native.torch_stub import create_torch_stub
from kpatch.paths import compute_sha256

_DRIVER_STUB = "libcuda.so.1"


@dataclass(frozen=True)
class TranslationUnit:
    source: str
    """The repository path, such as `csrc/cache_kernels.cu`."""
    compiled_path: str
    """The file that the compiler reads. It differs from `source` if hipify translates it."""
    arguments: tuple[str, ...]
    """The compiler and its flags, without `-c`, the input and the output."""

    def get_command(self, object_path: str) -> list[str]:
        """Return the command to run in the directory that `write_sources` has filled."""
        return [*self.arguments, "-c", self.compiled_path, "-o", object_path]


@dataclass(frozen=True)
class ExtensionLibrary:
    module_name: str
    """The name inside the package vllm, such as `_C_stable_libtorch`."""
    units: Mapping[str, TranslationUnit]
    """The units by repository path. A file that CMake omits for the architectures is absent."""


@dataclass(frozen=True)
class BuildDescription:
    toolchain: GpuToolchain
    libraries: tuple[ExtensionLibrary, ...]
    fingerprint: str
    """A digest of the unmodified sources, the toolchain and the architectures, for cache keys."""
    files: Mapping[str, bytes] = field(repr=False)
    """The unmodified sources by repository path, including those that CMake generates."""
    hipify_directory: str

    def write_sources(
        self, directory: Path, changes: Mapping[str, bytes | None], units: Iterable[TranslationUnit]
    ) -> None:
        """Write the sources with `changes` to the empty `directory`, and hipify the `units`."""
        write_files(directory, {**self.files, **changes})
        if self.toolchain.language == "HIP":
            self._hipify_units(directory.resolve(), units)
        else:
            # The driver is absent at image build time. An empty library records the dependency.
            command = [*self.toolchain.cxx.command, "-shared", "-nostdlib", "-xc++", os.devnull]
            command += [f"-Wl,-soname,{_DRIVER_STUB}", "-o", _DRIVER_STUB]
            run_command(command, f"link a stub of {_DRIVER_STUB}", directory)

    def get_link_command(self, object_paths: Iterable[str], output_path: str) -> list[str]:
        """Return the command to run in the directory that `write_sources` has filled."""
        tools = self.toolchain
        command = [*tools.cxx.command, "-shared", "-o", output_path, *object_paths]
        command += ["-Wl,--no-as-needed", f"-L{tools.torch_directory / 'lib'}"]
        command += ["-ltorch", "-ltorch_cpu", "-lc10", *map(str, tools.runtime_libraries)]
        return [*command, _DRIVER_STUB] if tools.language == "CUDA" else command

    def _hipify_units(self, root: Path, units: Iterable[TranslationUnit]) -> None:
        """Run vLLM's cmake/hipify.py as CMake does, on the `units` and their headers."""
        sources = [unit.source for unit in units if unit.compiled_path != unit.source]
        output_directory = root / BUILD_DIRECTORY / "csrc"
        if not sources:
            shutil.copytree(root / "csrc", output_directory)
            return
        output_directory.mkdir(parents=True)
        script = [self.toolchain.python, root / "cmake/hipify.py"]
        run_command(
            [*script, "-p", root / "csrc", "-o", output_directory, *sources],
            "translate vLLM's sources to HIP",
            root / self.hipify_directory,
            environment=create_torch_stub(self.toolchain.torch_directory, root / "python"),
        )


def get_compile_commands(
    source_directory: Path, architectures: Sequence[str], python: Path, cache_directory: Path
) -> BuildDescription:
    """Describe how vLLM's CMake builds `source_directory` for `architectures`, such as sm_90.

    `python` is the target's interpreter. `cache_directory` is kpatch's cache.
    """
    tools = find_gpu_toolchain(architectures, python)
    inputs = read_build_inputs(source_directory)
    fingerprint = _compute_fingerprint(inputs, tools)
    configuration = json.loads(
        get_or_build(
            cache_directory / "compile-commands",
            fingerprint,
            lambda: json.dumps(run_configure(inputs, tools)).encode(),
        )
    )
    generated = {path: text.encode() for path, text in configuration["generated_files"].items()}
    files = inputs | generated
    hipified_sources = {_get_hipified_path(path): path for path in files if path.endswith(".cu")}
    libraries = []
    for module_name, flags_by_path in configuration["modules"].items():
        units = {}
        for path, flags in flags_by_path.items():
            compiler = tools.compiler if path.endswith((".cu", ".hip")) else tools.cxx
            source = hipified_sources.get(path, path)
            units[source] = TranslationUnit(source, path, (*compiler.command, *flags))
        libraries.append(ExtensionLibrary(module_name, units))
    _check_device_code(libraries, architectures)
    return BuildDescription(
        tools, tuple(libraries), fingerprint, files, configuration["hipify_directory"]
    )


def _compute_fingerprint(inputs: Mapping[str, bytes], tools: GpuToolchain) -> str:
    package = CMAKE_MODULES.parent
    files = [*sorted(CMAKE_MODULES.iterdir()), package / "configure.py", package / "torch_stub.py"]
    files.append(tools.torch_directory / "version.py")
    contents = [*inputs.values(), *(file.read_bytes() for file in files)]
    digests = [compute_sha256(data) for data in contents]
    return compute_sha256(repr((tools, get_compiler_variables(), list(inputs), digests)).encode())


def _get_hipified_path(source: str) -> str:
    """Return the path that vLLM's CMake function `hipify_sources_target` gives to `source`."""
    return f"{BUILD_DIRECTORY}/{source.removesuffix('.cu').replace('cuda', 'hip')}.hip"


def _check_device_code(libraries: Iterable[ExtensionLibrary], architectures: Sequence[str]) -> None:
    """Raise if CMake has dropped one of the `architectures`, which it does silently."""
    flags = {
        flag for library in libraries for unit in library.units.values() for flag in unit.arguments
    }
    built_names = re.findall(r"(?:code=|--offload-arch=)(sm_\d+|gfx\w+)", " ".join(flags))
    for architecture in architectures:
        name = architecture.rstrip("af")
        # Code for sm_80 also runs on sm_86.
        if not any(built[:-1] == name[:-1] and built <= name for built in built_names):
            raise KpatchError(
                f"This vLLM's CMakeLists.txt does not build for {architecture} with this compiler.",
                hint="Select other architectures with --arch.",
            )
