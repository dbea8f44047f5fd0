"""/v1/chat/completions/batch, in which each conversation is a chat request with its own context."""

from typing import Any

from kpatch.api.hooks.declared import AttachedAttribute, Call, around, is_a

from ...request_context import (
    RequestContext,
    RequestOptions,
    enter_request_context,
    get_current_options,
)
from ...server_config import OutputParser, get_server_config
from ...surface.apis import ChatMessage
from ...surface.engine import ChoiceOutput
from ...surface.scale_out import BatchRequest, ChatRequest, ChatResponse, ErrorResponse
from ..handler_hooks import attach_request_context, get_adapter_context
from . import response
from .generator import PARSED_PARTS, ChatAdapter, Results

_CHAT_REQUESTS = AttachedAttribute[list[ChatRequest]]("chat_requests")


@around
async def wrap_renderer(render: Call) -> Any:
    """Decorate `render_batch_chat_request`, to call it once for each conversation."""
    server = get_server_config(render["self"])
    if server.mode.model_format is None and server.mode.output_parser is OutputParser.VLLM:
        return await render()
    request: BatchRequest = render["request"]
    batch_options = get_current_options() or RequestOptions(server)
    all_options = batch_options.conversation_options or [batch_options] * len(request.messages)
    results = []
    for messages, options in zip(request.messages, all_options, strict=True):
        with enter_request_context(RequestContext.from_options(options)):
            result = await render(request=request.model_copy(update={"messages": [messages]}))
        if is_a(result, ErrorResponse):
            return result
        results.append(result)
    chat_requests, conversations, prompts = (
        [value for (value,) in column] for column in zip(*results, strict=True)
    )
    # Without kimi-parsers, `attach_context` is not called, and vLLM parses the output.
    has_context = RequestContext.from_request(chat_requests[0]) is not None
    if has_context and server.mode.output_parser is OutputParser.KPATCH:
        _CHAT_REQUESTS.set(request, chat_requests)
    return chat_requests, conversations, prompts


def attach_context(request: ChatRequest) -> ChatRequest:
    """Attach the context of the current conversation to its `request`, and return the request."""
    context = RequestContext.get_current()
    if context and context.options.server.mode.output_parser is not OutputParser.VLLM:
        attach_request_context(context, request)
    return request


@around
async def wrap_response(generate: Call) -> Any:
    """Decorate the builder of the response, to run it without parsers. It calls `fill_message`."""
    if (chat_requests := _CHAT_REQUESTS.get(generate["request"], None)) is None:
        return await generate()
    reasoning_token_count = 0

    async def parse_results(request: ChatRequest, conversation: Any, results: Results) -> Results:
        nonlocal reasoning_token_count
        context = get_adapter_context(generate["self"], request)
        assert context is not None
        adapter = ChatAdapter.from_request(context, request, generate["tokenizer"], conversation)
        async for result in response.parse_last_result(adapter, results):
            for output in result.outputs:
                reasoning_token_count += adapter.count_reasoning_tokens(output.token_ids)
            yield result

    generators = map(
        parse_results, chat_requests, generate["all_conversations"], generate["generators"]
    )
    batch_response = await generate(generators=list(generators), parser_cls=None)
    if is_a(batch_response, ChatResponse):
        if details := batch_response.usage.completion_tokens_details:
            details.reasoning_tokens = reasoning_token_count
        for choice, request in zip(batch_response.choices, chat_requests, strict=True):
            if not request.include_reasoning:  # as in chat: both fields contain the reasoning
                choice.logprobs = choice.token_ids = None
    return batch_response


def fill_message(message: ChatMessage, output: ChoiceOutput) -> None:
    """Put the parts that were parsed from `output` into `message`, if kpatch parsed it."""
    if (parts := PARSED_PARTS.get(output, None)) is not None:
        response.fill_message(message, parts)
