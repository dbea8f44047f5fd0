"""The types and handlers of /v1/chat/completions, /v1/responses and /v1/messages.

The output items and most events of /v1/responses belong to the `openai` package, not to vLLM.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from kpatch.api.hooks.declared import stands_for

from .backports import Until024, Until031, Until035
from .engine import RequestOutput, StructuredOutputs, Tokenizer

_Self = TypeVar("_Self")


def _get_shared_names(name: str) -> tuple[str, ...]:
    return (
        f"entrypoints.generate.base.protocol:{name}",
        f"entrypoints.openai.engine.protocol:{name}",
    )


class Model(Protocol):
    """The members that these types inherit from pydantic."""

    model_extra: dict[str, Any] | None

    def model_copy(self: _Self, *, update: Mapping[str, Any]) -> _Self: ...
    def model_dump(self, *, exclude: set[str], exclude_unset: bool) -> dict[str, Any]: ...


@stands_for(*_get_shared_names("FunctionDefinition"))
class FunctionDefinition(Protocol):
    name: str
    parameters: dict[str, Any] | None


@stands_for(*_get_shared_names("ResponseFormat"))
class ResponseFormat(Protocol):
    type: str


@stands_for(*_get_shared_names("FunctionCall"))
class FunctionCall(Protocol):
    id: str
    name: str
    arguments: str

    def __init__(self, *, id: str, name: str, arguments: str) -> None: ...


@stands_for(*_get_shared_names("ToolCall"))
class ToolCall(Protocol):
    function: FunctionCall

    def __init__(self, *, id: str, function: FunctionCall) -> None: ...


@stands_for(*_get_shared_names("DeltaFunctionCall"))
class DeltaFunctionCall(Protocol):
    def __init__(self, *, name: str, arguments: str) -> None: ...


@stands_for(*_get_shared_names("DeltaToolCall"))
class DeltaToolCall(Protocol):
    def __init__(self, *, id: str, type: str, index: int, function: DeltaFunctionCall) -> None: ...


@stands_for(*_get_shared_names("DeltaMessage"))
class DeltaMessage(Protocol):
    def __init__(self, *, reasoning: str, content: str, tool_calls: list[Any]) -> None: ...


@stands_for(*_get_shared_names("ExtractedToolCallInformation"))
class ExtractedCalls(Protocol):
    def __init__(self, *, tools_called: bool, tool_calls: list[Any], content: str) -> None: ...


# /v1/chat/completions


_CHAT_PROTOCOL = "entrypoints.openai.chat_completion.protocol"


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionToolsParam")
class ChatTool(Protocol):
    function: FunctionDefinition


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionNamedFunction")
class NamedFunction(Protocol):
    name: str


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionNamedToolChoiceParam")
class NamedChoice(Protocol):
    function: NamedFunction


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionRequest")
class ChatRequest(Model, Protocol):
    messages: list[Any]
    tools: list[ChatTool] | None
    tool_choice: str | NamedChoice | None
    parallel_tool_calls: bool | None
    include_reasoning: bool
    logprobs: bool | None
    top_logprobs: int | None
    chat_template_kwargs: dict[str, Any] | None
    response_format: ResponseFormat | None
    structured_outputs: StructuredOutputs | None
    skip_special_tokens: bool
    spaces_between_special_tokens: bool


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionRequest", unless=Until031)
class ChatRequestWithLogprobIds(Protocol):
    logprob_token_ids: list[int] | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatMessage")
class ChatMessage(Model, Protocol):
    reasoning: str | None
    content: str | None
    tool_calls: list[ToolCall]


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponseChoice")
class ChatChoice(Protocol):
    message: ChatMessage
    finish_reason: str | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponseStreamChoice")
class StreamChoice(Protocol):
    finish_reason: str | None


@stands_for(f"{_CHAT_PROTOCOL}:ChatCompletionResponse")
class ChatResponse(Protocol):
    choices: list[ChatChoice]


# /v1/responses


_RESPONSES_PROTOCOL = "entrypoints.openai.responses.protocol"
_REQUEST = f"{_RESPONSES_PROTOCOL}:ResponsesRequest"
_HANDLER = "entrypoints.openai.responses.serving:OpenAIServingResponses"
_CONTEXT = "entrypoints.openai.responses.context:SimpleContext"


@stands_for(_REQUEST)
class ResponsesRequest(Model, Protocol):
    request_id: str
    store: bool | None
    previous_response_id: str | None
    input: Any
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool | None
    text: Any
    structured_outputs: StructuredOutputs | None
    top_logprobs: int | None
    skip_special_tokens: bool


class OutputDetails(Protocol):
    """The token details of a usage object. vLLM has two classes for it; the API fixes the field."""

    reasoning_tokens: int


@stands_for(f"{_RESPONSES_PROTOCOL}:ResponseUsage")
class Usage(Protocol):
    output_tokens_details: OutputDetails


@stands_for(f"{_RESPONSES_PROTOCOL}:ResponsesResponse")
class Response(Model, Protocol):
    id: str
    status: str
    incomplete_details: Any
    output: list[Any]
    usage: Usage


@stands_for(_CONTEXT)
class Context(Protocol):
    last_output: RequestOutput | None
    final_output: RequestOutput


@stands_for(_CONTEXT, unless=Until031)
class ContextWithItems(Protocol):
    streamed_output_items: list[Any] | None


@stands_for(_CONTEXT, unless=Until035)
class ContextWithTimes(Protocol):
    def record_first_content_token(self, metrics: Any, /) -> None: ...


@stands_for(_HANDLER)
class ResponsesHandler(Protocol):
    response_store: dict[str | None, Response]
    msg_store: dict[str, list[Any]]

    def create_error_response(self, error: BaseException | None, /) -> Any: ...
    def _create_response_logprobs(
        self, token_ids: Any, logprobs: Any, tokenizer: Tokenizer, top_logprobs: int | None, /
    ) -> Sequence[Any]: ...


@stands_for("entrypoints.openai.responses.utils:build_response_output_items", unless=Until024)
def build_items(
    reasoning: None, content: None, tool_calls: list[FunctionCall], /, tools: Any
) -> Any:
    """Build output items, resolving the names of namespaced, custom and search tools."""


@stands_for("entrypoints.openai.responses.utils:construct_tool_dicts")
def to_chat_tools(tools: Any, tool_choice: str, /) -> Any:
    """Convert namespaces and custom tools to the plain functions that the prompt lists."""


# /v1/messages, whose handler converts the responses of the chat handler


@stands_for("entrypoints.anthropic.protocol:AnthropicContentBlock")
class ContentBlock(Model, Protocol):
    type: str
    id: str | None
    text: str | None


@stands_for("entrypoints.anthropic.protocol:AnthropicMessagesResponse")
class MessagesResponse(Protocol):
    content: list[ContentBlock]
    stop_reason: str | None
    stop_sequence: str | None
