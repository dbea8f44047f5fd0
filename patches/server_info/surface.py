"""The parts of vLLM that the report reads."""

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for


@stands_for("config.model:ModelConfig")
class ModelConfig(Protocol):
    served_model_name: Any


@stands_for("config.vllm:VllmConfig")
class EngineConfig(Protocol):
    model_config: ModelConfig
