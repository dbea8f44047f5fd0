"""A `torch` package with only what vLLM's build scripts import. The real import takes seconds."""

import ast
import os
import re
from pathlib import Path

_FLAG_LISTS = re.compile(r"\bCOMMON_(NVCC|HIP|HIPCC)_FLAGS\b")
# CMake reads compiler flags from variables such as CXXFLAGS, so all others are removed.
_INHERITED_VARIABLES = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONHOME")


def create_torch_stub(torch_directory: Path, directory: Path) -> dict[str, str]:
    """Write the package in `directory`, and return an environment in which Python imports it."""
    utils = directory / "torch/utils"
    utils.mkdir(parents=True)
    (directory / "torch/__init__.py").write_text("from . import utils, version\n")
    (directory / "torch/version.py").symlink_to(torch_directory / "version.py")
    (utils / "__init__.py").write_text(f"cmake_prefix_path = {str(directory)!r}\n")
    (utils / "hipify").symlink_to(torch_directory / "utils/hipify")
    (utils / "cpp_extension.py").write_text(
        _extract_flag_lists(torch_directory / "utils/cpp_extension.py")
    )
    search_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return environment | {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}


def _extract_flag_lists(file: Path) -> str:
    """Return the module-level statements of `file` that define torch's compiler flags."""
    statements = (
        ast.unparse(node)
        for node in ast.parse(file.read_bytes()).body
        if not isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    return "\n".join(["IS_WINDOWS = False", *filter(_FLAG_LISTS.search, statements)])
