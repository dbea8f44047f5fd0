"""The hooks for the render, generate, derender and batch endpoints.

They need the code of vLLM 0.35.0. On older releases none of them makes an edit, because the three
steps of a disaggregated request must agree on its options.
"""

from dataclasses import replace

from kpatch.api.hooks import After, Before, Decorate, Has, Hook, Shape, Wrap

from .grammar import build_limits_hook
from .targets import (
    CHAT,
    CHAT_REQUEST,
    REMOVE_WHEN_PARSERS_GET_CONTEXT,
    REMOVE_WITH_PATCH,
    RESPONSES_REQUEST,
    TOKENIZER_PARAMETER,
    UNTIL_0_31,
    UNTIL_0_34,
    build_body_hook,
)

_RENDER = "entrypoints.scale_out.render.serving:ServingRender.render_chat_request"
_RENDER_RESPONSES = "entrypoints.scale_out.render.serving:ServingRender.render_responses_request"
_GENERATE = "entrypoints.scale_out.token_in_token_out.serving:ServingTokens"
_DERENDER = "entrypoints.scale_out.derender.serving:ServingDerender"
_DERENDERER = "renderers.online_derenderer:OnlineDerenderer"
_INIT_HANDLERS = "entrypoints.scale_out.factories:init_render_state"
_BATCH = "entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch"
_RENDER_BATCH = f"{_BATCH}.render_batch_chat_request"

_CONFIG_MODULE = "kimi.runtime.server_config as kimi_server_config"
_GENERATE_MODULE = "kimi.runtime.serving.scale_out.generate as kimi_generate"
_DERENDER_MODULE = "kimi.runtime.serving.scale_out.derender as kimi_derender"
_BATCH_MODULE = "kimi.runtime.serving.chat.batch as kimi_batch"

_GENERATE_REQUEST = "request: GenerateRequest"
_BATCH_REQUEST = "request: BatchChatCompletionRequest"
_RESULT_GENERATOR = "result_generator: AsyncGenerator[RequestOutput, None]"
_DERENDER_PARAMETERS = (
    "chat_request: ChatCompletionRequest | None",
    "prompt_token_ids: list[int] | None",
)

_FROM_0_35 = Has(at=f"{_DERENDERER}._completion_tokens_details")


def restrict_hook(hook: Hook) -> Hook:
    """Return a copy of `hook` that makes no edit before vLLM 0.35.0.

    `_FROM_0_35` does not match after its module has moved, so the last shapes omit it. The first
    shapes determine the reason for drift.
    """
    shapes = (
        Shape(shape.place, _FROM_0_35, *shape.edits, takes=shape.takes, in_file=shape.in_file)
        for shape in hook.shapes
    )
    past_shapes = Shape(CHAT, UNTIL_0_31), Shape(CHAT, UNTIL_0_34)
    return replace(hook, shapes=(*shapes, *past_shapes, *hook.shapes))


def _build_hook(name: str, shape: Shape, *, why: str, remove_when: str, runtime: str) -> Hook:
    return restrict_hook(
        Hook(name, why=why, remove_when=remove_when, runtime=runtime, shapes=(shape,))
    )


RENDER_SETTINGS_HOOK = _build_hook(
    "render-settings",
    Shape(
        "entrypoints.launchers.render.app_state:init_render_app_state",
        After(
            "renderer = renderer_from_config(vllm_config)",
            """
            kimi_server_config.attach_render_server_config(
                args, vllm_config.model_config, renderer, state
            )
            """,
        ),
        takes=("args: Namespace", "state: State"),
    ),
    why="`vllm launch render` has no engine, so it does not run the hook settings.",
    remove_when=REMOVE_WITH_PATCH,
    runtime=_CONFIG_MODULE,
)

_BATCH_CONVERSATIONS_HOOK = _build_hook(
    "batch-conversations",
    Shape(
        _RENDER_BATCH,
        Has("return single_requests, all_conversations, all_engine_prompts"),
        Decorate("kimi_batch.wrap_renderer"),
        takes=(_BATCH_REQUEST,),
    ),
    why="Each conversation of a batch needs its own request context.",
    remove_when=REMOVE_WITH_PATCH,
    runtime=_BATCH_MODULE,
)

