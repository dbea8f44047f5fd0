"""Build the parser options from a chat or /v1/responses request, and prepare that request."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import is_a

from ..parsing.parts import ParserOptions
from ..parsing.tools import Tool
from ..prompt.tools import get_call_ids, get_field, get_function_definitions
from ..request_context import OutputConstraint, RequestContext, RequestOptions
from ..server_config import TEMPLATE_FORMAT, ServerConfig
from ..surface.apis import ChatRequest, ResponsesRequest
from ..surface.engine import Tokenizer

_FLUSH_ARGUMENT = "force_nonempty_content"
# The prefix of the structural tag of kimi-strict-tools, which forces markers to be single tokens.
_KPATCH_TAG_PREFIX = '{"kpatch"'


class RequestFields(NamedTuple):
    """The fields of a chat or /v1/responses request that affect how its output is parsed."""

    history: Sequence[Any] = ()
    tools: Sequence[Any] = ()
    tool_choice: str | None = None
    named_tool: str | None = None
    allows_parallel_calls: bool = True
    includes_reasoning: bool = True
    output_constraint: OutputConstraint = "none"
    """The constraint that the client requested, excluding a tool grammar from the server."""
    structural_tag: str = ""
    """The structural tag from the client or from the server."""
    template_arguments: Mapping[str, Any] = {}


def read_request_fields(request: object) -> RequestFields:
    """Return the `RequestFields` of `request`, or the defaults if it belongs to neither API.

    vLLM's parser interfaces can also be called without a request.
    """
    if is_a(request, ChatRequest):
        tool_choice, response_format = request.tool_choice, request.response_format
        return RequestFields(
            request.messages,
            request.tools or (),
            tool_choice if isinstance(tool_choice, str) else None,
            None
            if tool_choice is None or isinstance(tool_choice, str)
            else tool_choice.function.name,
            request.parallel_tool_calls is not False,
            request.include_reasoning,
            *_get_output_constraint(request, response_format.type if response_format else None),
            request.chat_template_kwargs or {},
        )
    if is_a(request, ResponsesRequest):
        # Older releases do not declare the next two fields, and store them in `model_extra`.
        all_fields = {**(request.model_extra or {}), **vars(request)}
        include_reasoning, arguments = (
            all_fields.get("include_reasoning"),
            all_fields.get("chat_template_kwargs"),
        )
        tool_choice = request.tool_choice
        return RequestFields(
            request.input,
            request.tools or (),
            tool_choice if isinstance(tool_choice, str) else None,
            get_field(tool_choice, "name"),
            request.parallel_tool_calls is not False,
            include_reasoning is not False,
            *_get_output_constraint(request, get_field(get_field(request.text, "format"), "type")),
            arguments if isinstance(arguments, Mapping) else {},
        )
    return RequestFields()


def _get_output_constraint(
    request: ChatRequest | ResponsesRequest, format_type: str | None
) -> tuple[OutputConstraint, str]:
    """Return the client's output constraint, and the structural tag or ""."""
    grammar = request.structured_outputs
    tag = (grammar.structural_tag if grammar else None) or ""
    constraint: OutputConstraint = "none"
    if tag or format_type == "structural_tag":
        constraint = "tags"
    elif grammar or format_type not in (None, "text"):
        constraint = "answer"
    context = RequestContext.from_request(request)
    if context is None:
        return constraint, tag
    return context.options.output_constraint or constraint, tag or context.options.extra_tool_tag


def build_parser_options(
    fields: RequestFields, options: RequestOptions, history: Sequence[Any] | None = None
) -> ParserOptions:
    """Return the parser options for a request.

    `history` replaces `fields.history` if the server has stored earlier turns of the conversation.
    """
    parsers, is_structured = options.server.parsers, fields.output_constraint != "none"
    is_forced = bool(fields.tools and (fields.named_tool or fields.tool_choice == "required"))
    # /v1/responses accepts a forced call even if the server has no tool parser.
    parses_calls = parsers.tool is not None or is_forced
    may_call = parses_calls and fields.tool_choice != "none" and bool(fields.tools)
    has_tool_grammar = may_call and bool(
        fields.structural_tag or fields.output_constraint == "tags"
    )
    is_tagged_by_client = has_tool_grammar and fields.output_constraint == "tags"
    arguments = {
        **options.server.template_arguments,
        **options.template_arguments,
        **fields.template_arguments,
    }
    should_flush = not (is_forced or is_structured or arguments.get(_FLUSH_ARGUMENT) is False)
    return ParserOptions(
        parses_reasoning=parsers.reasoning is not None,
        parses_calls=parses_calls,
        includes_reasoning=fields.includes_reasoning,
        flushes_reasoning=options.may_flush_reasoning
        and should_flush
        and options.server.mode.parses_reasoning,
        has_structured_output=is_structured and not (is_forced or is_tagged_by_client),
        has_tool_grammar=has_tool_grammar and not is_tagged_by_client,
        allows_literal_markers=has_tool_grammar
        and not fields.structural_tag.startswith(_KPATCH_TAG_PREFIX),
        tools=build_tools(fields.tools),
        max_calls=(None if fields.allows_parallel_calls else 1) if may_call else 0,
        requires_call=may_call and fields.tool_choice == "required",
        named_tool=fields.named_tool if may_call else None,
        previous_call_ids=get_call_ids(fields.history if history is None else history),
    )


def has_only_format(request: object, options: RequestOptions) -> bool:
    """Return `ParserOptions.has_only_format`. Call this after vLLM has added its tool grammar."""
    return build_parser_options(read_request_fields(request), options, ()).has_only_format


def shorten_structural_tag(tag: str) -> str:
    """Return the prefix of `tag` for which `build_parser_options` gives the same result."""
    return tag[: len(_KPATCH_TAG_PREFIX)]


def build_tools(tools: Sequence[Any]) -> tuple[Tool, ...]:
    """Return one `Tool` for each distinct function name in `tools`."""
    schemas = {
        function.get("name"): function.get("parameters")
        for function in get_function_definitions(tools)
    }
    return tuple(Tool(name, schema) for name, schema in schemas.items() if name)


def prepare_request(request: ChatRequest | ResponsesRequest, tokenizer: Tokenizer) -> None:
    """Make the detokenizer output markers unchanged. Call it before vLLM adds a tool grammar."""
    context = RequestContext.from_request(request) or RequestContext(ServerConfig()).attach_to(
        request
    )
    context.update_options(output_constraint=read_request_fields(request).output_constraint)
    if is_a(request, ChatRequest):
        request.spaces_between_special_tokens = False
    if not set(TEMPLATE_FORMAT.markers).isdisjoint(tokenizer.all_special_tokens):
        request.skip_special_tokens = False
