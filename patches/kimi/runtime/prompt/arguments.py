"""Serialize the arguments of previous tool calls for the prompt.

vLLM parses the arguments, and the chat template serializes them again in a standard format. The
model's original text is better, because the prompt then extends the model's output. But some
clients also parse the arguments and send the output of their JSON library. For those clients, the
standard format is more likely to match the original text.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from ..request_context import get_current_options
from ..server_config import ENCODER_FORMAT
from .fields import get_nested

_STRING_ARGUMENTS_TEST = re.compile(r"""arguments['"\]\s]* is string""")
_COMPACT_JSON_PREFIX = re.compile(r'\{"[^"]*":\S')
_GENERATED_K3_CALL_ID = re.compile("call_[0-9a-f]{24}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_serialize_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class ParsedArguments(dict[str, Any]):
    """Parsed arguments with their original JSON `text`. vLLM passes the object on unchanged."""

    text: str

    @classmethod
    def from_text(cls, value: dict[str, Any], text: str) -> "ParsedArguments":
        arguments = cls(value)
        arguments.text = text
        return arguments


def serialize_arguments(arguments: object, *, from_this_server: bool, call_id: object = "") -> str:
    """Return `arguments` as the JSON text to render. vLLM's request models also require text."""
    if isinstance(arguments, dict):
        return _serialize_standard(arguments)
    if not isinstance(arguments, str):
        return "{}"
    if not from_this_server and (_COMPACT_JSON_PREFIX.match(arguments) or "\\u" in arguments):
        if call_id and _is_foreign_k3_call(call_id):
            return arguments
        value = parse_arguments(arguments)
        if arguments in (_serialize_compact(value), json.dumps(value)):
            return _serialize_standard(value)
    return arguments


def parse_arguments(arguments: object) -> dict[str, Any]:
    """Return `arguments` as a dict, which is empty if they are not a valid JSON object."""
    if not isinstance(arguments, str):
        return arguments if isinstance(arguments, dict) else {}
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return ParsedArguments.from_text(value, arguments.strip()) if isinstance(value, dict) else {}


def parse_reserialized_arguments(arguments: object) -> dict[str, Any]:
    """Parse `arguments` that vLLM's converter serialized, because the client sent an object."""
    return parse_arguments(serialize_arguments(arguments, from_this_server=False))


def wrap_apply_chat_template(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `apply_chat_template` to pass arguments as their text, if the template accepts it."""
    return functools.partial(_apply_with_argument_text, apply)


def restore_argument_texts(message: dict[str, Any]) -> dict[str, Any]:
    """Return `message` with the original JSON text as the arguments of each tool call."""
    if tool_calls := _get_tool_calls(message):
        return {**message, "tool_calls": list(map(_restore_argument_text, tool_calls))}
    return message


def _apply_with_argument_text(
    apply: Callable[..., Any], /, conversation: list[Any], *args: Any, **options: Any
) -> Any:
    calls = (call for message in conversation for call in _get_tool_calls(message))
    has_parsed_arguments = any(
        isinstance(get_nested(call, "function", "arguments"), ParsedArguments) for call in calls
    )
    if has_parsed_arguments and _STRING_ARGUMENTS_TEST.search(options.get("chat_template") or ""):
        conversation = list(map(restore_argument_texts, conversation))
    return apply(conversation, *args, **options)


def _is_foreign_k3_call(call_id: object) -> bool:
    """Return whether the server runs K3, and did not generate the call with this id.

    No cached output can match such a call, so the encoder gets its arguments unchanged.
    """
    options = get_current_options()
    is_k3 = options is not None and options.server.mode.model_format is ENCODER_FORMAT
    return is_k3 and not _GENERATED_K3_CALL_ID.fullmatch(str(call_id))


def _serialize_standard(value: dict[str, Any]) -> str:
    """Serialize `value` as the chat template does.

    Lone surrogates stay escaped, because tokenizers reject them.
    """
    text = json.dumps(value, ensure_ascii=False)
    return json.dumps(value) if _SURROGATE.search(text) else text


def _get_tool_calls(message: dict[str, Any]) -> list[Any]:
    return message.get("tool_calls") or []


def _restore_argument_text(call: Any) -> Any:
    arguments = get_nested(call, "function", "arguments")
    if not isinstance(arguments, ParsedArguments):
        return call
    return {**call, "function": {**call["function"], "arguments": arguments.text}}
