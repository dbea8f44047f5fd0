"""Select the attention backends of a target and a draft model with vLLM's ROCm selector.

The GPU's name and capability and the engine's configuration object are fakes.
"""

from types import SimpleNamespace
from unittest import mock

import torch
import vllm.config
import vllm.platforms
from variants import load_module, print_results
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

LAYERS = {"target": {"head_size": 576, "use_mla": True}, "draft": {"head_size": 128}}


def simulate_mi300x():
    gpu = SimpleNamespace(gcnArchName="gfx942")
    with mock.patch("torch.cuda.get_device_properties", return_value=gpu):
        from vllm.platforms.rocm import RocmPlatform
    RocmPlatform.get_device_capability = classmethod(lambda *_: DeviceCapability(9, 4))
    # These modules import GPU libraries once the platform is ROCm.
    for backend in ("TRITON_MLA", "ROCM_ATTN", "TRITON_ATTN", "TURBOQUANT"):
        AttentionBackendEnum[backend].get_class()
    vllm.platforms._current_platform = RocmPlatform()


def select_backend(selector, layer, method, backend=None):
    config = SimpleNamespace(
        cache_config=None,
        speculative_config=method and SimpleNamespace(method=method),
        attention_config=vllm.config.AttentionConfig(backend=backend),
    )
    with mock.patch("vllm.config.get_current_vllm_config", return_value=config):
        try:
            selected = selector.get_attn_backend(
                dtype=torch.bfloat16, kv_cache_dtype="auto", **LAYERS[layer]
            )
        except ValueError as error:
            return f"rejected: {error}"
    return selected.get_name()


def run_variant(directory):
    selector = load_module(directory, "v1/attention/selector.py")
    return {
        "target": select_backend(selector, "target", "dflash"),
        "target without DFlash": select_backend(selector, "target", None),
        "draft": select_backend(selector, "draft", "dflash"),
        "draft on a causal backend": select_backend(selector, "draft", "dflash", "TRITON_ATTN"),
        "EAGLE draft on a causal backend": select_backend(
            selector, "draft", "eagle3", "TRITON_ATTN"
        ),
    }


if __name__ == "__main__":
    simulate_mi300x()
    print_results(run_variant)
