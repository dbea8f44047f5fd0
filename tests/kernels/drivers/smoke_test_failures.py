"""Run the `cache-kernels` check with one failure at a time, and print the outcomes as JSON.

This script runs in a patched vLLM.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from unittest import SkipTest, mock

import torch
from vllm import _custom_ops
from vllm._kpatch import cache_ops

sys.path.append(sys.argv[1])
from patches.aiter_causal.check import check as check_attention
from patches.cache_kernels.check import check

work_directory = Path(sys.argv[2])
install_directory = cache_ops.router.manifest.directory


def run_check(scenario, library=None, data=None):
    """Run the check on a copy of the libraries, in which `data` replaces the file `library`."""
    directory = shutil.copytree(install_directory, work_directory / "copies" / scenario)
    if library:
        (directory / "lib" / library).write_bytes(data)
    cache_ops.router = cache_ops.Router(directory)
    try:
        return check()
    except Exception as error:
        return f"failed: {error}"


def run_with_inaccessible_gpu(runtime_count):
    """Run both GPU checks as on a ROCm torch in a container that has no access to its GPU."""
    with (
        mock.patch.object(torch.version, "hip", "7.2"),
        mock.patch.object(torch.cuda, "_device_count_amdsmi", return_value=1),
        mock.patch.object(torch.cuda, "_cached_device_count", None),
        mock.patch.object(torch._C, "_cuda_getDeviceCount", return_value=runtime_count),
        mock.patch.object(torch.cuda, "_lazy_init", side_effect=RuntimeError("No HIP GPUs")),
    ):
        assert torch.cuda.is_available()
        try:
            attention_result = check_attention()
        except SkipTest as reason:
            attention_result = f"not run: {reason}"
        return run_check(f"listed {runtime_count}"), attention_result


outcomes = {"none": run_check("none"), "listed": list(map(run_with_inaccessible_gpu, (0, 1)))}
for scenario in ("wrong divisor", "broken shuffle"):
    outcomes[scenario] = run_check(
        scenario, "host-wave64-e4m3fnuz.so", (work_directory / scenario).read_bytes()
    )
gfx942_data = (install_directory / "lib/gfx942.so").read_bytes()
outcomes["damaged"] = run_check(
    "damaged", "gfx942.so", gfx942_data[:9000] + b"?" + gfx942_data[9001:]
)
invalid_elf = b"junk" * 100
outcomes["unloadable"] = run_check(
    "unloadable", "gfx942.so", invalid_elf + hashlib.sha256(invalid_elf).digest()
)
_custom_ops.concat_and_cache_mla = lambda *_: None
outcomes["bypassed"] = run_check("bypassed")
print(json.dumps(outcomes))
