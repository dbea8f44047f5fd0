"""Check that torch's dispatcher holds the rebuilt kernel of every op in the library's manifest.

The check runs in a new process, because a stub of the GPU driver must be loaded before vLLM is
imported, and must not affect other checks.
"""

import base64
import ctypes
import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any
from unittest import SkipTest

_LOADER_MODULE = "vllm._kpatch.native"
_BOOTSTRAP_CODE = "import runpy, sys; runpy.run_path(sys.argv[1])['write_result'](sys.argv[2])"


def check() -> str:
    with tempfile.NamedTemporaryFile("r") as result_file:
        command = [sys.executable, "-c", _BOOTSTRAP_CODE, __file__, result_file.name]
        process = subprocess.run(command, capture_output=True, errors="replace")
        result = result_file.read()
    if not result:
        last_line = "".join(process.stderr.strip().splitlines()[-1:])
        raise AssertionError(last_line or f"the check exited with code {process.returncode}")
    has_run, detail = json.loads(result)
    if not has_run:
        raise SkipTest(detail)
    return str(detail)


def write_result(result_path: str) -> None:
    """Write to `result_path` whether the dispatcher could be inspected, and a summary."""
    spec = find_spec("vllm")
    assert spec and spec.origin
    directory = Path(spec.origin).parent.joinpath(*_LOADER_MODULE.split(".")[1:])
    loader_namespace = run_path(str(directory / "__init__.py"))
    manifest = loader_namespace["read_manifest"](directory / loader_namespace["LIBRARY_NAME"])
    is_stubbed = _load_driver_stub(manifest["driver_stub"])

    import torch
    import vllm._custom_ops  # noqa: F401

    loader = sys.modules.get(_LOADER_MODULE)
    if loader is None or not loader.load_library.cache_info().currsize:
        raise AssertionError("importing vllm._custom_ops does not load the rebuilt library")
    if reason := loader.load_library():
        Path(result_path).write_text(json.dumps([False, reason]))
        return
    for name, dispatch_key in manifest["ops"]:
        # An overridden kernel is listed as `KEY (inactive)`.
        match = re.search(
            rf"^{dispatch_key}(?:\[alias\])?: (.*?) ::", torch._C._dispatch_dump(name), re.MULTILINE
        )
        origin = match[1] if match else "missing"
        if not origin.startswith(f"registered at {manifest['source_root']}/"):
            raise AssertionError(f"the {dispatch_key} kernel of {name} is {origin}, not rebuilt")
    op_count = len({name for name, _ in manifest["ops"]})
    detail = f"the dispatcher holds the rebuilt kernels of {op_count} op{'s' * (op_count != 1)}"
    detail += f", built for {', '.join(manifest['architectures'])}"
    if not is_stubbed and _initialize_gpus(torch):
        detail += ", which matches the GPUs here; no kernel was run"
    else:
        detail += "; no GPU is usable here, so no kernel was run"
    Path(result_path).write_text(json.dumps([True, detail]))


def _initialize_gpus(torch: Any) -> bool:
    """Initialize CUDA, which runs the loader's check of the GPUs. Return whether one is usable."""
    try:
        torch.cuda.init()
    except torch.cuda.DeferredCudaCallError as error:
        raise AssertionError(str(error.__cause__)) from None
    except RuntimeError:  # A container may list a GPU that it cannot open.
        return False
    return True


def _load_driver_stub(encoded_stub: str | None) -> bool:
    """Load the stub of libcuda.so.1 if there is one and the driver is missing. Return if so."""
    if encoded_stub is None:
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with tempfile.NamedTemporaryFile() as file:
            file.write(base64.b64decode(encoded_stub))
            file.flush()
            ctypes.CDLL(file.name)
        return True
    return False
