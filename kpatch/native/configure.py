"""Run CMake's configure step on a copy of vLLM's sources, and read the flags of each file."""

import json
import os
import re
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from kpatch.native.gpu_toolchain import GpuToolchain
from kpatch.native.toolchain import run_command
from kpatch.native.torch_stub import create_torch_stub
from kpatch.paths import list_files

CMAKE_MODULES = Path(__file__).with_name("cmake")
BUILD_DIRECTORY = "build"
# These download or import third-party projects, so they are replaced with empty files.
_EXTERNAL_SCRIPTS = re.compile(r"cmake/external_projects/.*|csrc/.*machete/generate\.py")


class Configuration(TypedDict):
    modules: dict[str, dict[str, list[str]]]
    """The compiler arguments by module and file. Paths in the source tree are relative."""
    generated_files: dict[str, str]
    hipify_directory: str
    """The relative directory in which CMake runs cmake/hipify.py."""


def read_build_inputs(source_directory: Path) -> dict[str, bytes]:
    """Return CMakeLists.txt and the files in cmake/ and csrc/, by repository path."""
    paths = ["CMakeLists.txt"]
    for parent in ("cmake", "csrc"):
        paths += [f"{parent}/{name}" for name in list_files(source_directory / parent)]
    return {path: (source_directory / path).read_bytes() for path in paths}


def write_files(directory: Path, files: Mapping[str, bytes | None]) -> None:
    for path, data in files.items():
        if data is not None:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(data)


def run_configure(inputs: Mapping[str, bytes], tools: GpuToolchain) -> Configuration:
    files = {
        path: b"" if _EXTERNAL_SCRIPTS.fullmatch(path) else data for path, data in inputs.items()
    }
    files["vllm.cmake"] = files["CMakeLists.txt"]
    files["CMakeLists.txt"] = (CMAKE_MODULES / "root.cmake").read_bytes()
    with tempfile.TemporaryDirectory(prefix="kpatch-") as temporary_path:
        root = Path(temporary_path).resolve()
        write_files(root, files)
        options = [f"-D{name}={value}" for name, value in _get_variables(tools).items()]
        environment = create_torch_stub(tools.torch_directory, root / "python")
        run_command(
            [*tools.cmake.command, "-S.", f"-B{BUILD_DIRECTORY}", "-GUnix Makefiles", *options],
            "determine the compiler flags from vLLM's CMakeLists.txt",
            root,
            "Build this vLLM from source with the diff, or leave the diff out with --skip.",
            environment | {"CXX": shlex.join(tools.cxx.command)},
        )
        generated_paths = {f"csrc/{name}" for name in list_files(root / "csrc")} - files.keys()
        return Configuration(
            modules=_read_modules(root),
            generated_files={path: (root / path).read_text() for path in sorted(generated_paths)},
            hipify_directory=_read_hipify_directory(root),
        )


def _get_variables(tools: GpuToolchain) -> dict[str, object]:
    return {
        # These are the build types of vLLM's released CUDA and ROCm wheels.
        "CMAKE_BUILD_TYPE": "Release" if tools.language == "CUDA" else "RelWithDebInfo",
        "CMAKE_CXX_COMPILER_FORCED": "ON",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_MAKE_PROGRAM": "true",
        "FETCHCONTENT_BASE_DIR": f"{BUILD_DIRECTORY}/dependencies",
        "ROCM_PATH": tools.toolkit_directory,
        "VLLM_PYTHON_EXECUTABLE": tools.python,
        "VLLM_TARGET_DEVICE": "cuda" if tools.language == "CUDA" else "rocm",
        "KPATCH_ARCHITECTURES": ";".join(tools.architectures),
        "KPATCH_COMPILER": tools.compiler.command[0],
        "KPATCH_COMPILER_VERSION": tools.compiler_version,
        "KPATCH_INCLUDES": ";".join(map(str, tools.include_directories)),
        "KPATCH_LANGUAGE": tools.language,
        "KPATCH_MODULES": CMAKE_MODULES,
        "KPATCH_TOOLKIT": tools.toolkit_directory,
        "KPATCH_TORCH": tools.torch_directory,
        "KPATCH_TORCH_VERSION": tools.torch_version,
    }


def _read_modules(root: Path) -> dict[str, dict[str, list[str]]]:
    build_directory = root / BUILD_DIRECTORY
    targets: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for entry in json.loads((build_directory / "compile_commands.json").read_bytes()):
        # A command has the form `COMPILER ARGUMENTS -c FILE -o OBJECT`, in any order.
        arguments = shlex.split(entry["command"])[1:]
        object_path = _remove_option(arguments, "-o")
        _remove_option(arguments, "-c")
        if "--options-file" in arguments:
            index = arguments.index("--options-file")
            options_file = build_directory / _remove_option(arguments, "--options-file")
            arguments[index:index] = shlex.split(options_file.read_text())
        target = object_path.split("/")[1].removesuffix(".dir")
        targets[target][os.path.relpath(entry["file"], root)] = [
            argument.replace(f"{root}/", "") for argument in arguments if argument != "-g"
        ]
    modules = {}
    for line in (build_directory / "modules.txt").read_text().splitlines():
        names = line.split(";")
        modules[names[0]] = {path: flags for name in names for path, flags in targets[name].items()}
    return modules


def _read_hipify_directory(root: Path) -> str:
    for makefile in (root / BUILD_DIRECTORY).glob("CMakeFiles/hipify*.dir/build.make"):
        if match := re.search(r"^\tcd (.+?) && .*/hipify\.py", makefile.read_text(), re.MULTILINE):
            return os.path.relpath(shlex.split(match[1])[0], root)
    return BUILD_DIRECTORY


def _remove_option(arguments: list[str], name: str) -> str:
    """Remove the option `name` from `arguments`, and return its value."""
    index = arguments.index(name)
    del arguments[index]
    return arguments.pop(index)
