"""The files, the call and the check that make a built library take effect in an install."""

from pathlib import Path

from kpatch.api.patch import Check
from kpatch.paths import STORE

_TARGET_DIRECTORY = Path(__file__).with_name("target")

LOADER_SOURCE = _TARGET_DIRECTORY / "loader.py"
# These two paths are relative to vllm/.
LOADER_PATH = f"{STORE}/native/__init__.py"
LIBRARY_PATH = f"{STORE}/native/rebuilt.so"
# In vllm/_custom_ops.py, the call goes after the statement `current_platform.import_kernels()`.
LOADER_IMPORT = f"from vllm.{STORE}.native import load_library as _load_rebuilt_kernels"
LOADER_CALL = "_load_rebuilt_kernels()"
# The check reports `not run` on a machine where vLLM's own library cannot be loaded.
CHECK = Check("rebuilt-kernels", _TARGET_DIRECTORY / "check.py", optional=True)
