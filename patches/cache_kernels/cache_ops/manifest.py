"""Read the manifest of the libraries that `kpatch apply` built, and select one for a device."""

import json
from pathlib import Path

import torch

from .formats import FP8_FORMATS, ScaleRules
from .library import Library, export_hip_runtime


class BuildManifest:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        content = json.loads((directory / "manifest.json").read_text())
        rules = content["scale_rules"]
        self.scale_rules = ScaleRules(rules["fp8_ds_mla"], rules["mxfp8"])
        self.architectures: dict[str, dict[str, str]] = content["architectures"]
        """The FP8 format, the library and the host emulation of each architecture."""
        self._libraries: dict[str, Library] = {}

    def select_architecture(self, device: torch.device) -> str | None:
        """Return the name of a built architecture that runs on `device`, or None."""
        device_architecture = get_device_architecture(device)
        # Within a generation, NVIDIA's machine code also runs on later minor versions.
        candidates = [device_architecture, f"{device_architecture}a"]
        if device_architecture.startswith("sm_"):
            for minor in range(int(device_architecture[-1]), -1, -1):
                candidates += [f"{device_architecture[:-1]}{minor}{suffix}" for suffix in ("", "f")]
        return next((name for name in candidates if name in self.architectures), None)

    def load_library(self, architecture: str, *, emulated: bool = False) -> Library:
        entry = self.architectures[architecture]
        file = entry["emulation" if emulated else "library"]
        if file not in self._libraries:
            if architecture.startswith("gfx") and not emulated:
                export_hip_runtime()
            self._libraries[file] = Library(self.directory / file, FP8_FORMATS[entry["fp8"]])
        return self._libraries[file]


def get_device_architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return "host" if device.type == "cpu" else str(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"
