"""The hooks for /v1/messages."""

from kpatch.api.hooks import (
    Decorate,
    Hook,
    Shape,
)

from .targets import (
    MESSAGES,
    REMOVE_WITH_PATCH,
    build_body_hook,
    build_router_shape,
    build_writer_hook,
)

_RESPONSE_MODULE = "kimi.runtime.serving.messages.response as kimi_messages"

PARSER_HOOKS = (
    build_writer_hook("messages-deltas", "messages"),
    Hook(
        "messages-keep-alive",
        why="Proxies close idle streams, and --sse-keep-alive-interval applies only to chat.",
        remove_when="vLLM applies --sse-keep-alive-interval to /v1/messages.",
        runtime=_RESPONSE_MODULE,
        shapes=(build_router_shape("messages", "kimi_messages.install_middleware(router)"),),
    ),
    Hook(
        "messages-entry",
        why=(
            "/v1/messages is converted from a chat stream, which cannot report a truncated tool "
            "call, and which looks complete when it is aborted."
        ),
        remove_when=REMOVE_WITH_PATCH,
        runtime=_RESPONSE_MODULE,
        shapes=(Shape(f"{MESSAGES}.create_messages", Decorate("kimi_messages.wrap_handler")),),
    ),
    Hook(
        "messages-whole",
        why=(
            "vLLM's conversion of a non-streaming response fails on tool call arguments that are "
            "not JSON, and moves all text before the tool calls."
        ),
        remove_when=REMOVE_WITH_PATCH,
        runtime=_RESPONSE_MODULE,
        shapes=(
            Shape(
                f"{MESSAGES}.messages_full_converter",
                Decorate("kimi_messages.wrap_response"),
                takes=("generator: ChatCompletionResponse",),
            ),
        ),
    ),
)
"""The hooks of kimi-parsers."""

REQUEST_HOOKS = (build_body_hook("messages", api="messages"),)
"""The hooks of kimi-requests."""
