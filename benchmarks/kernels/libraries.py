"""Build and load the kernels in this interpreter, with no vLLM and no installed kpatch."""

import sys
import tempfile
from pathlib import Path

from kpatch import Host
from kpatch.environment.architectures import Architectures
from kpatch.paths import get_cache_directory
from patches.cache_kernels.builder.build import build_library
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS
from patches.cache_kernels.cache_ops.library import Library, export_hip_runtime, find_torch_symbol

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="kpatch-kernels-")
HOST = Host(
    Path(sys.executable),
    Path(_TEMPORARY_DIRECTORY.name),
    get_cache_directory(),
    Architectures(),
    print,
)


def create_temporary_directory():
    return Path(tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name))


def save_temporary_file(name, data):
    """Write `data` in a new directory, so that the loader treats it as a new library."""
    path = create_temporary_directory() / name
    path.write_bytes(data)
    return path


def load_library(architecture, find_symbol=find_torch_symbol, **build_options):
    export_hip_runtime()
    path = save_temporary_file(
        f"{architecture.name}.so", build_library(architecture, HOST, **build_options)
    )
    return Library(path, FP8_FORMATS[architecture.fp8], find_symbol)
