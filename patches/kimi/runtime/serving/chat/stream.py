"""Streaming chat responses: parse each engine output, and give vLLM's generator its delta."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from kpatch.api.hooks.declared import Call, around, offers

from ...parsing.parts import ParserDelta
from ...surface.apis import ChatRequestWithLogprobIds, DeltaMessage
from ...surface.engine import ChoiceOutput, RequestOutput
from ..choice_parser import ChoiceParser
from ..event_writer import EventWriter, get_event_writer
from ..protocol import build_delta, build_empty_delta
from .chunks import ChoiceSerializer
from .generator import PARSED_PARTS, ChatAdapter, ReasoningCountParser, Results, run_generator
from .generator import restore_finish_reason as restore_finish_reason  # the hook calls it


@around
def wrap_stream(generate: Call) -> Any:
    """Decorate vLLM's streaming generator, which also calls `get_delta`."""
    return run_generator(generate, _send_stream)


def get_delta(output: ChoiceOutput, default: DeltaMessage | None) -> DeltaMessage | None:
    """Return the delta that was parsed from `output`, or `default` if kpatch did not parse it."""
    parts = PARSED_PARTS.get(output, None)
    if parts is None:
        return default
    if parts:
        return build_delta(parts[0])
    # Older generators drop the logprobs of a step that has no delta.
    return build_empty_delta() if output.logprobs else None


def get_ids_to_count(parser: object, token_ids: list[int]) -> Sequence[int]:
    """Return `token_ids` without copying them, if `parser` is kpatch's.

    With running usage, vLLM would copy all the ids of the response at every step.
    """
    return token_ids if isinstance(parser, ReasoningCountParser) else tuple(token_ids)


async def parse_stream(adapter: ChatAdapter, results: Results) -> Results:
    """Yield `results`, after setting the `PARSED_PARTS` of each output."""
    parsers: dict[int, ChoiceParser] = {}
    async for result in results:
        for output in result.outputs:
            PARSED_PARTS.set(output, _parse_output(adapter, parsers, result, output))
        yield result


async def _send_stream(adapter: ChatAdapter, results: Results) -> Results:
    """Write the plain deltas of `results`, and yield a result for each other part."""
    request, writer = adapter.generator_request, _select_writer(adapter)
    parsers: dict[int, ChoiceParser] = {}
    serializers: dict[int, ChoiceSerializer] = {}
    async for result in results:
        for output in result.outputs:
            parts, serializer = _parse_output(adapter, parsers, result, output), None
            if writer:
                if not (serializer := serializers.get(output.index)):
                    serializer = serializers[output.index] = ChoiceSerializer(
                        adapter, writer, output.index, len(result.prompt_token_ids or ())
                    )
                if event := serializer.serialize_output(output, parts):
                    await writer.write_event(event)
                    continue
                if token_ids := serializer.take_token_ids(output):
                    # The generator counts these ids. With logprobs, it would also send a chunk.
                    result.outputs = [_build_silent_output(output, token_ids)]
                    has_logprobs, request.logprobs = request.logprobs, False
                    yield result
                    request.logprobs = has_logprobs
            for split_output in _split_output(output, parts):
                result.outputs = [split_output]
                yield result
            if serializer and parts:
                serializer.select_formatter(output, parts)


def _select_writer(adapter: ChatAdapter) -> EventWriter | None:
    """Return the response's writer, or None if vLLM's generator must receive every output."""
    request = adapter.generator_request
    if offers(request, ChatRequestWithLogprobIds) and request.logprob_token_ids:
        return None  # `top_logprobs` does not limit the number of candidates
    return None if adapter.options.server.may_log_outputs else get_event_writer()


def _parse_output(
    adapter: ChatAdapter,
    parsers: dict[int, ChoiceParser],
    result: RequestOutput,
    output: ChoiceOutput,
) -> list[ParserDelta]:
    """Return the parts of `output`. `parsers` has the parser of each choice that has started."""
    if (parser := parsers.get(output.index)) is None:
        parser = parsers[output.index] = adapter.create_choice_parser(
            result.request_id, result.prompt_token_ids
        )
    parts = parser.parse_delta(output)
    if output.finish_reason is not None:
        adapter.finish_choice(parser, output)
    if output.token_ids and not adapter.options.server.may_log_outputs:
        output.text = ""  # the generator would copy the complete text to append to it
    return parts


def _build_silent_output(output: ChoiceOutput, token_ids: list[int]) -> ChoiceOutput:
    """Return an output of the same choice as `output`, which has `token_ids` and no delta."""
    silent_output = copy.copy(output)
    silent_output.text, silent_output.token_ids = "", token_ids
    silent_output.logprobs = silent_output.finish_reason = None
    PARSED_PARTS.set(silent_output, [])
    return silent_output


def _split_output(output: ChoiceOutput, parts: list[ParserDelta]) -> Iterator[ChoiceOutput]:
    """Yield one output for each part, because only separate chunks keep the parts in order.

    The first output has the tokens, and the last one has the finish reason.
    """
    for part in parts[:-1]:
        next_output = copy.copy(output)
        next_output.text, next_output.token_ids = "", []
        next_output.logprobs = None if output.logprobs is None else []
        output.finish_reason = None
        PARSED_PARTS.set(output, [part])
        yield output
        output = next_output
    PARSED_PARTS.set(output, parts[-1:])
    yield output
