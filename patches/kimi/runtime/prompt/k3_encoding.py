"""Prepare requests for K3's chat encoder, which replaces the chat template.

vLLM's renderer passes only some fields to the encoder. A system message may declare tools. They are
added to the request's `tools`, so that vLLM validates them, binds them and lets the model call
them, and they are removed from that list before encoding. vLLM preserves a message's tools only for
the `developer` role, which the encoder ignores, so such a message has that role until it reaches
the encoder.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kpatch.api.hooks.declared import Call, around

from ..request_context import RequestContext, get_current_options, replace_template_arguments
from ..server_config import ENCODER_FORMAT, get_server_config
from ..surface.server import ChatParams, Renderer
from . import arguments, k3_efforts, k3_images, k3_results
from .fields import filter_dicts, get_function_name, get_nested

_SYSTEM_ROLES = ("system", "developer")
_ENCODER_ROLES = ("system", "user", "assistant", "tool")
_FUNCTION_FIELD_TYPES = {
    "description": str,
    "parameters": dict,
    "strict": bool,
    "defer_loading": bool,
}


def normalize_request(body: dict[str, Any], context: RequestContext) -> None:
    """Normalize a chat request's `body` in place. Malformed fields are left for vLLM to reject."""
    template_arguments, thinking = body.get("chat_template_kwargs") or {}, body.get("thinking")
    if (
        isinstance(template_arguments, dict)
        and isinstance(thinking, dict)
        and thinking.get("effort")
    ):
        body["chat_template_kwargs"] = {"thinking_effort": thinking["effort"], **template_arguments}
    context.update_options(
        top_level_tool_count=_collect_message_tools(body, inline_roles=_SYSTEM_ROLES)
    )


def set_response_format(body: dict[str, Any], text_format: object) -> None:
    """Pass the `text.format` of a Responses request to the encoder, in the form of chat."""
    template_arguments = body.get("chat_template_kwargs") or {}
    format_type = get_nested(text_format, "type")
    if isinstance(template_arguments, dict) and format_type in ("json_object", "json_schema"):
        response_format = {"type": format_type}
        if format_type == "json_schema":
            response_format["json_schema"] = {"schema": get_nested(text_format, "schema")}
        body["chat_template_kwargs"] = {**template_arguments, "response_format": response_format}


def move_tools_to_top(body: dict[str, Any]) -> None:
    """Move each message's tools to `body["tools"]`, because a chat template reads only that."""
    _collect_message_tools(body, inline_roles=())


def _collect_message_tools(body: dict[str, Any], inline_roles: tuple[str, ...]) -> int | None:
    """Add the messages' tools to `body["tools"]`. Those of `inline_roles` also stay in `messages`.

    Return the number of tools to render at the top of the prompt, or None if no message has any.
    """
    tools = body.get("tools") or []
    if not (
        type(tools) is list
        and any(message.get("tools") for message in filter_dicts(body.get("messages")))
    ):
        return None
    messages, top_tools, inline_tools = [], list[Any](), list[Any]()
    for message in body["messages"]:
        role, declared_tools = get_nested(message, "role"), _pop_tools(message)
        if not declared_tools or role not in _SYSTEM_ROLES or message.get("content"):
            messages.append(message)
        if declared_tools and role in inline_roles:
            # The encoder renders a message's tools or its text, never both.
            messages.append({"role": "developer", "tools": declared_tools})
            inline_tools += declared_tools
        else:
            top_tools += declared_tools
    options = get_current_options()
    lacks_tool_parser = options is not None and options.server.parsers.tool is None
    if lacks_tool_parser and not tools and body.get("tool_choice") in (None, "auto"):
        body["tool_choice"] = "none"  # vLLM rejects "auto" with tools and no tool parser
    _append_new_tools(tools, top_tools)
    top_count = len(tools)
    _append_new_tools(tools, inline_tools)
    body.update(messages=messages or body["messages"], tools=tools or None)
    return top_count


