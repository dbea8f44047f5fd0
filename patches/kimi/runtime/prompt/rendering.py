"""Hooks that run between request validation and the chat template."""

import itertools
from collections.abc import Sequence
from typing import Any

from kpatch.api.hooks.declared import Call, is_a

from ..request_context import (
    get_current_options,
    get_current_server_config,
    open_request_context,
    replace_template_arguments,
)
from ..server_config import is_kpatch_parser
from ..surface.server import ChatParams, HfRenderer, Renderer
from . import arguments, escaping, k3_encoding, message_merging, typescript
from .call_steps import Steps, make_async_decorator, make_sync_decorator
from .fields import filter_dicts
from .scheduling import yield_if_long
from .taint import Taint

# Only these are forwarded. Another argument could replace the chat template, which older releases
# validate only for chat completions.
_THINKING_ARGUMENTS = ("thinking", "preserve_thinking")
_Conversations = Sequence[list[Any]]


def _render_chat(render: Call) -> Steps[Any]:
    """Normalize and escape the messages of every API and of `LLM.chat`, then render them."""
    renderer: Renderer = render["self"]
    if (model_format := get_current_server_config(renderer).mode.model_format) is None:
        return (yield render())
    params = _apply_request_options(render["chat_params"])
    conversations = yield from _merge_turns(render, params)
    escaper = None
    if not model_format.has_template:
        conversations, params = _prepare_for_encoder(renderer, conversations, params)
    elif (tokenizer := renderer.tokenizer) is not None and is_a(renderer, HfRenderer):
        try:
            conversations, params, escaper = _prepare_for_template(tokenizer, conversations, params)
        except RecursionError:
            raise ValueError("A tool or a tool call is nested too deeply. Flatten it.") from None
    rendered_conversations, prompts = yield render(conversations=conversations, chat_params=params)
    if escaper:
        rendered_conversations = escaper.taint.remove_from(rendered_conversations)
    return rendered_conversations, prompts


render_chat = make_sync_decorator(_render_chat)
render_chat_async = make_async_decorator(
    _render_chat, lambda render: yield_if_long(max(render["conversations"], key=len, default=None))
)


def _merge_turns(render: Call, params: ChatParams) -> Steps[_Conversations]:
    conversations: _Conversations = render["conversations"]
    options, continues_last = get_current_options(), _should_continue_last_message(params)
    parse_arguments = (
        arguments.parse_arguments
        if options is None or options.has_text_arguments
        else arguments.parse_reserialized_arguments
    )
    merged_conversations = [
        message_merging.merge_assistant_turns(
            messages, continues_last=continues_last, parse_arguments=parse_arguments
        )
        for messages in conversations
    ]
    if not any(
        message_merging.is_reasoning_only(turn)
        for messages in merged_conversations
        for turn in messages
    ):
        return merged_conversations
    is_reasoning_rendered = yield from _is_previous_reasoning_rendered(render, params)
    return [
        message_merging.deduplicate_reasoning(
            messages, is_reasoning_rendered=is_reasoning_rendered, continues_last=continues_last
        )
        for messages in merged_conversations
    ]


def _is_previous_reasoning_rendered(render: Call, params: ChatParams) -> Steps[bool]:
    """Return whether the prompt includes the reasoning of previous turns.

    This depends on the model and on the template arguments, so two probes are rendered.
    """
    user_message = {"role": "user", "content": "Hi"}
    probes = [
        [user_message, {"role": "assistant", "content": "Hi", "reasoning": reasoning}, user_message]
        for reasoning in ("Yes", "No")
    ]
    probe_params = replace_template_arguments(params, tools=None, continue_final_message=False)
    _, (first, second) = yield render.with_defaults(conversations=probes, chat_params=probe_params)
    return bool(first["prompt_token_ids"] != second["prompt_token_ids"])


def _prepare_for_encoder(
    renderer: Renderer, conversations: _Conversations, params: ChatParams
) -> tuple[_Conversations, ChatParams]:
    if get_current_options():
        return k3_encoding.prepare_conversations(conversations, params)
    # In `LLM.chat`, no message's tools have been added to the `tools` argument.
    with open_request_context(get_current_server_config(renderer)) as context:
        tools = params.chat_template_kwargs.get("tools") or ()
        context.update_options(top_level_tool_count=len(tools))
        return k3_encoding.prepare_conversations(conversations, params)


def _prepare_for_template(
    tokenizer: object, conversations: _Conversations, params: ChatParams
) -> tuple[_Conversations, ChatParams, escaping.Escaper | None]:
    """Return the conversations and parameters to render, and an escaper if one is required."""
    tools = params.chat_template_kwargs.get("tools")
    if isinstance(tools, list) and typescript.has_typescript_encoder(tokenizer):
        params = replace_template_arguments(
            params, tools=list(map(typescript.normalize_tool, tools))
        )
    template_arguments = params.chat_template_kwargs
    rendered_arguments = {
        key: template_arguments[key]
        for key in escaping.RENDERED_ARGUMENTS
        if template_arguments.get(key)
    }
    matcher = escaping.get_control_token_matcher(tokenizer)
    end = -1 if _should_continue_last_message(params) else None
    if not any(matcher.has_match(messages[:end], rendered_arguments) for messages in conversations):
        return conversations, params, None
    # With --enable-prompt-embeds, the template call would tokenize the escape markers too.
    if template_arguments.get("tokenize") and any(
        map(_has_embeddings, itertools.chain(*conversations))
    ):
        raise ValueError(
            "A message contains the text of a control token, which cannot be escaped in a request "
            "with `prompt_embeds`. Remove that text or the embeddings."
        )
    escaper = escaping.Escaper(matcher, Taint.from_request([*conversations, template_arguments]))
    tainted = [
        [*map(escaper.taint_message, messages[:end]), *(messages[end:] if end else ())]
        for messages in conversations
    ]
    params = replace_template_arguments(
        params, **{escaping.ESCAPER_ARGUMENT: escaper}, tokenize=False
    )
    return tainted, params, escaper


def _has_embeddings(message: dict[str, Any]) -> bool:
    parts = filter_dicts(message.get("content")) + filter_dicts([message.get("reasoning")])
    return any(part.get("type") == "prompt_embeds" for part in parts)


def _should_continue_last_message(params: ChatParams) -> bool:
    return bool(params.chat_template_kwargs.get("continue_final_message"))


def _apply_request_options(params: ChatParams) -> ChatParams:
    if (options := get_current_options()) is None:
        return params
    overrides: dict[str, object] = {}
    if options.continues_last_message:
        overrides.update(continue_final_message=True, add_generation_prompt=False)
    # Older releases drop these arguments in two APIs. They are restored only if there is no
    # reasoning parser or it is kpatch's, which takes its initial state from the end of the prompt.
    if (parser := options.server.parsers.reasoning) is None or is_kpatch_parser(parser):
        template_arguments = options.template_arguments
        overrides |= {
            key: template_arguments[key]
            for key in _THINKING_ARGUMENTS
            if template_arguments.get(key) is not None
        }
    return replace_template_arguments(params, **overrides) if overrides else params
