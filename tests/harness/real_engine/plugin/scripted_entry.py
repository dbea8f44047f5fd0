"""The plugin's entry points. vLLM imports this module before its own classes can be imported."""

import bootstrap  # noqa: F401


def get_platform_class():
    return "scripted_platform.Platform"


def register_model():
    import torch
    from vllm import ModelRegistry

    from patches.kimi.checks.harness.model import ARCHITECTURE

    class EmptyModel(torch.nn.Module):
        def __init__(self, vllm_config, prefix=""): ...
        def embed_input_ids(self, input_ids): ...
        def forward(self, input_ids, positions): ...
        def compute_logits(self, hidden_states): ...

    ModelRegistry.register_model(ARCHITECTURE, EmptyModel)
