"""/inference/v1/generate: filter stop strings, and parse the output in the mode `derender`."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import AttachedAttribute, Call, around, is_a

from ...request_context import RequestContext, open_request_context
from ...server_config import OutputParser, get_server_config
from ...surface.apis import DeltaMessage
from ...surface.engine import ChoiceOutput
from ...surface.scale_out import (
    ChatRequest,
    GenerateHandler,
    GenerateRequest,
    ParsedResponse,
    StreamProcessor,
)
from ..chat.generator import PARSED_PARTS, ChatAdapter, ReasoningCountParser
from ..chat.response import fill_message, parse_last_result
from ..chat.stream import parse_stream
from ..parser_options import build_parser_options, read_request_fields
from ..protocol import build_merged_delta
from ..stop_strings import attach_stop_filter
from .derenderer import copy_without_parsers
from .rendered_options import ParsingOptions, get_parsing_options, pop_stop_filter_options


class _ParsingInputs(NamedTuple):
    context: RequestContext
    options: ParsingOptions


_PARSING_INPUTS = AttachedAttribute[_ParsingInputs]("parsing_inputs")
"""Set on a request whose output kpatch parses."""


@around
async def wrap_handler(serve: Call) -> Any:
    """Decorate `serve_tokens`, and read the options that /render added to the request."""
    handler: GenerateHandler = serve["self"]
    request: GenerateRequest = serve["request"]
    server = get_server_config(handler)
    has_kpatch_parser = server.mode.output_parser is OutputParser.KPATCH
    if not (server.mode.model_format or has_kpatch_parser):
        return await serve()
    with open_request_context(server) as context:
        try:
            if stop_options := pop_stop_filter_options(request.sampling_params):
                attach_stop_filter(
                    request.sampling_params,
                    server,
                    stop_options.start_state,
                    has_only_format=stop_options.has_only_format,
                )
            if has_kpatch_parser and request.output_mode == "derender" and request.parse_context:
                options = get_parsing_options(request.parse_context, len(request.token_ids))
                _PARSING_INPUTS.set(request, _ParsingInputs(context, options))
        except ValueError as error:
            return handler.create_error_response(str(error))
        return await serve()


@around
async def wrap_response(generate: Call) -> Any:
    """Decorate vLLM's non-streaming generator."""
    if (inputs := _PARSING_INPUTS.get(generate["request"], None)) is None:
        return await generate()
    handler: GenerateHandler = copy.copy(generate["self"])
    adapter = _create_adapter(handler, generate["derender_request"], *inputs)
    handler.online_derenderer = copy_without_parsers(handler.online_derenderer)
    response = await generate(
        self=handler, result_generator=parse_last_result(adapter, generate["result_generator"])
    )
    if is_a(response, ParsedResponse):
        for choice, parts in zip(response.choices, adapter.state.choice_parts, strict=True):
            fill_message(choice.message, parts)
    return response


@around
def wrap_stream(generate: Call) -> Any:
    """Decorate vLLM's streaming generator, which also calls `get_delta`."""
    if (inputs := _PARSING_INPUTS.get(generate["request"], None)) is None:
        return generate()
    handler: GenerateHandler = generate["self"]
    processors: list[StreamProcessor] = generate["processors"]
    for processor in processors:
        processor.parser = ReasoningCountParser(handler.online_derenderer.renderer.get_tokenizer())
    adapter = _create_adapter(handler, processors[0].request, *inputs)
    results = parse_stream(adapter, generate["result_generator"])
    return generate(result_generator=results)


def get_delta(output: ChoiceOutput, default: DeltaMessage | None) -> DeltaMessage | None:
    """Return the delta that was parsed from `output`, or `default` if kpatch did not parse it."""
    parts = PARSED_PARTS.get(output, None)
    return default if parts is None else build_merged_delta(parts)


def _create_adapter(
    handler: GenerateHandler, request: ChatRequest, context: RequestContext, options: ParsingOptions
) -> ChatAdapter:
    """Return the adapter for `request`, which vLLM built from `parse_context`."""
    fields = read_request_fields(request)._replace(
        output_constraint=options.output_constraint, structural_tag=options.structural_tag_prefix
    )
    parser_options = replace(
        build_parser_options(fields, context.options), previous_call_ids=options.previous_call_ids
    )
    tokenizer = handler.online_derenderer.renderer.get_tokenizer()
    return ChatAdapter(context.attach_to(request), request, tokenizer, parser_options)
