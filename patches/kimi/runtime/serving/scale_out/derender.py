"""/v1/chat/completions/derender: build the chat response for the token ids of a generate server."""

import asyncio
from typing import Any, NamedTuple, cast

from kpatch.api.hooks.declared import AttachedAttribute, Call, around

from ...parsing.parts import ParserDelta
from ...request_context import RequestContext, enter_request_context, open_request_context
from ...server_config import OutputParser, ServerConfig, get_server_config
from ...surface import scale_out as surface
from ...surface.engine import ChoiceOutput
from ...surface.scale_out import ChatRequest, Derenderer, DerenderState, OnlineRenderer
from ..chat.response import fill_message
from ..choice_parser import get_start_state
from ..handler_hooks import attach_request_context
from ..parser_options import has_only_format
from ..protocol import build_empty_delta, build_merged_delta
from .choice_decoder import ChoiceDecoder, PreparedRequest, prepare_request
from .decoder_cache import CachedDecoder, DecoderCache, StreamKey
from .derenderer import copy_without_parsers


class _Dependencies(NamedTuple):
    server: ServerConfig
    renderer: OnlineRenderer
    cache: DecoderCache


_DEPENDENCIES = AttachedAttribute[_Dependencies]("dependencies")
"""Set on a derenderer whose output kpatch parses."""


def attach_renderer(derenderer: Derenderer, renderer: OnlineRenderer) -> None:
    """Make `derenderer` parse with kpatch, if the server's chat endpoint does."""
    server = get_server_config(renderer.renderer)
    if server.mode.output_parser is OutputParser.KPATCH:
        _DEPENDENCIES.set(derenderer, _Dependencies(server, renderer, DecoderCache()))


def get_rejected_stop_strings(handler: surface.DerenderHandler, stop_strings: object) -> object:
    """Return the `stop_strings` for which vLLM must reject a stream. kpatch supports them."""
    return None if _DEPENDENCIES.get(handler.online_derenderer, None) else stop_strings


@around
async def wrap_response(derender: Call) -> Any:
    """Decorate `derender_chat`."""
    derenderer: Derenderer = derender["self"]
    request: ChatRequest | None = derender["chat_request"]
    if not (request and (dependencies := _DEPENDENCIES.get(derenderer, None))):
        return await derender()
    generated: surface.TokensResponse = derender["generate_response"]
    # vLLM's text is not used, so it gets only one token of each choice to detokenize.
    short_choices = [
        choice.model_copy(update={"token_ids": (choice.token_ids or [])[-1:]})
        for choice in generated.choices
    ]
    with open_request_context(dependencies.server) as context:
        attach_request_context(context, request)
        choices, prompt_logprobs, usage_details = await derender(
            self=copy_without_parsers(derenderer),
            generate_response=generated.model_copy(update={"choices": short_choices}),
        )
        prompt_token_ids = generated.prompt_token_ids or derender["prompt_token_ids"]
        prepared = await prepare_request(dependencies.renderer, context, request, prompt_token_ids)
    await asyncio.to_thread(_fill_choices, derenderer, prepared, generated, choices, usage_details)
    return choices, prompt_logprobs, usage_details


def _fill_choices(
    derenderer: Derenderer,
    prepared: PreparedRequest,
    generated: surface.TokensResponse,
    choices: list[surface.ChatChoice],
    usage_details: surface.UsageDetails | None,
) -> None:
    """Parse the choices of `generated`, and complete the `choices` that vLLM built for them."""
    for choice, generated_choice in zip(choices, generated.choices, strict=True):
        decoder = ChoiceDecoder(derenderer, prepared, generated.request_id)
        parts, output = decoder.parse_output(generated_choice)
        echo = choice.message.content or ""
        fill_message(choice.message, parts)
        if prepared.request.echo:
            choice.message.content = echo + (choice.message.content or "")
        choice.finish_reason, choice.stop_reason = output.finish_reason, output.stop_reason
        if choice.token_ids is not None:
            choice.token_ids = generated_choice.token_ids
    if usage_details:
        usage_details.reasoning_tokens = sum(
            prepared.adapter.count_reasoning_tokens(choice.token_ids or ())
            for choice in generated.choices
        )