def _pop_tools(message: Any) -> list[dict[str, Any]]:
    """Remove the message's `tools`, and return those that have a name as chat function tools.

    vLLM ignores a malformed tool in a message, but would reject it in the request's own list.
    """
    value = message.pop("tools", None) if isinstance(message, dict) else None
    tools = []
    for tool in filter_dicts(value if isinstance(value, list) else [value]):
        if not isinstance(function := tool.get("function"), dict):
            # The flat format of Responses and Messages.
            function = {key: tool.get(key) for key in ("name", "description", "strict")}
            function["parameters"] = tool.get("parameters") or tool.get("input_schema")
        if function.get("name") and isinstance(function["name"], str):
            valid_fields = {
                key: field
                for key, field in function.items()
                if isinstance(field, _FUNCTION_FIELD_TYPES.get(key, object))
            }
            tools.append({"type": "function", "function": valid_fields})
    return tools


def _append_new_tools(tools: list[Any], declared_tools: list[Any]) -> None:
    """Append each of `declared_tools`, unless it equals the latest definition of its name."""
    latest_definitions = {get_function_name(tool): get_nested(tool, "function") for tool in tools}
    for tool in declared_tools:
        if latest_definitions.get(name := get_function_name(tool)) != tool["function"]:
            latest_definitions[name] = tool["function"]
            tools.append(tool)


def prepare_conversations(
    conversations: Sequence[list[Any]], params: ChatParams
) -> tuple[Sequence[list[Any]], ChatParams]:
    """Prepare the messages for vLLM's parser, which binds the images in their order.

    Messages with tools get the role `developer`, and their tools are removed from `params`.
    """
    conversations = [
        list(map(k3_images.escape_placeholders, k3_results.order_results(messages)))
        for messages in conversations
    ]
    options = get_current_options()
    if options is None or options.top_level_tool_count is None:
        return conversations, params
    tools = params.chat_template_kwargs.get("tools") or []
    converted_conversations = [
        [
            {**message, "role": "developer"}
            if isinstance(message, dict) and message.get("tools")
            else message
            for message in messages
        ]
        for messages in conversations
    ]
    return converted_conversations, replace_template_arguments(
        params, tools=tools[: options.top_level_tool_count] or None
    )


@around
def wrap_encoder(encode: Call) -> Any:
    """Wrap the renderer method that calls the encoder, to adapt its input and support a prefill."""
    renderer: Renderer = encode["self"]
    if not get_server_config(renderer).mode.model_format:
        return encode()
    params = k3_efforts.select_effort(encode, encode["params"])
    if tools := params.chat_template_kwargs.get("tools"):
        params = replace_template_arguments(params, tools=_remove_null_fields(tools))
    for message in encode["conversation"]:
        k3_images.unescape_placeholders(message)
    conversation = list(map(_convert_message, encode["conversation"]))
    continues_last = params.chat_template_kwargs.get("continue_final_message") and conversation
    if prefill := _get_prefill(conversation[-1]) if continues_last else None:
        # The encoder always closes a message, and appends its instructions after the last one.
        conversation.pop()
        params = replace_template_arguments(
            params, add_generation_prompt=True, continue_final_message=False
        )
    prompt = k3_images.encode_with_images(
        conversation,
        lambda messages: encode(conversation=messages, params=params),
        renderer.tokenizer,
    )
    if prefill:
        return prompt + ENCODER_FORMAT.encode_prefill(*prefill, prompt, renderer.tokenizer)
    return prompt


def _convert_message(message: dict[str, Any]) -> dict[str, Any]:
    """Return `message` for the encoder, which skips or rejects a role that it does not know."""
    role = message["role"]
    if role == "developer":
        return {**message, "role": "system", "tools": _remove_null_fields(message.get("tools"))}
    if role not in _ENCODER_ROLES:
        return {**message, "role": "user", "name": message.get("name") or role}
    return arguments.restore_argument_texts(message)


def _remove_null_fields(value: Any) -> Any:
    """Remove the null fields of tools and their functions. A null inside a schema is a value."""
    if isinstance(value, list):
        return list(map(_remove_null_fields, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_null_fields(field) if key == "function" else field
        for key, field in value.items()
        if field is not None
    }


def _get_prefill(message: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the reasoning and content of an assistant message, or None if it has other data."""
    content = message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    is_text_only = all("text" in part for part in parts) and not message.get("tool_calls")
    if message["role"] != "assistant" or not is_text_only:
        return None
    return message.get("reasoning") or "", "".join(part["text"] for part in parts)
