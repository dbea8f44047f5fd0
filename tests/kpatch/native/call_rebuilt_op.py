"""A script that prints an op's error before and after the loader runs, and the check's errors."""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

check = runpy.run_path(sys.argv[1])
loader = runpy.run_path("vllm/_kpatch/native/__init__.py")
manifest = loader["read_manifest"](Path("vllm/_kpatch/native/rebuilt.so"))
check["_load_driver_stub"](manifest["driver_stub"])

import torch  # noqa: E402
import vllm._C_stable_libtorch  # noqa: E402


def get_error(function, *arguments):
    try:
        function(*arguments)
    except (RuntimeError, AssertionError) as error:
        return str(error)
    return ""


def call_op():
    pointers = torch.zeros(1)
    torch.ops._C_cache_ops.swap_blocks_batch(pointers, pointers, pointers)


errors = {"before": get_error(call_op)}
import vllm._custom_ops  # noqa: E402, F401

errors["after"] = get_error(call_op)
library = torch.library.Library("_C_cache_ops", "IMPL")
library.impl("concat_and_cache_mla", lambda *_: None, "CUDA")
errors["overridden"] = get_error(check["write_result"], os.devnull)
# Replace only the driver's initialization, so that torch runs the deferred calls.
properties = mock.Mock(major=8, minor=0)
with (
    mock.patch("torch._C._cuda_init"),
    mock.patch("torch.cuda.device_count", return_value=1),
    mock.patch("torch.cuda.get_device_properties", return_value=properties),
):
    torch.cuda._queued_calls[:] = [
        entry for entry in torch.cuda._queued_calls if "_check_devices" in repr(entry[0])
    ]
    errors["other_gpu"] = get_error(check["_initialize_gpus"], torch)
print(json.dumps(errors), flush=True)
os._exit(0)