@around
async def wrap_stream(derender: Call) -> Any:
    """Decorate `derender_chat_stream`, which returns one chunk and the next state."""
    derenderer: Derenderer = derender["self"]
    request: ChatRequest | None = derender["chat_request"]
    if not (request and (dependencies := _DEPENDENCIES.get(derenderer, None))):
        return await derender()
    previous_state: DerenderState | None = derender["state"]
    no_chunks: dict[str, list[int]] = {"output_token_ids": [], "output_chunk_lens": []}
    chunk: surface.ChatChunk
    state: DerenderState
    with open_request_context(dependencies.server) as context:
        attach_request_context(context, request)
        chunk, state = await derender(
            self=copy_without_parsers(derenderer),
            state=previous_state and previous_state.model_copy(update=no_chunks),  # for no replay
        )
        previous_state = previous_state or state.model_copy(update=no_chunks)
        if chunk.choices:
            parts, output = await _parse_chunk(derender, dependencies, context, previous_state)
            _fill_stream_choice(chunk.choices[0], parts, output)
            state.last_tool_call_ids += [part.id for part in parts if part.id]
            state.tools_streamed = bool(state.last_tool_call_ids)
    state.output_token_ids = previous_state.output_token_ids + state.output_token_ids
    state.output_chunk_lens = previous_state.output_chunk_lens + state.output_chunk_lens
    if chunk.usage and (usage_details := chunk.usage.completion_tokens_details):
        server = dependencies.server
        codec = server.get_codec(derenderer.renderer.get_tokenizer())
        start_state = get_start_state(derender["prompt_token_ids"], codec, server.parsers)
        counter = codec.create_reasoning_counter(
            start_state, await _has_only_format(dependencies, context, request)
        )
        usage_details.reasoning_tokens = counter.count_tokens(state.output_token_ids)
    return chunk, state


async def _has_only_format(
    dependencies: _Dependencies, context: RequestContext, request: ChatRequest
) -> bool:
    """Return `has_only_format` for `request`, with the tool grammar that /render added to it."""
    if request.tools and has_only_format(request, context.options):
        with enter_request_context(context):
            request = (await prepare_request(dependencies.renderer, context, request, None)).request
    return has_only_format(request, context.options)


async def _parse_chunk(
    derender: Call, dependencies: _Dependencies, context: RequestContext, state: DerenderState
) -> tuple[list[ParserDelta], ChoiceOutput]:
    """Parse the chunk of the call `derender`, which follows the chunks in `state`."""
    generated: surface.TokensChunk = derender["generate_chunk"]
    request, prompt_token_ids = derender["chat_request"], derender["prompt_token_ids"] or []
    (choice,) = generated.choices
    key = StreamKey.from_request(generated.request_id, choice.index, request, prompt_token_ids)
    entry = dependencies.cache.pop_entry(key, state)
    if entry is None:
        prepared = await prepare_request(dependencies.renderer, context, request, prompt_token_ids)
        entry = CachedDecoder(key, ChoiceDecoder(derender["self"], prepared, generated.request_id))
    if len(entry.token_ids) < len(state.output_token_ids):
        await asyncio.to_thread(entry.replay_missing_chunks, state)
    parts, output = entry.decoder.parse_delta(choice)
    if choice.finish_reason is None:
        entry.add_chunk(choice.token_ids or [])
        dependencies.cache.add_entry(entry)
    return parts, output


def _fill_stream_choice(
    choice: surface.StreamChoice, parts: list[ParserDelta], output: ChoiceOutput
) -> None:
    """Add `parts` to the delta of `choice`, which has at most the role and the echo."""
    echo = [ParserDelta("content", choice.delta.content)] if choice.delta.content else []
    delta = cast(surface.DeltaMessage, build_merged_delta(echo + parts) or build_empty_delta())
    delta.role, choice.delta = choice.delta.role, delta
    choice.finish_reason, choice.stop_reason = output.finish_reason, output.stop_reason
