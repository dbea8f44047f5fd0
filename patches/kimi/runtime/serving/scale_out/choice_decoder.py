"""Turn the token ids of a choice into the outputs that the engine gives to the chat adapter."""

import itertools
from typing import NamedTuple

from kpatch.api.hooks.declared import is_a, real

from ...parsing.parts import ParserDelta
from ...request_context import RequestContext
from ...surface import scale_out as surface
from ...surface.engine import ChoiceOutput
from ...surface.scale_out import ChatRequest, Derenderer, OnlineRenderer
from ..chat.generator import ChatAdapter
from ..parser_options import has_only_format
from ..stop_strings import attach_stop_filter, get_filter_start_state

_CONTEXT_TOKEN_COUNT = 16  # The detokenizer reads only the end of the prompt.


class PreparedRequest(NamedTuple):
    """A chat request in the state in which the chat handler starts to generate."""

    request: ChatRequest
    adapter: ChatAdapter
    prompt_token_ids: list[int]


async def prepare_request(
    renderer: OnlineRenderer,
    context: RequestContext,
    request: ChatRequest,
    prompt_token_ids: list[int] | None,
) -> PreparedRequest:
    """Repeat the changes that /render made to `request`, such as adding a tool grammar.

    They do not depend on the history, so only a continued assistant turn is rendered again. That
    prompt ends as the original does, and replaces `prompt_token_ids` if the router omitted them.
    """
    last_turn = itertools.takewhile(
        lambda message: message["role"] == "assistant", reversed(request.messages)
    )
    messages = [{"role": "user", "content": "Hi"}, *reversed(list(last_turn))]
    short_request = request.model_copy(update={"messages": messages})
    result = await renderer.render_chat(short_request, skip_mm_cache=True)
    if is_a(result, surface.ErrorResponse):
        raise ValueError(f"Invalid chat_request: {result.error.message}")
    _, (prompt,) = result
    tokenizer = renderer.renderer.get_tokenizer()
    adapter = ChatAdapter.from_request(context, short_request, tokenizer, request.messages)
    return PreparedRequest(short_request, adapter, prompt_token_ids or prompt["prompt_token_ids"])


class ChoiceDecoder:
    """Detokenizes one choice with the engine's detokenizer, and parses it with the chat adapter.

    Call `parse_delta` for each streaming chunk, or `parse_output` once.
    """

    def __init__(self, derenderer: Derenderer, prepared: PreparedRequest, request_id: str) -> None:
        request, adapter, prompt_token_ids = prepared
        server, tokenizer = adapter.options.server, derenderer.renderer.get_tokenizer()
        parameters = request.to_sampling_params(max(request.min_tokens, 1), {})
        start_state = get_filter_start_state(prompt_token_ids, server, tokenizer)
        attach_stop_filter(
            parameters,
            server,
            start_state,
            has_only_format=has_only_format(request, adapter.options),
        )
        engine_request = real(surface.EngineRequest)(
            request_id=request_id,
            prompt_token_ids=prompt_token_ids[-_CONTEXT_TOKEN_COUNT:],
            sampling_params=parameters,
            mm_features=None,
            pooling_params=None,
            arrival_time=0.0,
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        self._detokenizer: surface.Detokenizer = real(surface.Detokenizer).from_new_request(
            tokenizer, engine_request
        )
        self._parser = adapter.create_choice_parser(request_id, prompt_token_ids)
        self._derenderer, self._request, self._adapter = derenderer, request, adapter
        self._pending_ids: list[int] = []
        self._has_finished = False

    def parse_output(self, choice: surface.TokensChoice) -> tuple[list[ParserDelta], ChoiceOutput]:
        """Return the parts of a complete `choice`, and an output with chat's finish reason."""
        finish_reason = choice.finish_reason or "stop"
        output = self._decode_tokens(choice.token_ids or [], finish_reason, choice.stop_reason)
        parts = self._parser.parse_output(output)
        self._adapter.finish_choice(self._parser, output)
        return parts, output

    def parse_delta(
        self, choice: surface.TokensStreamChoice
    ) -> tuple[list[ParserDelta], ChoiceOutput]:
        """Return the parts of one chunk, and an output with chat's finish reason, if any."""
        if self._has_finished:  # at a stop string that the generate server did not search for
            return [], _build_output("", [], None, None)
        output = self._decode_tokens(
            choice.token_ids or [], choice.finish_reason, choice.stop_reason
        )
        parts = self._parser.parse_delta(output)
        if self._has_finished:
            self._adapter.finish_choice(self._parser, output)
        return parts, output

    def replay_delta(self, token_ids: list[int]) -> None:
        """Parse a chunk that an earlier request has returned."""
        if not self._has_finished:
            self._parser.replay_delta(self._decode_tokens(token_ids, None, None))

    def _decode_tokens(
        self, token_ids: list[int], finish_reason: str | None, stop_reason: int | str | None
    ) -> ChoiceOutput:
        token_ids = self._pending_ids + token_ids
        text_ids, _ = self._derenderer._drop_stop_token(
            token_ids, finish_reason or "stop", stop_reason, self._request
        )
        if finish_reason is None:
            # Buffer a stop token, because the finish reason may arrive in a chunk of its own.
            token_ids, self._pending_ids = text_ids, token_ids[len(text_ids) :]
        if stop_string := self._detokenizer.update(token_ids, len(text_ids) < len(token_ids)):
            finish_reason, stop_reason = "stop", stop_string
        self._has_finished = finish_reason is not None
        text = self._detokenizer.get_next_output_text(finished=self._has_finished, delta=True)
        is_unmatched_stop = finish_reason == "stop" and not stop_string
        if is_unmatched_stop and isinstance(stop_reason, str):
            text = self._truncate_at_stop_string(text, stop_reason)
        return _build_output(text, token_ids, finish_reason, stop_reason)

    def _truncate_at_stop_string(self, text: str, stop_string: str) -> str:
        """Truncate `text` at a `stop_string` that only the generate server searched for."""
        if (offset := text.rfind(stop_string)) < 0:
            return text
        return text[: offset + len(stop_string) * self._request.include_stop_str_in_output]


def _build_output(
    text: str, token_ids: list[int], finish_reason: str | None, stop_reason: int | str | None
) -> ChoiceOutput:
    output: ChoiceOutput = real(surface.ChoiceOutput)(
        index=0,
        text=text,
        token_ids=token_ids,
        cumulative_logprob=None,
        logprobs=None,
        finish_reason=finish_reason,
        stop_reason=stop_reason,
    )
    return output
