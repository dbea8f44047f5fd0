"""The per-request data of the Kimi patches: frozen options, and the state of the response.

The first hook that a request reaches opens its `RequestContext`. While vLLM prepares the request,
inner hooks find it with `RequestContext.get_current()`. A stream outlives that call, so the context
is also attached to vLLM's request object.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

from kpatch.api.hooks.declared import AttachedAttribute

from .parsing.parts import ParserDelta, StartState
from .server_config import ServerConfig, get_server_config
from .surface.server import ChatParams

# "answer": a grammar constrains all content. "tags": only the text between structural tags.
OutputConstraint = Literal["answer", "tags", "none"]


@dataclass(frozen=True)
class RequestOptions:
    """The options of the server and the client. An adapter reads them once, when it starts."""

    server: ServerConfig
    api: Literal["chat", "responses", "messages"] = "chat"
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The `chat_template_kwargs` in the request body. Older releases keep them only in chat."""
    has_text_arguments: bool = True
    """Whether the API sends the arguments of past calls as text. /v1/messages sends objects."""
    continues_last_message: bool = False
    """Whether the request uses its API's own way to continue the last message."""
    output_constraint: OutputConstraint | None = None
    """The client's constraint, recorded before the server adds a grammar for tools."""
    extra_tool_tag: str = ""
    """The structural tag for the tools, if a response format occupies `structured_outputs`."""
    may_flush_reasoning: bool = False
    """Whether length-flush may repeat truncated reasoning as content."""
    restores_call_ids: bool = False
    """Whether the call ids that a client sends back are converted to Kimi's format again."""
    top_level_tool_count: int | None = None
    """The number of tools at the top of the prompt, if messages declare the other tools."""
    conversation_options: tuple["RequestOptions", ...] = ()
    """The options of each conversation, if the request is a batch."""


class ChoiceEnd(NamedTuple):
    """Why a choice ended. Only the kind "calls" asks the client to run tools."""

    kind: Literal["turn", "calls", "stop-string", "limit", "failed"]
    stop_string: str | None = None
    error_message: str = ""
    """The message for the client, if the kind is "failed"."""
    has_incomplete_json: bool = False
    """Whether the arguments of one of the calls are incomplete JSON."""


@dataclass
class StreamState:
    """The state of a response, streaming or not. Only one API adapter writes it.

    That is the Responses adapter for /v1/responses, and the chat adapter otherwise. The Messages
    adapter converts a chat response, and only reads the state.
    """

    start_state: StartState = "content"
    """The parser state at the end of the prompt."""
    choice_ends: list[ChoiceEnd] = field(default_factory=list)
    choice_parts: list[list[ParserDelta]] = field(default_factory=list)
    """The parts of each non-streaming choice. A chat message does not keep their order."""
    streamed_items: list[Any] | None = None
    """The output items of a /v1/responses stream, which its last event repeats."""
    sequence_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """The numbers of the /v1/responses events after the first."""
    is_stored: bool = True
    """Whether /v1/responses stores the response. vLLM decides that inside its handler."""
    text_config: dict[str, Any] | None = None
    """The `text` of a /v1/responses request, which vLLM clears when it adds a tool grammar."""


class RequestContext:
    """Holds the `RequestOptions` and the `StreamState` of one request."""

    def __init__(self, server: ServerConfig) -> None:
        self._options = RequestOptions(server)
        self.stream_state = StreamState()

    @classmethod
    def from_options(cls, options: RequestOptions) -> "RequestContext":
        context = cls(options.server)
        context._options = options
        return context

    @property
    def options(self) -> RequestOptions:
        return self._options

    def update_options(self, **changes: Any) -> None:
        """Replace the options with a changed copy. Call this only before generation starts."""
        self._options = replace(self._options, **changes)

    @staticmethod
    def get_current() -> "RequestContext | None":
        return _CURRENT_CONTEXT.get()

    @staticmethod
    def from_request(request: object) -> "RequestContext | None":
        return _ATTACHED_CONTEXT.get(request, None)

    def attach_to(self, request: object) -> "RequestContext":
        _ATTACHED_CONTEXT.set(request, self)
        return self

    def __deepcopy__(self, _: object) -> "RequestContext":
        """Return the same context, because a copy of a request is still that request."""
        return self


_CURRENT_CONTEXT = ContextVar[RequestContext | None]("kpatch_request_context", default=None)
_ATTACHED_CONTEXT = AttachedAttribute[RequestContext]("request_context")


def open_request_context(server: ServerConfig) -> contextlib.AbstractContextManager[RequestContext]:
    """Enter the context that an outer hook has opened, or else a new one."""
    return enter_request_context(_CURRENT_CONTEXT.get() or RequestContext(server))


@contextlib.contextmanager
def enter_request_context(context: RequestContext) -> Iterator[RequestContext]:
    """Make `context` the current context, and yield it."""
    token = _CURRENT_CONTEXT.set(context)
    try:
        yield context
    finally:
        _CURRENT_CONTEXT.reset(token)


def get_current_options() -> RequestOptions | None:
    """Return the options of the request that vLLM is preparing, or None outside a handler."""
    context = _CURRENT_CONTEXT.get()
    return context.options if context else None


def get_current_server_config(renderer: object) -> ServerConfig:
    """Return the current request's server config, or else that of `renderer`.

    In a program that has no server arguments, only the request's config includes the parsers.
    """
    options = get_current_options()
    return options.server if options else get_server_config(renderer)


def allow_reasoning_flush() -> None:
    """Let the current request return truncated reasoning as content, for length-flush.

    `build_parser_options` lists the requests for which this has no effect.
    """
    if context := _CURRENT_CONTEXT.get():
        context.update_options(may_flush_reasoning=True)


def replace_template_arguments(params: ChatParams, **changes: object) -> ChatParams:
    """Return a copy of `params` with `changes` merged into its `chat_template_kwargs`."""
    arguments = {**params.chat_template_kwargs, **changes}
    return cast(ChatParams, replace(cast(Any, params), chat_template_kwargs=arguments))
