"""Correct the tools and the response format that vLLM's K3 grammar is built from.

This runs in the API server, on copies. The request, and therefore the prompt, is unchanged.
"""

import json
import logging
from typing import Any

from kpatch.api.hooks.declared import Call, around, real

from ..request_context import get_current_options
from ..server_config import ENCODER_FORMAT
from ..surface.engine import StructuredOutputs
from ..surface.grammar import TaggedToolParser, ToolStrictLevel
from .dereferencing import ALTERNATIVES_KEY, dereference_parameters

logger = logging.getLogger(__name__)

_MAX_COST = 6_000_000  # for all tools of a request: about 40,000 subschemas
_VALUE_FORMAT_TYPES = ("json_schema", "regex", "grammar", "or")  # `or` is a choice
_TAG_BACKENDS = ("auto", "xgrammar")  # the backends that compile K3's structural tag
_WHITESPACE = r"[ \t\r\n]{0,16}"


class _CostLimit:
    def __init__(self) -> None:
        self._total_cost = 0

    def add_cost(self, cost: int) -> None:
        self._total_cost += cost
        if self._total_cost > _MAX_COST:
            raise RuntimeError("the request's schemas are too large with their references resolved")


def dereference_tools(tools: list[Any]) -> list[Any]:
    """Return xgrammar's `tools`, with references resolved and unions split in strict tools."""
    limit = _CostLimit()
    return [_dereference_tool(tool, limit) for tool in tools]


def _dereference_tool(tool: Any, limit: _CostLimit) -> Any:
    from xgrammar import Grammar

    function = tool.function
    if function.strict is False or not _needs_conversion(function.parameters):
        return tool
    try:
        parameters = dereference_parameters(function.parameters, limit.add_cost)
        # vLLM would reject a request that it serves while these arguments are unconstrained.
        for argument in parameters["properties"].values():
            for schema in argument.get(ALTERNATIVES_KEY, [argument]):
                if schema.get("type", "string") not in ("string", "null"):
                    Grammar.from_json_schema(json.dumps(schema))
    except RuntimeError as error:  # also RecursionError, and the errors of xgrammar
        logger.warning(
            "The grammar of the tool %r does not constrain the arguments behind `$ref` or "
            "without a single `type`: %r",
            function.name,
            str(error).strip()[:300],
        )
        return tool
    function = function.model_copy(update={"parameters": parameters})
    return tool.model_copy(update={"function": function})


def _needs_conversion(parameters: Any) -> bool:
    """Return whether `parameters` has a reference, or an argument without a single `type`."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schemas = properties.values() if isinstance(properties, dict) else ()
    return '"$ref"' in json.dumps(parameters) or any(
        isinstance(schema, dict) and not isinstance(schema.get("type"), str) for schema in schemas
    )


@around
def wrap_argument_tag(build_tag: Call) -> Any:
    """Decorate `_k3_argument_tag`, so that a split argument has one tag for each alternative."""
    from xgrammar.structural_tag import OptionalFormat, OrFormat, RegexFormat, SequenceFormat

    schema = build_tag["schema"]
    if not (isinstance(schema, dict) and isinstance(schema.get(ALTERNATIVES_KEY), tuple)):
        return build_tag()
    tags = []
    for alternative in schema[ALTERNATIVES_KEY]:
        tag = build_tag(schema=alternative)
        if alternative["type"] == "integer":  # xgrammar would mask the point in `20.0`
            fraction = OptionalFormat(content=RegexFormat(pattern=r"\.0{1,16}"))
            tag.content = SequenceFormat(elements=[tag.content, fraction])
        tags.append(tag)
    return OrFormat(elements=tags)


def get_strict_level(
    tool_parser: TaggedToolParser, auto_format: StructuredOutputs | None, level: int | None
) -> int | None:
    """Return the strict level of a request, for the server's `level`.

    `auto_format` is the request's response format if `tool_choice` is "auto". vLLM allows calls
    beside it only with a tool grammar. The level `function` adds one with unconstrained arguments.
    """
    # A structural tag from the client already defines where calls are allowed.
    if not (auto_format and _is_k3(tool_parser)) or auto_format.structural_tag:
        return level
    if (options := get_current_options()) and options.server.grammar_backend not in _TAG_BACKENDS:
        return level
    function_level: int = real(ToolStrictLevel).FUNCTION
    return max(level or function_level, function_level)


def correct_alternatives(tool_parser: TaggedToolParser, alternatives: Any) -> Any:
    """Correct vLLM's `alternatives` of tool calls and a response format, so that neither is forced.

    In vLLM's version, only the calls match K3's `response` tags, leading whitespace, or text that
    violates the format. Each of them would force a call.
    """
    from xgrammar import structural_tag as formats

    calls, content = alternatives.elements
    if not _is_k3(tool_parser) or content.type not in _VALUE_FORMAT_TYPES:
        return alternatives
    before, after = (
        formats.OptionalFormat(
            content=formats.OrFormat(
                elements=[formats.ConstStringFormat(value=tag) for tag in tags]
            )
        )
        for tags in ENCODER_FORMAT.content_delimiters
    )
    # Whitespace would violate any other format.
    whitespace = [formats.RegexFormat(pattern=_WHITESPACE)] if content.type == "json_schema" else []

    def remove_text(element: Any) -> Any:
        if element.type != "tag" or element.content.type != "any_text":
            return element
        end = formats.ConstStringFormat(value=element.end)
        return formats.SequenceFormat(elements=[*whitespace, end])

    branches = (list(map(remove_text, calls.elements)), [before, *whitespace, content, after])
    return formats.OrFormat(
        elements=[formats.SequenceFormat(elements=branch) for branch in branches]
    )


def _is_k3(tool_parser: TaggedToolParser) -> bool:
    return tool_parser.structural_tag_model in ENCODER_FORMAT.model_types
