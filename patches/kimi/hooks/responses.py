"""The hooks for /v1/responses."""

from kpatch.api.hooks import (
    Before,
    Decorate,
    Hook,
    Shape,
)

from .targets import (
    CONVERSATIONS,
    REMOVE_WHEN_PARSERS_GET_CONTEXT,
    RENDER_CHAT,
    RESPONSES,
    RESPONSES_REQUEST,
    TOKENIZE_PARAMS,
    TOKENIZER_PARAMETER,
    build_body_hook,
    build_entry_hook,
    build_router_shape,
    build_sampling_hook,
    build_writer_hook,
)

_STREAM_MODULE = "kimi.runtime.serving.responses.stream as kimi_responses_stream"
_RESPONSE_MODULE = "kimi.runtime.serving.responses.response as kimi_responses"
_GENERATOR_PARAMETERS = (
    RESPONSES_REQUEST,
    "sampling_params: SamplingParams",
    "context: ConversationContext",
    TOKENIZER_PARAMETER,
)

PARSER_HOOKS = (
    build_entry_hook("responses"),
    build_writer_hook("responses-deltas", "responses"),
    build_sampling_hook("responses", "entrypoints.openai.responses.protocol:ResponsesRequest"),
    Hook(
        "responses-stream",
        why=(
            "The output items and events of a /v1/responses stream must be built by kpatch, so "
            "that they are the same in every release."
        ),
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_STREAM_MODULE,
        shapes=(
            Shape(
                f"{RESPONSES}._process_simple_streaming_events",
                Decorate("kimi_responses_stream.wrap_stream"),
                takes=(
                    *_GENERATOR_PARAMETERS,
                    "result_generator: AsyncIterator[ConversationContext | None]",
                ),
            ),
        ),
    ),
    Hook(
        "responses-whole",
        why=(
            "The output items of a non-streaming response, and of the last event of a stream, "
            "must be built by kpatch's parser instead of vLLM's."
        ),
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_RESPONSE_MODULE,
        shapes=(
            Shape(
                f"{RESPONSES}.responses_full_generator",
                Decorate("kimi_responses.wrap_response"),
                takes=_GENERATOR_PARAMETERS,
            ),
        ),
    ),
    Hook(
        "responses-last-event",
        why=(
            "A failed stream ends without a final event, and older releases report a truncated "
            "response as completed."
        ),
        remove_when=(
            "vLLM ends a failed stream with `response.failed`, and a truncated one with "
            "`response.incomplete`."
        ),
        runtime=_STREAM_MODULE,
        shapes=(
            Shape(
                f"{RESPONSES}.responses_stream_generator",
                Decorate("kimi_responses_stream.wrap_outer_stream"),
                takes=(RESPONSES_REQUEST,),
            ),
        ),
    ),
    Hook(
        "responses-json",
        why="vLLM's JSON violates the Open Responses schema, and idle streams send no keep-alive.",
        remove_when=(
            "vLLM follows the Open Responses schema, and applies --sse-keep-alive-interval to "
            "/v1/responses."
        ),
        runtime=_RESPONSE_MODULE,
        shapes=(build_router_shape("responses", "kimi_responses.install_middleware(router)"),),
    ),
)
"""The hooks of kimi-parsers."""

REQUEST_HOOKS = (
    build_body_hook("responses", api="responses"),
    Hook(
        "responses-truncation",
        why='With `truncation: "auto"`, vLLM drops tokens even from the instructions and tools.',
        remove_when="vLLM truncates a conversation by dropping complete turns.",
        runtime="kimi.runtime.serving.responses.truncation as kimi_truncation",
        shapes=(
            Shape(
                RENDER_CHAT,
                Decorate("kimi_truncation.truncate_history"),
                takes=(CONVERSATIONS, TOKENIZE_PARAMS),
            ),
        ),
    ),
    Hook(
        "fast-input-validation",
        why="pydantic validates each input item against all of the more than 30 item types.",
        remove_when="vLLM declares the input items as a discriminated union.",
        runtime="kimi.runtime.serving.responses.input_validation as kimi_input_validation",
        speed_only=True,
        shapes=(
            Shape(
                "entrypoints.openai.responses.protocol:ResponsesRequest",
                Before(
                    "instructions: str | None = None",
                    "_validate_kimi_input = kimi_input_validation.create_input_validator()",
                ),
            ),
        ),
    ),
    Hook(
        "earlier-turn",
        why="For a `previous_response_id`, vLLM restores only the text of that response.",
        remove_when="vLLM also restores the reasoning and the tool calls of a previous response.",
        runtime="kimi.runtime.serving.responses.request as kimi_responses_request",
        shapes=(
            Shape(
                "entrypoints.openai.responses.utils:construct_input_messages",
                Decorate("kimi_responses_request.wrap_input_converter"),
                takes=(
                    "request_input: str | list[ResponseInputOutputItem]",
                    "prev_msg: list[ChatCompletionMessageParam] | None",
                    "prev_response_output: list[ResponseOutputItem] | None",
                ),
            ),
        ),
    ),
)
"""The hooks of kimi-requests."""
