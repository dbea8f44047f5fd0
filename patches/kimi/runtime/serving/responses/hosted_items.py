"""Convert the /v1/responses items of another provider's hosted tools to calls and results."""

import json
from typing import Any

from .. import attachments

Item = dict[str, Any]

_VLLM_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call")
_MCP_ITEM_TYPES = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error", "tools")
_METADATA_FIELDS = ("type", "id", "call_id", "status", "name")


def to_function_items(item: Any) -> list[Any]:
    """Convert a hosted tool's `item` to a call and its result. Return other items unchanged."""
    item_type = str(item.get("type")) if isinstance(item, dict) else ""
    call_type = item_type.removesuffix("_output")
    if call_type in _VLLM_CALL_TYPES or not (
        call_type.endswith("_call") or item_type in _MCP_ITEM_TYPES
    ):
        return [item]
    call_id = item.get("call_id") or item.get("id") or item_type
    fields = {
        key: value
        for key, value in item.items()
        if key not in _METADATA_FIELDS and value is not None
    }
    if item_type != call_type:
        return [_build_output_item(call_id, fields, item)]
    results = {key: fields.pop(key) for key in _RESULT_FIELDS if key in fields}
    if item_type == "image_generation_call" and "result" in results:
        results["result"] = attachments.format_file("image", None, None)
    arguments = fields.get("arguments")
    call = {
        "type": "function_call",
        "call_id": call_id,
        "name": item.get("name") or item_type.removesuffix("_call"),
        "arguments": arguments
        or json.dumps(attachments.remove_opaque_data(fields), ensure_ascii=False),
    }
    # The client ran a call that has a `call_id`, and sends its result as a separate item.
    return [call] if item.get("call_id") else [call, _build_output_item(call_id, results, item)]


def _build_output_item(call_id: object, fields: Item, item: Item) -> Item:
    value = fields["output"] if fields.keys() == {"output"} else fields
    output = attachments.to_json_text(value or item.get("status") or "completed")
    return {"type": "function_call_output", "call_id": call_id, "output": output}
