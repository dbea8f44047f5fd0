"""The entry point of the /v1/responses handler, its middleware, and the response object."""

import copy
import functools
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from kpatch.api.hooks.declared import Call, around, is_a

from ...request_context import RequestContext, StreamState, open_request_context
from ...server_config import OutputParser, get_server_config
from ...surface import apis
from ..handler_hooks import call_handler, get_adapter_context, remove_parsers
from ..protocol import edit_sse_event
from ..route_middleware import Endpoint, add_keep_alive_comments, wrap_routes
from . import open_responses
from .adapter import ResponsesAdapter, mark_response_failed

_FINAL_EVENTS = tuple(f"event: response.{end}\n" for end in ("completed", "incomplete", "failed"))


@around
async def wrap_handler(create: Call) -> Any:
    """Decorate `create_responses`."""
    request: apis.ResponsesRequest = create["request"]
    text_config = request.text and request.text.model_dump(mode="json", by_alias=True)
    response = await call_handler(create)
    if context := RequestContext.from_request(request):
        context.stream_state.is_stored = bool(request.store)
        context.stream_state.text_config = text_config
    return response


@around
async def wrap_response(build: Call) -> Any:
    """Decorate the builder of the response object, which also builds a stream's last event."""
    handler: apis.ResponsesHandler = build["self"]
    request: apis.ResponsesRequest = build["request"]
    context = get_adapter_context(handler, request, api="responses")
    if not (context and is_a(build["context"], apis.Context)):
        return await build()
    handler_copy = copy.copy(handler)
    remove_parsers(vars(handler_copy))
    remove_parsers(vars(build["context"]))
    try:
        response = await build(self=handler_copy)
        if is_a(response, apis.Response):  # not an error; the store holds this same object
            ResponsesAdapter(context, build).complete_response(response)
    except Exception as error:
        if stored_response := handler.response_store.get(request.request_id):
            stored_response.output = []
            mark_response_failed(stored_response, error, handler)
        raise
    return response


def install_middleware(router: APIRouter) -> None:
    """Make the JSON of `router` follow Open Responses, and add keep-alive comments to streams."""
    wrap_routes(router, _handle_request)


async def _handle_request(endpoint: Endpoint, request: Request) -> Response:
    server = get_server_config(request.app.state)
    if server.mode.output_parser is OutputParser.VLLM:
        return await endpoint(request)
    with open_request_context(server) as context:
        response = await endpoint(request)
    state = context.stream_state
    if isinstance(response, StreamingResponse):
        events = _normalize_events(response.body_iterator, state)
        response.body_iterator = add_keep_alive_comments(events, server)
    elif isinstance(response, JSONResponse) and "output" in (
        body := json.loads(response.body) or {}
    ):
        # Keep the response object: its background task decrements the server's load counter.
        response.body = response.render(open_responses.normalize_response(body, state))
        response.headers["content-length"] = str(len(response.body))
    return response


async def _normalize_events(events: AsyncIterator[str], state: StreamState) -> AsyncIterator[str]:
    normalize_event = functools.partial(open_responses.normalize_event, state=state)
    async for text in events:
        is_plain = text.endswith(".delta", 0, text.find("\n")) or not text.startswith("event: ")
        yield text if is_plain else edit_sse_event(text, normalize_event)
        if text.startswith(_FINAL_EVENTS):
            return  # vLLM's replay of a background stream knows only some, and would wait forever
