"""The vLLM interfaces that only kimi-strict-tools uses."""

from __future__ import annotations

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

from . import server
from .backports import Until031
from .grammar import Request, StructuredOutputManager


class SerializableModel(Protocol):
    """A pydantic model."""

    def model_dump(self, **options: Any) -> dict[str, Any]: ...


@stands_for("entrypoints.anthropic.protocol:AnthropicTool")
class MessagesTool(SerializableModel, Protocol):
    name: str


@stands_for("entrypoints.openai.chat_completion.serving:OpenAIServingChat")
class Handler(Protocol):
    """The handler of /v1/responses inherits the same method."""

    def create_error_response(self, message: str, /) -> object: ...


@stands_for("entrypoints.openai.chat_completion.protocol:ChatCompletionRequest")
class ChatExtras(Protocol):
    vllm_xargs: dict[str, Any] | None


@stands_for("entrypoints.openai.responses.protocol:ResponsesRequest")
class ResponsesExtras(Protocol):
    vllm_xargs: dict[str, Any] | None


@stands_for("parser.abstract_parser:DelegatingParser", unless=Until031)
class ParserWithLevel(Protocol):
    tool_strict_level: Any


@stands_for("config.model:ModelConfig")
class ModelConfig(Protocol):
    def get_vocab_size(self) -> int: ...


@stands_for("config.structured_outputs:StructuredOutputsConfig")
class GrammarConfig(server.StructuredOutputsConfig, Protocol):
    backend: str


@stands_for("config.parallel:ParallelConfig")
class ParallelConfig(Protocol):
    distributed_executor_backend: object


@stands_for("config.vllm:VllmConfig")
class Config(Protocol):
    parallel_config: ParallelConfig
    model_config: ModelConfig
    structured_outputs_config: GrammarConfig


@stands_for("v1.structured_output:StructuredOutputManager")
class ToolManager(StructuredOutputManager, Protocol):
    vllm_config: Config

    def grammar_init(self, request: Request, /) -> None: ...


@stands_for("sampling_params:StructuredOutputsParams")
class JsonConstraint(Protocol):
    json: str | dict[str, Any] | None
    json_object: bool | None
