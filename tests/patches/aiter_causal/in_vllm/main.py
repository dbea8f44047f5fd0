"""Run a job on several versions of the backend and of AITER, and import vLLM only once.

The job is JSON. `backends` maps a name to a file. Each entry of `runs` names a backend, an AITER
(a tag for the fake, or a directory with the real kernels) and the cases to run. The script prints
one result for each run. With `log`, the result is the log of the kernel selection.
"""

import contextlib
import importlib.util
import json
import logging.handlers
import sys
from types import SimpleNamespace
from unittest import mock

import settings  # noqa: F401

# isort: split
import attention
import fake_aiter
import real_kernels
import torch
from vllm._kpatch.aiter_causal import decode, kernel_selection
from vllm.platforms import current_platform
from vllm.v1.attention import backends


def load_module(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_check(patches, fault=None):
    """Run the comparison of the `aiter-causal` check, with the package layout that verify uses."""
    for package, directory in (("checks", patches), ("checks.aiter", f"{patches}/aiter_causal")):
        sys.modules[package] = SimpleNamespace(__path__=[directory], __spec__=None)
    check = load_module("checks.aiter.check", f"{patches}/aiter_causal/check.py")
    fault_injectors = {"no scales": mock.patch.object(decode, "has_fp8_cache", lambda _: False)}
    with fault_injectors.get(fault, contextlib.nullcontext()):
        try:
            return check.compare_decodes(torch.device("cpu"), torch.float32)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


def run_backend(
    job, backend, aiter, cases=(), causal=False, check=False, fault=None, log=False, launcher=None
):
    module = load_module(f"{backends.__name__}.rocm_aiter_fa", job["backends"][backend])
    backends.rocm_aiter_fa = module
    if aiter.startswith("v"):
        fake_aiter.install_aiter(aiter, launcher)
    else:
        real_kernels.install_aiter(aiter)
    kernel_selection._find_kvcache_bug.cache_clear()
    kernel_selection.logged_selections.clear()
    if check:
        return run_check(job["patches"], fault)
    handler = logging.handlers.BufferingHandler(capacity=100)
    with mock.patch.object(kernel_selection.logger, "handlers", [handler]):
        outcomes = attention.run_cases(module, causal, cases)
    return [record.getMessage() for record in handler.buffer] if log else outcomes


def disable_pinned_memory(allocate):
    """Wrap `allocate` to ignore `pin_memory`, because pinned memory needs a GPU driver."""
    return lambda *args, pin_memory=False, **kwargs: allocate(*args, **kwargs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    kernel_selection.logger.setLevel(logging.INFO)
    torch.zeros = disable_pinned_memory(torch.zeros)
    type(current_platform).fp8_dtype = classmethod(lambda _: attention.FP8)
    mi300x = SimpleNamespace(gcnArchName="gfx942")
    with mock.patch("torch.cuda.get_device_properties", lambda _: mi300x):
        # This module queries the GPU when it is imported.
        importlib.import_module("vllm.platforms.rocm")
    job = json.loads(sys.argv[1])
    print(json.dumps({name: run_backend(job, **options) for name, options in job["runs"].items()}))
