"""Normalize the JSON body of a Kimi request before vLLM validates it.

Validation rejects some of what agents send, and drops unknown fields, so this cannot happen later.
FastAPI validates the same object that `request.json()` returns here.
"""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter, ValidationError

from ..prompt import thinking
from ..prompt.fields import filter_dicts, get_nested
from ..prompt.scheduling import yield_if_long
from ..request_context import RequestContext, enter_request_context, open_request_context
from ..server_config import get_server_config, is_kimi_parser
from .chat import request as chat_request
from .errors import InvalidRequestError, detect_context_overflow, get_error_message
from .messages import request as messages_request
from .responses import request as responses_request
from .route_middleware import Endpoint, wrap_routes

Body = dict[str, Any]

_BOOLEAN = TypeAdapter(bool)
_TOOL_FIELDS = ("tools", "tool_choice")


def install_middleware(router: APIRouter, api: str | None = None) -> None:
    """Normalize the bodies that `router` receives.

    Those of a route that is not in `_FORMATS_BY_PATH_SUFFIX` are requests of `api`, or are not
    changed if `api` is None.
    """
    wrap_routes(router, partial(_handle_request, _FORMATS_BY_API[api] if api else None))


def _normalize_body(
    request_module: ModuleType, body: Body, request: Request, context: RequestContext
) -> None:
    _coerce_strict_flags(body)
    request_module.normalize_request(body, request, context)
    _set_thinking_arguments(body, context)


def _normalize_derender_body(body: Body, request: Request, context: RequestContext) -> None:
    if isinstance(chat_body := body.get("chat_request"), dict):
        _normalize_body(chat_request, chat_body, request, context)


def _normalize_batch_body(body: Body, request: Request, context: RequestContext) -> None:
    """Normalize each conversation as a chat request that has the other fields of `body`."""
    if not (isinstance(conversations := body.get("messages"), list) and conversations):
        return
    # A batch has no tools, so those that a message declares must not reach the shared fields.
    tool_fields = {key: body.pop(key) for key in _TOOL_FIELDS if key in body}
    chat_bodies = [{**body, "messages": messages} for messages in conversations]
    conversation_options = []
    for chat_body in chat_bodies:
        with enter_request_context(RequestContext(context.options.server)) as chat_context:
            _normalize_body(chat_request, chat_body, request, chat_context)
        conversation_options.append(chat_context.options)
    context.update_options(conversation_options=tuple(conversation_options))
    body.clear()
    body.update({key: value for key, value in chat_bodies[0].items() if key not in _TOOL_FIELDS})
    body.update(tool_fields, messages=[chat_body["messages"] for chat_body in chat_bodies])


class _BodyFormat(NamedTuple):
    normalize_body: Callable[[Body, Request, RequestContext], None]
    build_error_body: Callable[[InvalidRequestError], Body] = InvalidRequestError.to_openai_body


_FORMATS_BY_API = {
    "chat": _BodyFormat(partial(_normalize_body, chat_request)),
    "responses": _BodyFormat(partial(_normalize_body, responses_request)),
    "messages": _BodyFormat(
        partial(_normalize_body, messages_request), InvalidRequestError.to_anthropic_body
    ),
}
_FORMATS_BY_PATH_SUFFIX = {
    "/v1/chat/completions/batch": _BodyFormat(_normalize_batch_body),
    "/v1/chat/completions/derender": _BodyFormat(_normalize_derender_body),
    "/v1/chat/completions/render": _FORMATS_BY_API["chat"],
    "/v1/messages/render": _FORMATS_BY_API["messages"],
    "/v1/responses/render": _FORMATS_BY_API["responses"],
}


def _get_body_format(path: str, default: _BodyFormat | None) -> _BodyFormat | None:
    """Return the format of the route `path`, which may start with the server's --root-path."""
    return _FORMATS_BY_PATH_SUFFIX.get(path[path.rfind("/v1/") :], default)


async def _handle_request(
    default_format: _BodyFormat | None, endpoint: Endpoint, request: Request
) -> Response:
    server = get_server_config(request.app.state)
    body_format = _get_body_format(request.scope["path"], default_format)
    if not (server.mode.model_format and body_format and (body := await _parse_body(request))):
        return await endpoint(request)
    normalize_body, build_error_body = body_format
    request = _ParsedRequest(request, body)
    with open_request_context(server) as context:
        try:
            messages = body.get("messages") or body.get("input")
            await yield_if_long(messages)
            normalize_body(body, request, context)
            await yield_if_long(messages)
            response = await endpoint(request)
        except InvalidRequestError as error:
            return JSONResponse(build_error_body(error), status_code=400)
        except Exception as error:
            if overflow := detect_context_overflow(str(error), body):
                return JSONResponse(build_error_body(overflow), status_code=400)
            raise
    is_error = response.status_code >= 400 and isinstance(response, JSONResponse)
    if is_error and (overflow := detect_context_overflow(get_error_message(response.body), body)):
        # The background task decrements the server's load counter.
        error_body = build_error_body(overflow)
        return JSONResponse(error_body, status_code=400, background=response.background)
    return response


class _ParsedRequest(Request):  # type: ignore[misc]
    """A request whose JSON has been parsed, and may have been changed."""

    def __init__(self, request: Request, parsed: Body) -> None:
        super().__init__(request.scope, request.receive)
        self.body, self._parsed = request.body, parsed

    async def json(self) -> Body:
        return self._parsed


async def _parse_body(request: Request) -> Body | None:
    """Return the parsed body, or None if it is not a JSON object. FastAPI reports that error."""
    text, body = await request.body(), None
    # msgspec is several times faster, but rejects NaN and lone surrogates. vLLM accepts both.
    for parse in (msgspec.json.decode, json.loads):
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            body = parse(text)
            break
    return body if isinstance(body, dict) else None


def _coerce_strict_flags(body: dict[str, Any]) -> None:
    """Convert each `strict`, such as "true" or 0, to a boolean in place.

    Releases that declare the field do the same. It decides whether a grammar applies.
    """
    definitions = [
        get_nested(body, "response_format", "json_schema"),
        get_nested(body, "text", "format"),
    ]
    for tool in filter_dicts(body.get("tools")):
        definitions += [tool, tool.get("function"), *filter_dicts(tool.get("tools"))]
    for definition in filter_dicts(definitions):
        if definition.get("strict") is not None:
            with contextlib.suppress(ValidationError):  # vLLM rejects or ignores it
                definition["strict"] = _BOOLEAN.validate_python(definition["strict"])


def _set_thinking_arguments(body: Body, context: RequestContext) -> None:
    server = context.options.server
    # Another model's reasoning parser would wait for `</think>`, so thinking stays enabled for it.
    if server.parsers.reasoning is None or is_kimi_parser(server.parsers.reasoning):
        thinking.set_thinking_argument(body, server.template_arguments)
    thinking.set_preserve_thinking_argument(body)
    if isinstance(arguments := body.get("chat_template_kwargs"), dict):
        context.update_options(template_arguments=arguments)
