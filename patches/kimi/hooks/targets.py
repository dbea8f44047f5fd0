"""The vLLM definitions that several Kimi hooks target, and the hooks that are shared."""

from kpatch import Inapplicable, Tree
from kpatch.api.hooks import After, Decorate, Has, Hook, Prepend, Runtime, Shape
from kpatch.api.hooks.symbol_lookup import find_definition

CHAT = "entrypoints.openai.chat_completion.serving:OpenAIServingChat"
RESPONSES = "entrypoints.openai.responses.serving:OpenAIServingResponses"
MESSAGES = "entrypoints.anthropic.serving:AnthropicServingMessages"
RENDER_CHAT = "renderers.base:BaseRenderer.render_chat_async"
RENDER_CHAT_OFFLINE = "renderers.base:BaseRenderer.render_chat"
GRAMMAR_MANAGER = "v1.structured_output:StructuredOutputManager"
VALIDATE_GRAMMAR = "sampling_params:SamplingParams._validate_structured_outputs"
DETOKENIZER = "v1.engine.detokenizer"
DETOKENIZER_FACTORY = f"{DETOKENIZER}:IncrementalDetokenizer.from_new_request"
_ROUTERS = {
    "chat": "entrypoints.openai.chat_completion.api_router:create_chat_completion",
    "responses": "entrypoints.openai.responses.api_router:create_responses",
    "messages": "entrypoints.anthropic.api_router:create_messages",
    "tokenize": "entrypoints.serve.tokenize.api_router:tokenize",
    "render": "entrypoints.scale_out.render.api_router:render_chat_completion",
    "derender": "entrypoints.scale_out.derender.api_router:derender_chat_completion",
}

# Parameters that several hooks take.
CHAT_REQUEST = "request: ChatCompletionRequest"
RESPONSES_REQUEST = "request: ResponsesRequest"
CONVERSATIONS = "conversations: Sequence[list[ChatCompletionMessageParam]]"
CHAT_PARAMS = "chat_params: ChatParams"
TOKENIZE_PARAMS = "tok_params: TokenizeParams | None"
PROMPT_EXTRAS = "prompt_extras: dict[str, Any] | None"
DETOKENIZER_PARAMETERS = ("tokenizer: TokenizerLike | None", "request: EngineCoreRequest")
TOKENIZER_PARAMETER = "tokenizer: TokenizerLike"
HANDLERS = {
    "chat": (f"{CHAT}.create_chat_completion", CHAT_REQUEST),
    "responses": (f"{RESPONSES}.create_responses", RESPONSES_REQUEST),
}
"""The handler method and request parameter of each API. /v1/messages calls the chat handler."""

# Definitions that exist only in past releases. They identify such a release when the code that a
# hook targets does not distinguish it from later releases.
UNTIL_0_23 = Has(at="parser.abstract_parser:DelegatingParser._parse_tool_calls")
UNTIL_0_29 = Has(at=f"{GRAMMAR_MANAGER}.should_advance")
UNTIL_0_31 = Has(at=f"{RESPONSES}._create_stream_response_logprobs")
UNTIL_0_34 = Has(at="renderers.base:BaseRenderer._get_skip_decoder_start_token")
UNTIL_0_35 = Has(at="v1.engine:EngineCoreOutput.new_logprobs")

REMOVE_WITH_PATCH = "The patch that contains this hook is removed."
REMOVE_WHEN_PARSERS_GET_CONTEXT = (
    "vLLM passes both the prompt and the finish reason to its parsers."
)

SETTINGS_HOOK = Hook(
    "settings",
    why="The other hooks need to know whether the server runs Kimi, and with which settings.",
    remove_when=REMOVE_WITH_PATCH,
    runtime="kimi.runtime.server_config as kimi_server_config",
    shapes=(
        Shape(
            "entrypoints.launchers.api_server.app_state:init_app_state",
            Prepend("kimi_server_config.attach_server_config(args, engine_client, state)"),
            takes=("args: Namespace", "engine_client: EngineClient", "state: State"),
        ),
    ),
)


def build_router_shape(api: str, code: str) -> Shape:
    """Return a shape that runs `code` after the router of `api` is created, before any route."""
    return Shape(_ROUTERS[api], After("router = APIRouter()", code), in_file=True)


def build_body_hook(router_name: str, *, api: str | None = None) -> Hook:
    """Return the hook that normalizes the bodies of a router, by default as requests of `api`."""
    arguments = f'router, "{api}"' if api else "router"
    code = f"kimi_request_middleware.install_middleware({arguments})"
    return Hook(
        f"{router_name}-body",
        why="vLLM's validation rejects some requests from agents, and drops unknown fields.",
        remove_when=(
            "vLLM accepts these requests without dropping fields, and maps each API's thinking "
            "option for Kimi."
        ),
        runtime="kimi.runtime.serving.request_middleware as kimi_request_middleware",
        shapes=(build_router_shape(router_name, code),),
    )


def build_writer_hook(name: str, api: str) -> Hook:
    """Return the hook that lets the adapter of `api` write plain deltas to the HTTP response."""
    return Hook(
        name,
        why="vLLM builds and serializes pydantic models for each delta of a stream.",
        remove_when="vLLM serializes deltas of plain text directly.",
        runtime="kimi.runtime.serving.event_writer as kimi_event_writer",
        speed_only=True,
        shapes=(build_router_shape(api, "kimi_event_writer.install_middleware(router)"),),
    )


def build_entry_hook(api: str) -> Hook:
    """Return the hook that decorates the handler of `api` with its adapter's `wrap_handler`."""
    target, request = HANDLERS[api]
    return Hook(
        f"{api}-entry",
        why="The other hooks need a request context, which holds the request's options and state.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=f"kimi.runtime.serving.{api}.response as kimi_{api}",
        shapes=(Shape(target, Decorate(f"kimi_{api}.wrap_handler"), takes=(request,)),),
    )


def build_sampling_hook(api: str, request_class: str) -> Hook:
    """Return the hook that adjusts the sampling parameters of the requests of `api`."""
    decorator = Decorate("kimi_handler_hooks.wrap_sampling_params")
    return Hook(
        f"{api}-no-spaces",
        why="vLLM adds spaces around Kimi's markers, and matches stop strings in the reasoning.",
        remove_when=REMOVE_WITH_PATCH,
        runtime="kimi.runtime.serving.handler_hooks as kimi_handler_hooks",
        shapes=(Shape(f"{request_class}.to_sampling_params", decorator),),
    )


def prepare_tree(tree: Tree) -> None:
    """Check that `tree` is supported, and install the module that reports inactive patches."""
    _require_serving_code(tree)
    Runtime().install(tree, "kimi.runtime.activity")


def _require_serving_code(tree: Tree) -> None:
    """Raise `Inapplicable` if `tree` has no separate chat renderer.

    Until 0.17, the base class of all handlers rendered every conversation.
    """
    base_modules = ("entrypoints.openai.engine.serving", "entrypoints.openai.serving_engine")
    if any(find_definition(tree, f"{module}:OpenAIServing") for module in base_modules) and not (
        tree.exists("entrypoints/serve/render/serving.py")
        or tree.exists("renderers/online_renderer.py")
    ):
        raise Inapplicable(
            "this vLLM has no separate chat renderer; the Kimi patches need the serving code of "
            "0.18.0 or later"
        )
