"""The `tool_use` blocks and events of /v1/messages, which vLLM converts from chat tool calls."""

import json
import re
from typing import Any

from pydantic_core import from_json

from ...request_context import RequestOptions

_INVALID_ID_CHARACTER = re.compile("[^A-Za-z0-9_-]")


def update_tool_use_event(event: dict[str, Any], options: RequestOptions) -> None:
    """Correct the `content_block_start` event of a `tool_use` block in place."""
    block = event["content_block"]
    block["id"] = build_tool_use_id(block["id"], options)


def build_tool_use_id(call_id: str, options: RequestOptions) -> str:
    """Return `call_id` in the characters that Anthropic accepts, if the prompt restores it.

    With other characters, the conversation could not be continued on Anthropic's API.
    """
    return _INVALID_ID_CHARACTER.sub("_", call_id) if options.restores_call_ids else call_id


def build_tool_input(arguments: str, *, may_be_truncated: bool) -> dict[str, Any]:
    """Parse `arguments` into the `input` object. Truncated arguments give their complete values.

    `may_be_truncated` is false for a call that the client will run, which must not lack a value.
    """
    try:
        allow_partial = may_be_truncated and _is_incomplete_json(arguments)
        value = from_json(arguments or "{}", allow_partial=allow_partial)
    except (ValueError, TypeError):
        value = None
    if not isinstance(value, dict):
        return {"INVALID_JSON": arguments}
    # JSON has no NaN or infinity, so a response that contains one could not be sent.
    tool_input: dict[str, Any] = json.loads(json.dumps(value), parse_constant=str)
    return tool_input


def _is_incomplete_json(arguments: str) -> bool:
    """Return whether no value is complete. An object with trailing text must remain invalid."""
    try:
        json.JSONDecoder().raw_decode(arguments)
    except (ValueError, RecursionError):
        return True
    return False
