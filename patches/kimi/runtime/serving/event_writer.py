"""Send an event to the client from the innermost generator of a stream.

Between the parser and the socket, an event passes up to seven generators, which build and serialize
pydantic models. An adapter bypasses them for a plain delta, which only adds text to the current
part. This keeps the events in order: a generator resumes only after its last event has been sent.
The ASGI middleware still receives every event.
"""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ..server_config import OutputParser, get_server_config
from .route_middleware import Endpoint, wrap_routes

_Send = Callable[[dict[str, Any]], Awaitable[None]]


class EventWriter:
    """Writes to the body of one streaming HTTP response."""

    def __init__(self, send: _Send, keep_alive_seconds: float) -> None:
        self.last_event = b""
        """The last event that came through vLLM's generators."""
        self._send = send
        self._max_bypass_seconds = keep_alive_seconds / 2
        self._bypass_deadline = 0.0

    def may_bypass(self) -> bool:
        """Return False if the next event must reset the keep-alive timer, which is a generator."""
        return not self._max_bypass_seconds or time.monotonic() < self._bypass_deadline

    def write_event(self, text: str) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    def forward_message(self, message: dict[str, Any]) -> Awaitable[None]:
        """Send an ASGI message of the response itself."""
        self.last_event = message.get("body", b"")
        self._bypass_deadline = time.monotonic() + self._max_bypass_seconds
        return self._send(message)


_CURRENT_WRITER = ContextVar[EventWriter | None]("kpatch_event_writer", default=None)


def get_event_writer() -> EventWriter | None:
    """Return the writer of the response that iterates the caller. A background task has none."""
    return _CURRENT_WRITER.get()


def install_middleware(router: APIRouter) -> None:
    """Give each streaming response of `router` an `EventWriter`."""
    wrap_routes(router, _handle_request)


async def _handle_request(endpoint: Endpoint, request: Request) -> Response:
    response, server = await endpoint(request), get_server_config(request.app.state)
    if isinstance(response, StreamingResponse) and server.mode.output_parser is OutputParser.KPATCH:
        response.stream_response = partial(
            _stream_response, response.stream_response, server.keep_alive_seconds
        )
    return response


async def _stream_response(
    stream_response: Callable[[_Send], Awaitable[None]], keep_alive_seconds: float, send: _Send
) -> None:
    writer = EventWriter(send, keep_alive_seconds)
    token = _CURRENT_WRITER.set(writer)
    try:
        await stream_response(writer.forward_message)
    finally:
        _CURRENT_WRITER.reset(token)
