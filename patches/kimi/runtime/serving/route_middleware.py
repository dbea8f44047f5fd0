"""Add middleware to all endpoints of one of vLLM's routers, independently of their names."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from kpatch.api.hooks.declared import real

from ..server_config import ServerConfig
from ..surface.server import add_keep_alive

Endpoint = Callable[[Request], Awaitable[Response]]
Middleware = Callable[[Endpoint, Request], Awaitable[Response]]


def wrap_routes(router: APIRouter, middleware: Middleware) -> None:
    """Apply `middleware` to each route that is added to `router`, which must have none yet."""

    class Route(router.route_class):  # type: ignore[misc]
        def get_route_handler(self) -> Endpoint:
            return partial(middleware, super().get_route_handler())

    router.route_class = Route


def add_keep_alive_comments(events: AsyncIterator[str], server: ServerConfig) -> Any:
    """Apply --sse-keep-alive-interval to `events`. vLLM applies it only to chat streams."""
    seconds = server.keep_alive_seconds
    return real(add_keep_alive)(events, seconds) if seconds else events
