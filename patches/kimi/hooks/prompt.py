"""The hooks in vLLM's renderer, which turns messages into a prompt."""

from kpatch.api.hooks import (
    Decorate,
    Hook,
    Prepend,
    Shape,
    Wrap,
)

from .targets import (
    CHAT_PARAMS,
    CONVERSATIONS,
    PROMPT_EXTRAS,
    RENDER_CHAT,
    RENDER_CHAT_OFFLINE,
    TOKENIZE_PARAMS,
    UNTIL_0_29,
)

_RENDERING_MODULE = "kimi.runtime.prompt.rendering as kimi_rendering"
_ESCAPING_MODULE = "kimi.runtime.prompt.escaping as kimi_escaping"
_REMOVE_CACHE_WHEN = "vLLM caches rendered messages."
_REMOVE_ESCAPING_WHEN = (
    "vLLM tokenizes the chat template's text separately from the request's text."
)

REQUEST_HOOKS = (
    # This precedes `whole-turns`, so that it is the outer decorator.
    Hook(
        "history-cache",
        why="vLLM parses, renders and tokenizes every message again in each turn.",
        remove_when=_REMOVE_CACHE_WHEN,
        runtime="kimi.runtime.prompt.history_cache.rendering as kimi_history_cache",
        speed_only=True,
        shapes=(
            Shape(
                RENDER_CHAT,
                Decorate("kimi_history_cache.render_with_cache"),
                takes=(CONVERSATIONS, CHAT_PARAMS, TOKENIZE_PARAMS, PROMPT_EXTRAS),
            ),
        ),
    ),
    Hook(
        "history-cache-template",
        why="The history cache must know which chat template vLLM selects.",
        remove_when=_REMOVE_CACHE_WHEN,
        runtime="kimi.runtime.prompt.history_cache.template_source as kimi_template_source",
        speed_only=True,
        shapes=(
            Shape(
                "renderers.hf:safe_apply_chat_template",
                Wrap(
                    "resolve_chat_template_kwargs(...)",
                    "kimi_template_source.record_source({}, chat_template, kwargs)",
                ),
                takes=("chat_template: str | None",),
            ),
        ),
    ),
    *(
        Hook(
            name,
            why=(
                "APIs and clients split one assistant turn into several messages, which is not "
                "what the model generated."
            ),
            remove_when="vLLM merges the messages of one turn in all three APIs.",
            runtime=_RENDERING_MODULE,
            shapes=(Shape(target, Decorate(decorator), takes=(CONVERSATIONS, CHAT_PARAMS)),),
        )
        for name, target, decorator in (
            ("whole-turns", RENDER_CHAT, "kimi_rendering.render_chat_async"),
            ("whole-turns-offline", RENDER_CHAT_OFFLINE, "kimi_rendering.render_chat"),
        )
    ),
    *(
        Hook(
            name,
            why=(
                "The tokenizer encodes text that matches a control token as that token, even in a "
                "tool result."
            ),
            remove_when=_REMOVE_ESCAPING_WHEN,
            runtime=_ESCAPING_MODULE,
            shapes=(
                Shape(
                    f"renderers.base:BaseRenderer.{method}",
                    Decorate(f"kimi_escaping.{method}"),
                    takes=("prompts: Sequence[DictPrompt]", "params: TokenizeParams"),
                ),
            ),
        )
        for name, method in (
            ("text-stays-text", "tokenize_prompts_async"),
            ("text-stays-text-offline", "tokenize_prompts"),
        )
    ),
    Hook(
        "arguments-as-written",
        why=(
            "vLLM parses the arguments of past tool calls and the chat template serializes them "
            "differently, so the prefix cache misses."
        ),
        remove_when="vLLM passes the original argument text to chat templates that accept it.",
        runtime="kimi.runtime.prompt.arguments as kimi_arguments",
        shapes=(
            Shape(
                "renderers.hf:safe_apply_chat_template",
                Wrap(
                    "(...).apply_chat_template",
                    "kimi_arguments.wrap_apply_chat_template(\n    {}\n)",
                ),
                # Mistral's function of the same name does not have this parameter.
                takes=("chat_template: str | None",),
            ),
        ),
    ),
    Hook(
        "escape-after-template",
        why="A chat template may search or slice text, so it must not receive escape markers.",
        remove_when=_REMOVE_ESCAPING_WHEN,
        runtime=_ESCAPING_MODULE,
        shapes=(
            Shape(
                "renderers.hf:safe_apply_chat_template",
                Wrap(
                    "(...).apply_chat_template",
                    """
                    kimi_escaping.wrap_apply_chat_template(
                        {}, kwargs
                    )
                    """,
                ),
                takes=("chat_template: str | None",),
            ),
        ),
    ),
    Hook(
        "k3-encoder",
        why=(
            "K3's encoder rejects some roles and efforts, cannot continue an assistant message, "
            "and encodes the image placeholder in a text like an image."
        ),
        remove_when=(
            "vLLM's K3 renderer accepts every role and effort, forwards the tools of a system "
            "message and the text of past arguments, can continue an assistant message, and "
            "distinguishes images from text."
        ),
        runtime="kimi.runtime.prompt.k3_encoding as kimi_k3_encoding",
        shapes=(
            Shape(
                "renderers.kimi_k3:KimiK3Renderer._apply_chat_template",
                Decorate("kimi_k3_encoding.wrap_encoder"),
                takes=("conversation: list[ConversationMessage]", "params: ChatParams"),
            ),
            Shape(RENDER_CHAT, UNTIL_0_29),
        ),
    ),
)
"""The hooks of kimi-requests."""

HISTORY_ID_HOOKS = (
    *(
        Hook(
            name,
            why=f"Tool call ids from {callers} must be converted before the chat template runs.",
            remove_when="vLLM or Kimi's chat template renumbers the ids of past tool calls.",
            runtime="kimi.runtime.prompt.history_ids as kimi_history_ids",
            shapes=(
                Shape(
                    target,
                    Prepend(
                        "conversations = kimi_history_ids.normalize_call_ids(self, conversations)"
                    ),
                    takes=(CONVERSATIONS,),
                ),
            ),
        )
        for name, target, callers in (
            ("history-ids", RENDER_CHAT, "all three APIs"),
            ("history-ids-offline", RENDER_CHAT_OFFLINE, "`LLM.chat`"),
        )
    ),
)
"""The hooks of kimi-history-ids."""
