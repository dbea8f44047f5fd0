"""Streaming /v1/responses responses: the events of the output items, and the final event."""

import logging
from collections.abc import AsyncIterator
from typing import Any

from kpatch.api.hooks.declared import Call, around

from ...request_context import RequestContext, StreamState
from ...surface.apis import ResponsesHandler, ResponsesRequest
from ..handler_hooks import get_adapter_context
from .adapter import ResponsesAdapter, StreamFailedError, mark_response_failed

logger = logging.getLogger(__name__)


@around
def wrap_stream(generate: Call) -> Any:
    """Decorate the generator of the events between the first and the last event of a stream."""
    if context := get_adapter_context(generate["self"], generate["request"], api="responses"):
        return ResponsesAdapter(context, generate).generate_events(generate["result_generator"])
    return generate()


@around
def wrap_outer_stream(generate: Call) -> Any:
    """Decorate the generator of all events: number them, and report the status in the last one."""
    handler, request = generate["self"], generate["request"]
    context = get_adapter_context(handler, request) or RequestContext.from_request(request)
    if context is None:
        return generate()
    return _finalize_events(generate(), handler, request, context.stream_state)


async def _finalize_events(
    events: AsyncIterator[Any],
    handler: ResponsesHandler,
    request: ResponsesRequest,
    state: StreamState,
) -> AsyncIterator[Any]:
    first_event, sequence_numbers = await anext(events), state.sequence_numbers
    yield first_event
    try:
        async for event in events:
            if event.type == "response.completed" and event.response.status == "incomplete":
                event = event.model_copy(update={"type": "response.incomplete"})
            event.sequence_number = next(sequence_numbers)
            yield event
    except Exception as error:
        original_error = error.__cause__ if isinstance(error, StreamFailedError) else error
        logger.error("Response %r failed.", request.request_id, exc_info=original_error)
        response = first_event.response.model_copy(update={"output": state.streamed_items or []})
        mark_response_failed(response, original_error, handler)
        if request.store:
            handler.response_store[response.id] = response
        fields = {"response": response, "sequence_number": next(sequence_numbers)}
        yield first_event.model_copy(update={"type": "response.failed", **fields})
