"""The server's arguments, config, renderer and parser registries. Every Kimi patch uses them."""

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

from .backports import Until031


@stands_for("renderers.base:BaseRenderer")
class Renderer(Protocol):
    tokenizer: object


@stands_for("renderers.hf:HfRenderer")
class HfRenderer(Protocol):
    """The renderer that applies a Jinja chat template."""


@stands_for("renderers.params:TokenizeParams")
class TokenizeParams(Protocol):
    max_total_tokens: int | None
    truncate_prompt_tokens: int | None


@stands_for("renderers.params:ChatParams")
class ChatParams(Protocol):
    chat_template_kwargs: dict[str, Any]


class HuggingFaceConfig(Protocol):
    model_type: str


@stands_for("config.model:ModelConfig")
class ModelConfig(Protocol):
    hf_config: HuggingFaceConfig
    hf_text_config: HuggingFaceConfig


@stands_for("config.structured_outputs:StructuredOutputsConfig")
class StructuredOutputsConfig(Protocol):
    backend: str
    reasoning_parser: str
    enable_in_reasoning: bool


@stands_for("engine.arg_utils:EngineArgs")
class EngineArguments(Protocol):
    reasoning_parser: str
    structured_outputs_config: StructuredOutputsConfig


@stands_for("entrypoints.common.cli_args:FrontendArgs")
class Arguments(EngineArguments, Protocol):
    """argparse names the options of `vllm serve` after these fields."""

    tool_call_parser: str | None
    enable_auto_tool_choice: bool
    default_chat_template_kwargs: dict[str, Any] | None
    enable_log_outputs: bool


@stands_for("entrypoints.common.cli_args:FrontendArgs", unless=Until031)
class ArgumentsWithKeepAlive(Protocol):
    sse_keep_alive_interval: int


@stands_for("entrypoints.serve.utils.sse_keep_alive:with_sse_keep_alive", unless=Until031)
def add_keep_alive(generator: Any, interval: float, /) -> Any:
    """Send an SSE comment whenever `generator` has been idle for `interval` seconds."""


@stands_for("engine.protocol:EngineClient")
class EngineClient(Protocol):
    model_config: ModelConfig
    renderer: Renderer


@stands_for("tokenizers.registry:cached_tokenizer_from_config")
def load_tokenizer(model: ModelConfig, /) -> object:
    """Return the tokenizer that the renderer will use, or None if the server has none."""


@stands_for("reasoning.abs_reasoning_parsers:ReasoningParserManager")
class ReasoningRegistry(Protocol):
    def get_reasoning_parser(self, name: str, /) -> type: ...


@stands_for("tool_parsers.abstract_tool_parser:ToolParserManager")
class ToolRegistry(Protocol):
    def get_tool_parser(self, name: str, /) -> type: ...


@stands_for("reasoning.abs_reasoning_parsers:ReasoningParser")
class ReasoningParser(Protocol): ...


@stands_for("tool_parsers.abstract_tool_parser:ToolParser")
class ToolParser(Protocol): ...


@stands_for("parser.abstract_parser:DelegatingParser")
class CombinedParser(Protocol):
    reasoning_parser_cls: type | None
    tool_parser_cls: type | None
