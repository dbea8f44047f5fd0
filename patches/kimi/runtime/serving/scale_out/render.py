"""The /render endpoints: prepare a request as the handler of its API does."""

from typing import Any

from kpatch.api.hooks.declared import Call, around, is_a

from ...prompt.tools import get_call_ids
from ...request_context import RequestContext
from ...server_config import OutputParser, get_server_config
from ...surface.scale_out import GenerateRequest, RenderHandler
from ..handler_hooks import call_handler
from ..parser_options import has_only_format, read_request_fields, shorten_structural_tag
from ..stop_strings import get_filter_start_state
from . import rendered_options


@around
async def wrap_handler(render: Call) -> Any:
    """Decorate a render handler, and add the options that the generate server needs."""
    handler: RenderHandler = render["self"]
    rendered, server = await call_handler(render), get_server_config(handler)
    if server.mode.output_parser is not OutputParser.KPATCH or not is_a(rendered, GenerateRequest):
        return rendered
    if rendered.parse_context:
        fields = read_request_fields(render["request"])
        parsing_options = rendered_options.ParsingOptions(
            output_constraint=fields.output_constraint,
            structural_tag_prefix=shorten_structural_tag(fields.structural_tag),
            previous_call_ids=get_call_ids(fields.history),
        )
        rendered_options.set_parsing_options(rendered.parse_context, parsing_options)
    if rendered.sampling_params.stop:
        tokenizer = handler.online_renderer.renderer.get_tokenizer()
        start_state = get_filter_start_state(rendered.token_ids, server, tokenizer)
        context = RequestContext.from_request(render["request"]) or RequestContext(server)
        stop_options = rendered_options.StopFilterOptions(
            start_state=start_state,
            has_only_format=has_only_format(render["request"], context.options),
        )
        rendered_options.set_stop_filter_options(rendered.sampling_params, stop_options)
    return rendered