PARSER_HOOKS = (
    RENDER_SETTINGS_HOOK,
    _build_hook(
        "render-handler",
        Shape(
            _INIT_HANDLERS,
            After(
                "state.serving_render = ServingRender(...)",
                "kimi_server_config.share_server_config(state, state.serving_render)",
            ),
        ),
        why="The render handler has no engine client from which to get the server's settings.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_CONFIG_MODULE,
    ),
    _build_hook(
        "render-entry",
        Shape(_RENDER, Decorate("kimi_render.wrap_handler"), takes=(CHAT_REQUEST,)),
        why=(
            "A rendered request needs the sampling parameters of a chat request, and the options "
            "with which the generate server parses the output."
        ),
        remove_when=REMOVE_WITH_PATCH,
        runtime="kimi.runtime.serving.scale_out.render as kimi_render",
    ),
    _build_hook(
        "render-responses-entry",
        Shape(_RENDER_RESPONSES, Decorate("kimi_render.wrap_handler"), takes=(RESPONSES_REQUEST,)),
        why="A rendered Responses request needs the sampling parameters of /v1/responses.",
        remove_when=REMOVE_WITH_PATCH,
        runtime="kimi.runtime.serving.scale_out.render as kimi_render",
    ),
    _build_hook(
        "generate-entry",
        Shape(
            f"{_GENERATE}.serve_tokens",
            Decorate("kimi_generate.wrap_handler"),
            takes=(_GENERATE_REQUEST,),
        ),
        why="The generate server must read the options that the hook render-entry adds.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_GENERATE_MODULE,
    ),
    _build_hook(
        "generate-whole",
        Shape(
            f"{_GENERATE}.serve_tokens_full_generator",
            Decorate("kimi_generate.wrap_response"),
            takes=(
                _GENERATE_REQUEST,
                _RESULT_GENERATOR,
                "derender_request: ChatCompletionRequest | None",
            ),
        ),
        why='A response with `output_mode: "derender"` must be built by kpatch\'s parser.',
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_GENERATE_MODULE,
    ),
    _build_hook(
        "generate-stream",
        Shape(
            f"{_GENERATE}.serve_tokens_stream_generator",
            Decorate("kimi_generate.wrap_stream"),
            After(
                "delta, finish_reason = processor.step(...)",
                "delta = kimi_generate.get_delta(output, delta)",
            ),
            takes=(
                _GENERATE_REQUEST,
                _RESULT_GENERATOR,
                "processors: list[ChatStreamProcessor] | None",
            ),
        ),
        why='A stream with `output_mode: "derender"` must send the deltas of kpatch\'s parser.',
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_GENERATE_MODULE,
    ),
    _build_hook(
        "derender-renderer",
        Shape(
            _INIT_HANDLERS,
            Has("state.online_renderer"),
            Has("state.online_derenderer"),
            After(
                "state.serving_derender = ServingDerender(...)",
                "kimi_derender.attach_renderer(state.online_derenderer, state.online_renderer)",
            ),
        ),
        why="Parsing depends on the tool grammar, which only the renderer adds to a request.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_DERENDER_MODULE,
    ),
    _build_hook(
        "derender-whole",
        Shape(
            f"{_DERENDERER}.derender_chat",
            Decorate("kimi_derender.wrap_response"),
            takes=("generate_response: GenerateTokensResponse", *_DERENDER_PARAMETERS),
        ),
        why="/derender must detokenize as the engine does, and parse as the chat endpoint does.",
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_DERENDER_MODULE,
    ),
    _build_hook(
        "derender-stream",
        Shape(
            f"{_DERENDERER}.derender_chat_stream",
            Decorate("kimi_derender.wrap_stream"),
            takes=(
                "generate_chunk: GenerateTokensStreamResponse",
                "state: DerenderStreamState | None",
                *_DERENDER_PARAMETERS,
            ),
        ),
        why=(
            "A streaming /derender must send the deltas of kpatch's parser, without parsing all "
            "earlier chunks again."
        ),
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_DERENDER_MODULE,
    ),
    _build_hook(
        "derender-stop-strings",
        Shape(
            f"{_DERENDER}.derender_chat_stream_response",
            Wrap(
                "request.chat_request.stop",
                "kimi_derender.get_rejected_stop_strings(\n    self, {}\n)",
            ),
        ),
        why="vLLM rejects a streaming /derender with stop strings, which kpatch supports.",
        remove_when="vLLM supports stop strings in a streaming /derender.",
        runtime=_DERENDER_MODULE,
    ),
    _BATCH_CONVERSATIONS_HOOK,
    _build_hook(
        "batch-entry",
        Shape(
            _RENDER_BATCH,
            Wrap(
                "request.to_chat_completion_request(...)", "kimi_batch.attach_context(\n    {}\n)"
            ),
            takes=(_BATCH_REQUEST,),
        ),
        why="The other hooks find the context of a conversation on its chat request.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_BATCH_MODULE,
    ),
    _build_hook(
        "batch-whole",
        Shape(
            f"{_BATCH}.chat_completion_full_generator_batch",
            Decorate("kimi_batch.wrap_response"),
            Before("if request.echo: ...", "kimi_batch.fill_message(message, output)"),
            takes=(
                _BATCH_REQUEST,
                "generators: list[AsyncGenerator[RequestOutput, None]]",
                "all_conversations: list[list[ConversationMessage]]",
                TOKENIZER_PARAMETER,
                "parser_cls: type[Parser] | None",
            ),
        ),
        why="A batch response must be built by kpatch's parser instead of vLLM's.",
        remove_when=REMOVE_WHEN_PARSERS_GET_CONTEXT,
        runtime=_BATCH_MODULE,
    ),
)
"""The hooks of kimi-parsers."""

REQUEST_HOOKS = (
    RENDER_SETTINGS_HOOK,
    restrict_hook(build_body_hook("render")),
    restrict_hook(build_body_hook("derender")),
    _BATCH_CONVERSATIONS_HOOK,
)
"""The hooks of kimi-requests."""

STRICT_TOOL_HOOKS = (
    restrict_hook(build_limits_hook("render", _RENDER, CHAT_REQUEST)),
    restrict_hook(build_limits_hook("render-responses", _RENDER_RESPONSES, RESPONSES_REQUEST)),
)
"""The hooks of kimi-strict-tools."""

PARSING_HANDLERS = {
    "generate": f"{_GENERATE}.serve_tokens",
    "derender": f"{_DERENDERER}.derender_chat",
    "derender-stream": f"{_DERENDERER}.derender_chat_stream",
    "batch": _RENDER_BATCH,
}
"""The methods that run inside a request's context before kpatch parses its output."""
