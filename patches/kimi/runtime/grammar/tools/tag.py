"""The constraint on a request's tool calls, and the structural tag that sends it to the engine.

vLLM's `sampling_params` imports this module, so it must not import anything that is slow to load.
"""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from ...surface.engine import StructuredOutputs

if TYPE_CHECKING:
    from ...parsing.interface import Markers

TOOL_TAG_KEY = "kpatch_tools"
"""The tag's key in `extra_args`, used if a response format occupies `structured_outputs`."""

_SIGNATURE = '{"kpatch": 1, '
_MAX_TAG_LENGTH = 32_000_000  # generated tags are shorter, but a client can send a tag too
_NAME_PREFIX = "functions."


class ToolConstraint(NamedTuple):
    """The tools that may be called, whether a call is forced, and whether only one is allowed."""

    schemas: dict[str, Any]
    """The schema of the arguments, for each tool that may be called."""
    is_forced: bool
    is_single: bool


def is_tool_tag(tag: str | None) -> bool:
    return tag is not None and tag.startswith(_SIGNATURE)


def get_tool_tag(constraint: StructuredOutputs | None) -> str | None:
    """Return the structural tag of `constraint` if it is a tool tag, or else None."""
    tag = constraint.structural_tag if constraint else None
    return tag if is_tool_tag(tag) else None


def serialize_tag(tool_constraint: ToolConstraint) -> str:
    """Return the tag in xgrammar's format, which an engine without this patch can enforce too."""
    markers = _get_markers()
    calls = {
        "type": "tags_with_separator",
        "tags": [
            _build_call_tag(name, schema, markers)
            for name, schema in tool_constraint.schemas.items()
        ],
        "separator": "",
        "at_least_one": True,
        "stop_after_first": tool_constraint.is_single,
    }
    section = {
        "type": "tag",
        "begin": markers.section_begin,
        "content": calls,
        "end": markers.section_end,
    }
    response = {
        "type": "triggered_tags",
        "triggers": [markers.section_begin],
        "tags": [section],
        "at_least_one": tool_constraint.is_forced,
        "stop_after_first": tool_constraint.is_forced or tool_constraint.is_single,
    }
    return _SIGNATURE + json.dumps({"type": "structural_tag", "format": response})[1:]


def parse_tag(tag: str) -> ToolConstraint:
    """Parse a tag that `serialize_tag` returned."""
    if len(tag) > _MAX_TAG_LENGTH:
        raise ValueError(f"the structural tag is longer than {_MAX_TAG_LENGTH:,} characters")
    response = json.loads(tag)["format"]
    calls = response["tags"][0]["content"]
    name_offset = len(_get_markers().call_begin + _NAME_PREFIX)
    schemas = {
        call["begin"][name_offset:-1]: call["content"]["elements"][-1]["json_schema"]
        for call in calls["tags"]
    }
    return ToolConstraint(schemas, response["at_least_one"], calls["stop_after_first"])


def _build_call_tag(name: str, schema: Any, markers: "Markers") -> dict[str, Any]:
    elements = [
        {"type": "regex", "pattern": "[0-9]+"},
        {"type": "const_string", "value": markers.arguments_begin},
        {"type": "json_schema", "json_schema": schema},
    ]
    content = {"type": "sequence", "elements": elements}
    begin = f"{markers.call_begin}{_NAME_PREFIX}{name}:"
    return {"type": "tag", "begin": begin, "content": content, "end": markers.call_end}


def _get_markers() -> "Markers":
    from ...server_config import TEMPLATE_FORMAT  # imported late, because it loads the parsers

    return TEMPLATE_FORMAT.markers
