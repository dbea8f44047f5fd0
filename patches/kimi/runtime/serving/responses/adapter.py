"""Build the output of a /v1/responses request, in the same way for streaming and non-streaming."""

import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from json.encoder import encode_basestring
from typing import Any

from openai.types.responses.response import IncompleteDetails

from kpatch.api.hooks.declared import Call, offers

from ...parsing.parts import ParserDelta
from ...request_context import RequestContext
from ...surface import apis
from ...surface.apis import Context, Response, ResponsesHandler, ResponsesRequest
from ...surface.engine import ChoiceOutput, RequestOutput, SamplingParams, Tokenizer
from ..choice_parser import ENGINE_ERROR_MESSAGES, ChoiceParser, create_generation_error
from ..event_writer import get_event_writer
from ..parser_options import build_parser_options, read_request_fields
from ..protocol import add_fields
from .logprobs import ContentTokens, SampledToken
from .output_items import OutputItemBuilder


class StreamFailedError(Exception):
    """Ends a failed stream. vLLM would convert its own error types to an event it cannot send."""


class ResponsesAdapter:
    """Builds the output items of one response, and writes its `StreamState`."""

    def __init__(self, request_context: RequestContext, call: Call) -> None:
        self._options = request_context.options
        self._state = request_context.stream_state
        self._handler: ResponsesHandler = call["self"]
        self._request: ResponsesRequest = call["request"]
        self._context: Context = call["context"]
        self._tokenizer: Tokenizer = call["tokenizer"]
        self._sampling_params: SamplingParams = call["sampling_params"]
        self._content_tokens: ContentTokens | None = None  # only if the request asks for logprobs
        handler, request, fields = self._handler, self._request, read_request_fields(self._request)
        self._codec = self._options.server.get_codec(self._tokenizer)
        self._item_builder = OutputItemBuilder(request.tools)
        history = [] if isinstance(fields.history, str) else fields.history
        if previous_response := handler.response_store.get(request.previous_response_id):
            history = [
                *handler.msg_store.get(previous_response.id, ()),
                *previous_response.output,
                *history,
            ]
        self._parser_options = build_parser_options(fields, self._options, history)

    async def generate_events(self, steps: AsyncIterator[Context]) -> AsyncIterator[Any]:
        """Yield the streaming events of the output items for the engine outputs in `steps`.

        After an item's first delta event, its plain deltas go to the `EventWriter`, if any.
        """
        builder = self._item_builder
        self._state.streamed_items = builder.completed_items
        writer = get_event_writer() if self._sampling_params.logprobs is None else None
        choice_parser, fragments = None, None
        try:
            async for context in steps:
                result = context.last_output
                if result is None or not result.outputs:
                    continue
                output = result.outputs[0]
                choice_parser = choice_parser or self._create_choice_parser(result)
                deltas = choice_parser.parse_delta(output)
                is_plain = len(deltas) == 1 and builder.continues_item(deltas[0])
                if (
                    writer
                    and fragments
                    and is_plain
                    and not output.finish_reason
                    and writer.may_bypass()
                ):
                    if text := builder.append_text(deltas[0].text):
                        prefix, infix, suffix = fragments
                        number = next(self._state.sequence_numbers)
                        await writer.write_event(
                            f"{prefix}{encode_basestring(text)}{infix}{number}{suffix}"
                        )
                    continue
                events = self._build_events(deltas, output)
                if output.finish_reason:
                    events = itertools.chain(
                        events, self._build_final_events(choice_parser, output)
                    )
                for event in events:
                    is_text = event.type == "response.output_text.delta"
                    if is_text and offers(context, apis.ContextWithTimes):
                        context.record_first_content_token(result.metrics)
                    yield event
                    fragments = _split_delta_event(event, writer.last_event) if writer else None
        except Exception as error:
            # Discard the events: some clients run every call that has an `output_item.done` event.
            deque(self._item_builder.close_item("incomplete"), maxlen=0)
            raise StreamFailedError from error
        if offers(self._context, apis.ContextWithItems):
            self._context.streamed_output_items = self._item_builder.completed_items

    def complete_response(self, response: Response) -> None:
        """Set the output items, the status and the reasoning token count of `response`."""
        result = self._context.final_output
        output = result.outputs[0]
        items = self._state.streamed_items
        if items is None:
            choice_parser = self._create_choice_parser(result)
            deque(self._build_events(choice_parser.parse_output(output), output), maxlen=0)
            deque(self._build_final_events(choice_parser, output), maxlen=0)
            items = self._item_builder.completed_items
        response.output = items
        if output.finish_reason not in ("stop", None):
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails(reason="max_output_tokens")
        else:
            add_fields(response, completed_at=int(time.time()))
        if self._parser_options.parses_reasoning:
            counter = self._codec.create_reasoning_counter(
                self._state.start_state, self._parser_options.has_only_format
            )
            count = counter.count_tokens(output.token_ids)
            response.usage.output_tokens_details.reasoning_tokens = count

    def _build_events(self, deltas: list[ParserDelta], output: ChoiceOutput) -> Iterator[Any]:
        if content_tokens := self._content_tokens:
            content_tokens.add_output(output)
        for delta in deltas:
            logprobs: Sequence[Any] = ()
            if content_tokens and delta.kind == "content":
                logprobs = self._build_logprobs(content_tokens.pop_tokens(len(delta.text)))
            yield from self._item_builder.add_delta(delta, logprobs)

    def _build_final_events(
        self, choice_parser: ChoiceParser, output: ChoiceOutput
    ) -> Iterator[Any]:
        """Yield the events that close the last item, or raise if the engine failed."""
        choice_end = choice_parser.get_choice_end(output)
        if choice_end.error_message:
            raise create_generation_error(choice_end.error_message)
        is_truncated = choice_end.kind == "limit"
        if self._item_builder.is_in_call:
            is_truncated = choice_parser.parser.is_last_call_truncated
        yield from self._item_builder.close_item("incomplete" if is_truncated else "completed")

    def _create_choice_parser(self, result: RequestOutput) -> ChoiceParser:
        choice_parser = ChoiceParser(
            self._options,
            self._request,
            self._parser_options,
            self._tokenizer,
            result.prompt_token_ids,
            self._request.request_id,
        )
        self._state.start_state = choice_parser.start_state
        if self._sampling_params.logprobs is not None:
            self._content_tokens = ContentTokens(
                self._codec.create_parser(self._parser_options, self._state.start_state),
                self._tokenizer,
                self._sampling_params.skip_special_tokens,
            )
        return choice_parser

    def _build_logprobs(self, tokens: Sequence[SampledToken]) -> Sequence[Any]:
        return self._handler._create_response_logprobs(
            [token.token_id for token in tokens],
            [token.logprobs for token in tokens],
            self._tokenizer,
            self._request.top_logprobs,
        )


def _split_delta_event(event: Any, sent_event: bytes) -> tuple[str, str, str] | None:
    """Return the text of `sent_event` around the `delta` and the `sequence_number` of `event`.

    Return None if `event` is not a delta event, or was not sent with those fields in that order.
    """
    if not event.type.endswith(".delta"):
        return None
    delta_key, number_key = '"delta":', '"sequence_number":'
    prefix, _, rest = sent_event.decode().partition(delta_key + encode_basestring(event.delta))
    infix, _, suffix = rest.partition(f"{number_key}{event.sequence_number}")
    return (prefix + delta_key, infix + number_key, suffix) if suffix else None


def mark_response_failed(
    response: Response, exception: BaseException | None, handler: ResponsesHandler
) -> None:
    """Set the status of `response` to "failed", with an error that describes `exception`."""
    error = handler.create_error_response(exception).model_dump()["error"]
    code = "server_error" if error["code"] >= 500 else "invalid_prompt"
    response.status = "failed"
    message = error["message"] or ENGINE_ERROR_MESSAGES["error"]
    add_fields(response, error={"code": code, "message": message})
