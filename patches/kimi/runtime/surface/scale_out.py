"""The render, generate, derender and batch endpoints, which kpatch handles from vLLM 0.35.0."""

from collections.abc import Sequence
from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

from . import apis, engine
from .apis import ChatMessage, Model

_CHAT_PROTOCOL = "entrypoints.openai.chat_completion.protocol"
_PROTOCOL = "entrypoints.scale_out.token_in_token_out.protocol"


# Members that only these endpoints use, of types that other surfaces also declare


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionRequest")
class ChatRequest(apis.ChatRequest, Protocol):
    echo: bool
    min_tokens: int
    include_stop_str_in_output: bool

    def to_sampling_params(
        self, max_tokens: int, default_sampling_params: dict[str, Any], /
    ) -> engine.SamplingParams: ...


@stands_for("sampling_params:SamplingParams")
class SamplingParams(engine.SamplingParams, Protocol):
    extra_args: dict[str, Any] | None


@stands_for("outputs:CompletionOutput")
class ChoiceOutput(engine.ChoiceOutput, Protocol):
    def __init__(
        self,
        *,
        index: int,
        text: str,
        token_ids: list[int],
        cumulative_logprob: None,
        logprobs: None,
        finish_reason: str | None,
        stop_reason: int | str | None,
    ) -> None: ...


@stands_for("v1.engine:EngineCoreRequest")
class EngineRequest(Protocol):
    def __init__(
        self,
        *,
        request_id: str,
        prompt_token_ids: list[int],
        sampling_params: engine.SamplingParams,
        mm_features: None,
        pooling_params: None,
        arrival_time: float,
        lora_request: None,
        cache_salt: None,
        data_parallel_rank: None,
    ) -> None: ...


@stands_for("v1.engine.detokenizer:IncrementalDetokenizer")
class Detokenizer(Protocol):
    @classmethod
    def from_new_request(cls, tokenizer: engine.Tokenizer, request: Any, /) -> "Detokenizer": ...
    def update(self, new_token_ids: list[int], stop_terminated: bool, /) -> str | None: ...
    def get_next_output_text(self, finished: bool, delta: bool) -> str: ...


@stands_for("renderers.base:BaseRenderer")
class Renderer(Protocol):
    def get_tokenizer(self) -> engine.Tokenizer: ...


@stands_for("entrypoints.serve.engine.protocol:ErrorInfo")
class ErrorInfo(Protocol):
    message: str


@stands_for("entrypoints.serve.engine.protocol:ErrorResponse")
class ErrorResponse(Protocol):
    error: ErrorInfo


@stands_for("entrypoints.serve.engine.protocol:CompletionTokenUsageInfo")
class UsageDetails(Protocol):
    reasoning_tokens: int


@stands_for("entrypoints.serve.engine.protocol:UsageInfo")
class Usage(Protocol):
    completion_tokens_details: UsageDetails | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponseChoice")
class ChatChoice(apis.ChatChoice, Protocol):
    stop_reason: int | str | None
    token_ids: list[int] | None
    logprobs: Any


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponse")
class ChatResponse(Protocol):
    choices: list[ChatChoice]
    usage: Usage


@stands_for("entrypoints.generate.base.protocol:DeltaMessage")
class DeltaMessage(Model, Protocol):
    role: str | None
    content: str | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponseStreamChoice")
class StreamChoice(apis.StreamChoice, Protocol):
    delta: DeltaMessage
    stop_reason: int | str | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionStreamResponse")
class ChatChunk(Protocol):
    choices: list[StreamChoice]
    usage: Usage | None


# /v1/chat/completions/batch


@stands_for(f"{_CHAT_PROTOCOL}:BatchChatCompletionRequest")
class BatchRequest(Model, Protocol):
    messages: list[list[Any]]


# /v1/chat/completions/render and /inference/v1/generate


@stands_for("renderers.online_renderer:OnlineRenderer")
class OnlineRenderer(Protocol):
    renderer: Renderer

    async def render_chat(self, request: ChatRequest, /, *, skip_mm_cache: bool) -> Any: ...


@stands_for("entrypoints.scale_out.render.serving:ServingRender")
class RenderHandler(Protocol):
    online_renderer: OnlineRenderer


@stands_for(f"{_PROTOCOL}:ParseContext")
class ParseContext(Protocol):
    chat_template_kwargs: dict[str, Any]
    history_tool_call_cnt: int


@stands_for(f"{_PROTOCOL}:GenerateRequest")
class GenerateRequest(Protocol):
    token_ids: list[int]
    sampling_params: SamplingParams
    output_mode: str
    parse_context: ParseContext | None


@stands_for(f"{_PROTOCOL}:GenerateDerenderChoice")
class ParsedChoice(Protocol):
    message: ChatMessage


@stands_for(f"{_PROTOCOL}:GenerateDerenderResponse")
class ParsedResponse(Protocol):
    choices: list[ParsedChoice]


@stands_for("entrypoints.openai.chat_completion.stream_processor:ChatStreamProcessor")
class StreamProcessor(Protocol):
    request: ChatRequest
    parser: object


# /v1/chat/completions/derender


@stands_for("renderers.online_derenderer:OnlineDerenderer")
class Derenderer(Protocol):
    """Each `_async` attribute runs the bound method of the same name in a thread."""

    renderer: Renderer
    parser: type | None
    _derender_chat: Any
    _derender_chat_async: Any
    _derender_chat_stream_parsed: Any
    _derender_chat_stream_parsed_async: Any
    _derender_text_choices: Any
    _derender_text_choices_async: Any

    def _drop_stop_token(
        self,
        token_ids: list[int],
        finish_reason: str | None,
        stop_reason: int | str | None,
        request: ChatRequest,
        /,
    ) -> tuple[list[int], int | str | None]: ...


@stands_for("entrypoints.scale_out.token_in_token_out.serving:ServingTokens")
class GenerateHandler(Protocol):
    online_derenderer: Derenderer

    def create_error_response(self, message: str, /) -> Any: ...


@stands_for("entrypoints.scale_out.derender.serving:ServingDerender")
class DerenderHandler(Protocol):
    online_derenderer: Derenderer


@stands_for(f"{_PROTOCOL}:GenerateTokensChoice")
class TokensChoice(Model, Protocol):
    index: int
    token_ids: list[int] | None
    finish_reason: str | None
    stop_reason: int | str | None


@stands_for(f"{_PROTOCOL}:GenerateTokensResponse")
class TokensResponse(Model, Protocol):
    request_id: str
    prompt_token_ids: list[int] | None
    choices: Sequence[TokensChoice]


@stands_for(f"{_PROTOCOL}:GenerateTokensStreamChoice")
class TokensStreamChoice(Protocol):
    index: int
    token_ids: list[int] | None
    finish_reason: str | None
    stop_reason: int | str | None


@stands_for(f"{_PROTOCOL}:GenerateTokensStreamResponse")
class TokensChunk(Protocol):
    request_id: str
    choices: Sequence[TokensStreamChoice]


@stands_for(f"{_PROTOCOL}:DerenderStreamState")
class DerenderState(Model, Protocol):
    """The state that the client sends back with each chunk of a choice."""

    output_token_ids: list[int]
    output_chunk_lens: list[int]
    tools_streamed: bool
    last_tool_call_ids: list[str]
