"""The entry point of the /v1/messages handler, its middleware, and non-streaming responses."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from kpatch.api.hooks.declared import Call, around

from ...parsing.parts import ParserDelta
from ...request_context import RequestContext, StreamState, open_request_context
from ...server_config import OutputParser, get_server_config
from ...surface.apis import ChatResponse, ContentBlock, MessagesResponse
from ..choice_parser import create_generation_error
from ..route_middleware import Endpoint, add_keep_alive_comments, wrap_routes
from . import stream
from .tool_use import build_tool_input, build_tool_use_id

_BLOCK_TYPES = {"reasoning": "thinking", "content": "text", "call": "tool_use"}


@around
async def wrap_handler(create: Call) -> Any:
    """Decorate `create_messages`. It calls the chat handler, which writes the `StreamState`."""
    server = get_server_config(create["self"])
    if server.mode.output_parser is OutputParser.VLLM:
        return await create()
    with open_request_context(server) as context:
        context.update_options(api="messages")
        response = await create()
    if isinstance(response, AsyncIterator):
        return stream.wrap_stream(response, context)
    if message := stream.get_engine_error(context.stream_state):
        raise create_generation_error(message)
    return response


@around
def wrap_response(convert: Call) -> Any:
    """Decorate the converter of a chat response, which fails on arguments that are not JSON."""
    if (context := RequestContext.get_current()) is None:
        return convert()
    options, state = context.options, context.stream_state
    if options.server.mode.parses_tool_calls:
        _normalize_arguments(convert["generator"], state)
    response: MessagesResponse = convert()
    if state.choice_parts and state.choice_parts[0]:
        response.content = list(_order_blocks(response.content, state.choice_parts[0]))
    for block in response.content:
        if block.id:
            block.id = build_tool_use_id(block.id, options)
    if stop_fields := stream.build_stop_fields(state):
        response.stop_reason = stop_fields["stop_reason"]
        response.stop_sequence = stop_fields["stop_sequence"]
    return response


def install_middleware(router: APIRouter) -> None:
    """Add keep-alive comments to the streams of `router`."""
    wrap_routes(router, _handle_request)


async def _handle_request(endpoint: Endpoint, request: Request) -> Response:
    response, server = await endpoint(request), get_server_config(request.app.state)
    is_stream = isinstance(response, StreamingResponse)
    if is_stream and server.mode.output_parser is not OutputParser.VLLM:
        response.body_iterator = add_keep_alive_comments(response.body_iterator, server)
    return response


def _normalize_arguments(response: ChatResponse, state: StreamState) -> None:
    """Replace the arguments of each call in `response` with a JSON object."""
    choice = response.choices[0]
    is_truncated = choice.finish_reason not in ("stop", "tool_calls")
    if state.choice_ends:
        is_truncated = stream.build_stop_fields(state).get("stop_reason") != "tool_use"
    for call in choice.message.tool_calls:
        tool_input = build_tool_input(call.function.arguments, may_be_truncated=is_truncated)
        call.function.arguments = json.dumps(tool_input)


def _order_blocks(blocks: list[ContentBlock], deltas: list[ParserDelta]) -> Iterator[ContentBlock]:
    """Yield one block for each of `parts`. vLLM's converter puts all text before the calls."""
    blocks_by_kind = {
        kind: [block for block in blocks if block.type == block_type]
        for kind, block_type in _BLOCK_TYPES.items()
    }
    for delta in deltas:
        block = blocks_by_kind[delta.kind][delta.index]
        yield block.model_copy(update={"text": delta.text}) if delta.kind == "content" else block
