"""Attach the tool tag to a request, in place of vLLM's grammar. This runs in the API server."""

import enum
from typing import Any, cast

from kpatch.api.hooks.declared import is_a, offers, real

from ...prompt.tools import get_function_definitions
from ...request_context import RequestContext
from ...server_config import TEMPLATE_FORMAT, get_server_config, is_kpatch_parser
from ...surface import tools as surface
from ...surface.apis import ChatRequest, ResponsesRequest
from ...surface.engine import StructuredOutputs, Tokenizer
from ...surface.parsers import CombinedParser, ToolParser
from .limits import find_exceeded_limit
from .policy import (
    StrictLevel,
    build_tool_constraint,
    get_environment_level,
    is_enforcement_disabled,
)
from .tag import TOOL_TAG_KEY, get_tool_tag, serialize_tag

_Request = ChatRequest | ResponsesRequest
_MARKERS = TEMPLATE_FORMAT.markers
_REQUIRED_TOKENS = (
    _MARKERS.section_begin,
    _MARKERS.call_begin,
    _MARKERS.arguments_begin,
    _MARKERS.call_end,
    _MARKERS.section_end,
    "\u0120",  # a space, in a byte-level vocabulary
)


def constrain_request(parser: CombinedParser, request: _Request) -> bool:
    """Attach the tool tag to `request` if it needs one, and return whether it has the tag."""
    tool_parser = next((part for part in vars(parser).values() if is_a(part, ToolParser)), None)
    if not (tool_parser and is_kpatch_parser(tool_parser)):
        return False
    flag = parser.tool_strict_level if offers(parser, surface.ParserWithLevel) else None
    level = StrictLevel(flag.value) if isinstance(flag, enum.Enum) else get_environment_level()
    return _attach_tool_tag(request, tool_parser.model_tokenizer, level, can_force=True)


def constrain_request_by_tool_parser(parser: ToolParser, request: _Request) -> bool:
    """Attach the tool tag in releases up to 0.23, and return whether `request` has it.

    The generators of those releases parse a forced call as plain JSON. A forced call is therefore
    constrained only if kpatch's parsers handle the output.
    """
    context = RequestContext.from_request(request)
    can_force = context is not None and context.options.server.parsers.are_all_kpatch
    return is_kpatch_parser(parser) and _attach_tool_tag(
        request, parser.model_tokenizer, get_environment_level(), can_force=can_force
    )


def check_tool_limits(handler: surface.Handler, request: _Request) -> object:
    """Return an error response if the request's tools exceed a size limit, or else None."""
    should_check = (
        is_kpatch_parser(get_server_config(handler).parsers.tool) and not is_enforcement_disabled()
    )
    if should_check and (message := find_exceeded_limit(request.tools or ())):
        return handler.create_error_response(f"{message} Send fewer or smaller tools.")
    return None


def _attach_tool_tag(
    request: _Request, tokenizer: Tokenizer, level: StrictLevel, *, can_force: bool
) -> bool:
    if get_tool_tag(request.structured_outputs):
        return True
    vocabulary = tokenizer.get_vocab()
    if (
        not request.tools
        or is_enforcement_disabled()
        or any(token not in vocabulary for token in _REQUIRED_TOKENS)
    ):
        return False
    choice: Any = request.tool_choice
    format_type = _get_format_type(request)
    tool_constraint = build_tool_constraint(
        get_function_definitions(request.tools),
        choice if choice is None or isinstance(choice, str) else choice.model_dump(),
        level,
        allows_parallel_calls=request.parallel_tool_calls is not False,
        has_format=format_type != "text",
    )
    # A structural tag from the client already defines where calls are allowed.
    if tool_constraint is None or not (
        can_force if tool_constraint.is_forced else format_type != "structural_tag"
    ):
        return False
    tag = serialize_tag(tool_constraint)
    if format_type != "text" and not tool_constraint.is_forced:
        extras = cast(surface.ChatExtras | surface.ResponsesExtras, request)
        extras.vllm_xargs = {**(extras.vllm_xargs or {}), TOOL_TAG_KEY: tag}
        if context := RequestContext.from_request(request):
            context.update_options(extra_tool_tag=tag)
        return True
    if is_a(request, ChatRequest):
        request.response_format = None
    elif is_a(request, ResponsesRequest) and request.text:
        request.text = request.text.model_copy(update={"format": None})
    request.structured_outputs = real(StructuredOutputs)(structural_tag=tag)
    return True


def _get_format_type(request: _Request) -> str:
    """Return the type of the requested output format, or `text` if there is none."""
    if constraint := request.structured_outputs:
        return "structural_tag" if constraint.structural_tag else "grammar"
    output_format: Any = None
    if is_a(request, ChatRequest):
        output_format = request.response_format
    elif is_a(request, ResponsesRequest) and request.text:
        output_format = request.text.format
    return str(output_format.type) if output_format else "text"
