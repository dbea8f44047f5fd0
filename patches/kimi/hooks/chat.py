"""The hooks for /v1/chat/completions."""

from kpatch.api.hooks import (
    After,
    Before,
    Decorate,
    Hook,
    Shape,
    Wrap,
)

from .targets import (
    CHAT,
    CHAT_REQUEST,
    REMOVE_WHEN_PARSERS_GET_CONTEXT,
    TOKENIZER_PARAMETER,
    UNTIL_0_23,
    UNTIL_0_29,
    UNTIL_0_31,
    UNTIL_0_34,
    build_body_hook,
    build_entry_hook,
    build_sampling_hook,
    build_writer_hook,
)

_STREAM_MODULE = "kimi.runtime.serving.chat.stream as kimi_chat_stream"
_RESPONSE_MODULE = "kimi.runtime.serving.chat.response as kimi_chat"

_FINISH_CHOICE = "finish_reason_sent[i] = True"
_GENERATOR_PARAMETERS = (
    CHAT_REQUEST,
    "result_generator: AsyncIterator[RequestOutput]",
    "conversation: list[ConversationMessage]",
    TOKENIZER_PARAMETER,
)
_RAW_STREAM_GENERATOR = f"{CHAT}.chat_completion_stream_generator_raw"
_STREAM_GENERATOR = f"{CHAT}.chat_completion_stream_generator"
_ASSIGN_DELTA = "delta_message = kimi_chat_stream.get_delta(output, delta_message)"
# Assign the delta early, because the generator uses it to record the time of the first content.
_ASSIGN_DELTA_AFTER_STEP = After(
    "delta_message, finish_reason = processor.step(...)", _ASSIGN_DELTA
)
_ASSIGN_DELTA_BEFORE_USE = Before("if delta_message is None: ...", _ASSIGN_DELTA)
_RESTORE_FINISH_REASON = After(
    _FINISH_CHOICE,
    """
    kimi_chat_stream.restore_finish_reason(
        request, choice_data, output, previous_texts[i]
    )
    """,
)
_WRAP_COUNTED_IDS = Wrap(
    "tuple(generated_token_ids[i])",
    """
    kimi_chat_stream.get_ids_to_count(
        parser, generated_token_ids[i]
    )
    """,
)

PARSER_HOOKS = (
    build_entry_hook("chat"),
    build_sampling_hook(
        "chat", "entrypoints.openai.chat_completion.protocol:ChatCompletionRequest"
    ),
    build_writer_hook("repeated-chunks", "chat"),
    Hook(
        "invocation-counter",
        why="vLLM's tool parser metric imports two modules and looks up its labels for each delta.",
        remove_when="vLLM looks up the labels of that metric once per stream.",
        runtime="kimi.runtime.serving.parser_metrics as kimi_parser_metrics",
        speed_only=True,
        shapes=(
            Shape(
                "parser.metrics:record_tool_parser_invocation",
                Wrap(
                    "_tool_call_parser_invocations.labels(...)",
                    "kimi_parser_metrics.capture_counter({})",
                ),
            ),
            Shape(CHAT, UNTIL_0_23),
        ),
    ),
    Hook(
        "stats-copy",
        why="vLLM copies a request's statistics for each output, through the pickle protocol.",
        remove_when="vLLM copies those statistics directly, or not at all.",
        runtime="kimi.runtime.serving.request_stats as kimi_request_stats",
        speed_only=True,
        shapes=(
            Shape(
                "v1.engine.output_processor:RequestState._new_request_output",
                Wrap("copy.copy(self.stats)", "kimi_request_stats.copy_stats(self.stats)"),
            ),
            Shape(CHAT, UNTIL_0_34),
            Shape(CHAT, UNTIL_0_31),
        ),
    ),
    Hook(
        "chat-stream",
        why=(
            "vLLM's chat stream must run without its parsers, and send the deltas of kpatch's "
            "parser."
        ),
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_STREAM_MODULE,
        shapes=tuple(
            Shape(
                generator,
                Decorate("kimi_chat_stream.wrap_stream"),
                delta_edit,
                _RESTORE_FINISH_REASON,
                takes=_GENERATOR_PARAMETERS,
            )
            for generator in (_RAW_STREAM_GENERATOR, _STREAM_GENERATOR)
            for delta_edit in (_ASSIGN_DELTA_AFTER_STEP, _ASSIGN_DELTA_BEFORE_USE)
        ),
    ),
    Hook(
        "running-usage",
        why="With continuous usage statistics, vLLM copies all output token ids at every step.",
        remove_when="vLLM counts reasoning tokens incrementally.",
        runtime=_STREAM_MODULE,
        speed_only=True,
        shapes=(
            Shape(_RAW_STREAM_GENERATOR, _WRAP_COUNTED_IDS),
            Shape(_STREAM_GENERATOR, _WRAP_COUNTED_IDS),
            Shape(CHAT, UNTIL_0_29),
        ),
    ),
    Hook(
        "chat-whole",
        why="A non-streaming chat response must be built by kpatch's parser instead of vLLM's.",
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_RESPONSE_MODULE,
        shapes=(
            Shape(
                f"{CHAT}.chat_completion_full_generator",
                Decorate("kimi_chat.wrap_response"),
                Before(
                    "if request.echo: ...",
                    "kimi_chat.fill_choices(request, choices, final_res.outputs)",
                ),
                takes=_GENERATOR_PARAMETERS,
            ),
        ),
    ),
)
"""The hooks of kimi-parsers."""

REQUEST_HOOKS = (
    build_body_hook("chat", api="chat"),
    build_body_hook("tokenize", api="chat"),  # /tokenize must return the prompt's token ids
)
"""The hooks of kimi-requests."""
