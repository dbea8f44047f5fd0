"""Decide which GPU architectures to build for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError

_VARIABLES = ("PYTORCH_ROCM_ARCH", "TORCH_CUDA_ARCH_LIST")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_GPU_NAMES = {
    "gfx908": ("mi100",),
    "gfx90a": ("mi210", "mi250", "mi250x"),
    "gfx942": ("mi300a", "mi300x", "mi308x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
    "sm_75": ("t4",),
    "sm_80": ("a30", "a100", "a800"),
    "sm_86": ("a10", "a10g", "a40"),
    "sm_89": ("l4", "l20", "l40", "l40s"),
    "sm_90": ("gh200", "h20", "h100", "h200", "h800"),
    "sm_100": ("b100", "b200", "gb200"),
    "sm_103": ("b300", "gb300"),
}
_ARCHITECTURE_BY_GPU = {gpu: name for name, gpus in _GPU_NAMES.items() for gpu in gpus}
KNOWN_NAMES = (*_ARCHITECTURE_BY_GPU, *_GPU_NAMES, "host")
"""The values of `--arch` that the shell completes. Other architectures are valid too."""


class Architectures(NamedTuple):
    names: tuple[str, ...] = ()
    """The sorted names, in the form `gfx942`, `sm_90` or `host`."""
    named: bool = False
    """Whether the user requested exactly these with `--arch`, so that none may be skipped."""
    origin: str = ""


def parse_architectures(values: Iterable[str]) -> Architectures:
    """Validate and normalize the values of `--arch`. A GPU name becomes its architecture."""
    names = _normalize_names(values)
    for name in names:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_\d{2,3}[af]?|host", name):
            raise KpatchError(
                f"`{name}` is not an architecture.",
                hint="Set --arch to a GPU such as mi300x, mi355x or h100, to an architecture such "
                "as gfx942, gfx950 or sm_90, or to host for no GPU.",
            )
    return Architectures(names, named=True, origin="--arch") if names else Architectures()


def resolve_architectures(requested: Architectures, recorded: Architectures) -> Architectures:
    """Choose the architectures from `--arch`, the record, the environment or the local GPUs.

    The recorded ones have priority over detection, so that `verify` does not need `--arch` again.
    """
    if requested.names:
        return requested
    if recorded.named:
        return recorded
    for variable in _VARIABLES:
        if names := _normalize_names([os.environ.get(variable, "")]):
            return Architectures(names, origin=variable)
    if recorded.names:
        return recorded
    names = _normalize_names([*_detect_amd_gpus(), *_detect_nvidia_gpus()])
    return Architectures(names, origin="the GPU present") if names else Architectures()


def _normalize_names(values: Iterable[str]) -> tuple[str, ...]:
    names = set()
    for token in " ".join(values).lower().replace(";", " ").replace(",", " ").split():
        name = token.partition(":")[0].removesuffix("+ptx")
        name = _ARCHITECTURE_BY_GPU.get(name, name)
        names.add("sm_" + name.replace(".", "") if name[:1].isdigit() else name)
    return tuple(sorted(names))


def _detect_amd_gpus() -> list[str]:
    names = []
    for properties in _AMD_NODES.glob("*/properties"):
        try:
            match = re.search(r"gfx_target_version (\d+)", properties.read_text())
        except OSError:  # A container may list GPUs that it cannot access.
            continue
        if match and (version := int(match[1])):
            names.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return names


def _detect_nvidia_gpus() -> list[str]:
    if not _NVIDIA_DEVICE.exists():
        return []
    import subprocess

    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^\d+\.\d+$", process.stdout, re.MULTILINE)
