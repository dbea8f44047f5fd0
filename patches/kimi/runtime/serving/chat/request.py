"""Normalize the JSON body of a chat request, so that vLLM's validation drops none of its data."""

from typing import Any

from ...prompt import arguments, k3_encoding, text_joining, tool_results
from ...prompt.fields import filter_dicts, get_nested
from ...request_context import RequestContext
from .. import attachments

_REASONING_PART_TYPES = ("thinking", "reasoning")


def normalize_request(body: dict[str, Any], http_request: object, context: RequestContext) -> None:
    """Normalize `body` in place. Malformed values are left for vLLM to reject."""
    for message in filter_dicts(body.get("messages")):
        role = message.get("role")
        if isinstance(content := message.get("content"), list):
            message["content"] = list(map(_normalize_content_part, content))
        if role == "function":
            message.update(role="tool", tool_call_id=str(message.get("name")))
            message["content"] = message.get("content") or ""
        elif role == "assistant":
            call = message.pop("function_call", None)
            if isinstance(get_nested(call, "name"), str):
                tool_call = {"id": call["name"], "function": call}
                message["tool_calls"] = message.get("tool_calls") or [tool_call]
            # Clients that rebuild a message from its fields omit vLLM's `reasoning` field.
            _normalize_tool_calls(message, from_this_server="reasoning" in message)
            _normalize_reasoning(message)
    _fill_missing_call_ids(filter_dicts(body.get("messages")))
    context.update_options(continues_last_message=_has_partial_last_message(body))
    model_format = context.options.server.mode.model_format
    if model_format and not model_format.has_template:
        k3_encoding.normalize_request(body, context)
    else:
        k3_encoding.move_tools_to_top(body)


def _has_partial_last_message(body: dict[str, Any]) -> bool:
    """Return whether the last message has Moonshot's `partial` flag, so the model continues it."""
    last_message = (filter_dicts(body.get("messages")) or [{}])[-1]
    is_assistant_text = last_message.get("role") == "assistant" and not last_message.get(
        "tool_calls"
    )
    return is_assistant_text and last_message.get("partial") is True


def _fill_missing_call_ids(messages: list[dict[str, Any]]) -> None:
    """Set each missing `tool_call_id` to the id of the next tool call that has no result."""
    result_indexes = [
        index
        for index, message in enumerate(messages)
        if message.get("role") == "tool" and message.get("tool_call_id") is None
    ]
    if not result_indexes:
        return
    # `tool_calls` has not been validated yet.
    history = [
        {**message, "tool_calls": filter_dicts(message.get("tool_calls"))} for message in messages
    ]
    pairs = tool_results.pair_results(history, infers_unknown_ids=False)
    for index in result_indexes:
        call = tool_results.get_call(history, pairs[index]) if index in pairs else {}
        messages[index]["tool_call_id"] = call.get("id") or ""


def _normalize_content_part(part: Any) -> Any:
    """Convert a string, a tool reference or a file to a text part. Other parts are unchanged."""
    if not isinstance(part, dict):
        return text_joining.to_text_part(part) if isinstance(part, str) else part
    if part.get("type") == "tool_reference":
        return text_joining.to_text_part(attachments.format_tool_reference(part))
    if not isinstance(file := part.get("file"), dict):
        return part
    return text_joining.to_text_part(
        attachments.format_file(file.get("filename"), None, file.get("file_data"))
    )


def _normalize_tool_calls(message: dict[str, Any], *, from_this_server: bool) -> None:
    """Fill in the missing `type` and `id` of each tool call, and serialize its arguments."""
    for call in filter_dicts(message.get("tool_calls")):
        if isinstance(function := call.get("function"), dict):
            call["type"] = call.get("type") or "function"
            call["id"] = call.get("id") or ""
            function["arguments"] = arguments.serialize_arguments(
                function.get("arguments"), from_this_server=from_this_server, call_id=call["id"]
            )


def _normalize_reasoning(message: dict[str, Any]) -> None:
    """Set `message["reasoning"]`, and remove the reasoning parts from the content.

    Some clients send the reasoning in several fields, so the first non-empty one is used.
    """
    reasoning_parts = []
    if isinstance(content := message.get("content"), list):
        reasoning_parts = [
            part for part in filter_dicts(content) if part.get("type") in _REASONING_PART_TYPES
        ]
        message["content"] = [
            part for part in content if get_nested(part, "type") not in _REASONING_PART_TYPES
        ]
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if not reasoning and (
        blocks := reasoning_parts
        or message.get("thinking_blocks")
        or message.get("reasoning_details")
    ):
        reasoning = text_joining.join_reasoning(filter_dicts(blocks))
    if isinstance(reasoning, str):
        message["reasoning"] = reasoning
