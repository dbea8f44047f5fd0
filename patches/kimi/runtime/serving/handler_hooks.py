"""Shared by the API adapters: open a request's context, and bypass vLLM's parsers."""

from collections.abc import MutableMapping
from typing import Any

from kpatch.api.hooks.declared import Call, around, real

from ..request_context import RequestContext, open_request_context
from ..server_config import OutputParser, get_server_config
from ..surface import server as surface
from ..surface.engine import SamplingParams
from . import stop_strings
from .parser_options import has_only_format, read_request_fields


async def call_handler(create: Call) -> Any:
    """Call a chat or Responses handler, with a `RequestContext` if kpatch parses the output."""
    server, request = get_server_config(create["self"]), create["request"]
    if server.mode.output_parser is OutputParser.VLLM:
        return await create()
    with open_request_context(server) as context:
        attach_request_context(context, request)
        return await create()


def attach_request_context(context: RequestContext, request: object) -> None:
    """Attach `context` to `request`. Call this before vLLM adds a tool grammar to the request."""
    context.attach_to(request)
    context.update_options(output_constraint=read_request_fields(request).output_constraint)


@around
def wrap_sampling_params(convert: Call) -> SamplingParams:
    """Decorate `to_sampling_params`, to configure the detokenizer for Kimi.

    By default it puts spaces around markers, and finds stop strings in the reasoning.
    """
    parameters: SamplingParams = convert()
    if context := RequestContext.from_request(convert["self"]):
        server = context.options.server
        parameters.spaces_between_special_tokens = False
        if (model_format := server.mode.model_format) and not model_format.has_kpatch_parsers:
            parameters.skip_special_tokens = False  # vLLM's parsers set this only for some requests
        if parameters.stop:
            stop_strings.attach_stop_filter(
                parameters,
                server,
                has_only_format=has_only_format(convert["self"], context.options),
            )
    return parameters


def get_adapter_context(handler: object, request: object, **changes: Any) -> RequestContext | None:
    """Return the request's context with its final options, or None if no adapter parses the output.

    The context is created here for a caller that skips the handler's entry point. `changes` are
    applied to the options.
    """
    server = get_server_config(handler)
    if server.mode.output_parser is not OutputParser.KPATCH:
        return None
    context = RequestContext.from_request(request) or RequestContext(server).attach_to(request)
    context.update_options(server=server, **changes)
    return context


def remove_parsers(namespace: MutableMapping[str, Any], replacement: object = None) -> None:
    """Remove vLLM's parsers from `namespace`, which holds attributes or arguments.

    Parsers are matched by type, because their names differ between releases. `replacement` replaces
    an instance of vLLM's combined parser, and the class of `replacement` replaces that parser's
    class.
    """
    parser_classes = real(surface.ReasoningParser), real(surface.ToolParser)
    for name, value in namespace.items():
        value_class = value if isinstance(value, type) else type(value)
        if issubclass(value_class, parser_classes):
            namespace[name] = None
        elif issubclass(value_class, real(surface.CombinedParser)):
            namespace[name] = (
                type(replacement) if replacement and value_class is value else replacement
            )
