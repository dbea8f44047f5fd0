"""The architectures that the kernels are built for."""

import re
from dataclasses import dataclass
from typing import Literal

SUPPORTED = "gfx942, gfx950, sm_75 and later, and host"
_OLDEST_SM = 75


@dataclass(frozen=True)
class Architecture:
    """A compilation target: a GPU architecture, or a host emulation of one."""

    name: str
    platform: Literal["amd", "nvidia", "host"]
    wave_size: int
    fp8: Literal["e4m3fn", "e4m3fnuz"]

    @property
    def file(self) -> str:
        return f"lib/{self.name}.so"

    @property
    def emulation(self) -> "Architecture":
        """The host build with the same wave width and FP8 format."""
        return get_host_architecture(self.wave_size, self.fp8)

    @property
    def defines(self) -> list[str]:
        return [
            f"-DKPATCH_WAVE={self.wave_size}",
            f"-DKPATCH_FNUZ={int(self.fp8 == 'e4m3fnuz')}",
            f"-DKPATCH_GPU={int(self.platform != 'host')}",
        ]


def get_host_architecture(wave_size: int, fp8: Literal["e4m3fn", "e4m3fnuz"]) -> Architecture:
    return Architecture(f"host-wave{wave_size}-{fp8}", "host", wave_size, fp8)


def find_architecture(name: str) -> Architecture | None:
    """Return the architecture for an `--arch` name, or None if it is not supported."""
    if name == "host":
        return get_host_architecture(32, "e4m3fn")  # vLLM reads e4m3fn on a CPU.
    if name == "gfx942":
        return Architecture(name, "amd", 64, "e4m3fnuz")
    if name == "gfx950":
        return Architecture(name, "amd", 64, "e4m3fn")
    nvidia_match = re.fullmatch(r"sm_(\d+)[af]?", name)
    if nvidia_match and int(nvidia_match[1]) >= _OLDEST_SM:
        return Architecture(name, "nvidia", 32, "e4m3fn")
    return None
