"""Find the GPUs that a check can use. This module runs in the target's interpreter."""

import torch


def open_gpus() -> list[torch.device]:
    """Return the GPUs that the runtime can open.

    Under vLLM, `torch.cuda.is_available` and `device_count` query amdsmi or NVML, which also list
    GPUs that the container cannot access.
    """
    device_count = torch._C._cuda_getDeviceCount() if torch.backends.cuda.is_built() else 0
    devices = (torch.device("cuda", index) for index in range(device_count))
    return [device for device in devices if _can_open(device)]


def _can_open(device: torch.device) -> bool:
    try:
        torch.cuda.get_device_properties(device)
    except RuntimeError:
        return False
    return True
