"""Normalize /v1/responses input items to a form that every release converts without loss.

vLLM reads only the first content part of an item, and the type that pydantic selects for a dict
depends on which fields the client omitted. Assistant items are therefore built here as objects.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from openai.types import responses as api

from ...prompt import arguments, text_joining
from ...prompt.fields import filter_dicts
from .. import attachments
from . import hosted_items

_UNFINISHED_STATUSES = ("in_progress", "incomplete")
_OMITTED = object()


def normalize_items(items: Iterable[Any]) -> list[Any]:
    """Normalize `items`, and omit empty reasoning. vLLM validates unknown and malformed items."""
    result = []
    for item in itertools.chain.from_iterable(map(hosted_items.to_function_items, items)):
        with contextlib.suppress(ValueError):
            item = _normalize_item(item) if isinstance(item, dict) else item
        if item is not _OMITTED:
            result.append(item)
    return result


def _normalize_item(item: dict[str, Any]) -> object:
    item_type = item.get("type") or "message"
    if item_type == "reasoning":
        return _build_reasoning_item(item)
    if item_type == "function_call":
        return _build_function_call(item)
    if item_type == "custom_tool_call":
        return _select_fields(item, "type", "call_id", "name", "namespace", "input")
    if item_type in ("function_call_output", "custom_tool_call_output"):
        return {
            **_select_fields(item, "type", "call_id"),
            "output": _normalize_content(item.get("output")),
        }
    if item_type == "agent_message":
        return _build_input_message({**item, "role": "user"})
    if item_type == "message" and item.get("role") == "assistant":
        return _build_assistant_message(item)
    if item_type == "message" and item.get("role") in ("user", "system", "developer"):
        return _build_input_message(item)
    return item


def _select_fields(item: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: item[key] for key in keys if item.get(key) is not None}


def _build_reasoning_item(item: dict[str, Any]) -> object:
    """Keep only the text. This model cannot read another provider's encrypted content."""
    text = _extract_text(item.get("content")) or _extract_text(item.get("summary"), "\n\n".join)
    if not text:
        return _OMITTED
    content: Any = [{"type": "reasoning_text", "text": text}]
    return api.ResponseReasoningItem(
        type="reasoning", summary=[], content=content, **_build_status_fields(item)
    )


def _build_assistant_message(item: dict[str, Any]) -> object:
    content = item.get("content")
    if (text := _extract_text(content)) is None:
        if not isinstance(content, list):
            return item
        # vLLM would keep only the first part.
        text = text_joining.join_texts(
            text_joining.get_text(content_part) or attachments.to_json_text(content_part)
            for content_part in content
        )
    text_part = api.ResponseOutputText(type="output_text", text=text, annotations=[])
    return api.ResponseOutputMessage(
        type="message", role="assistant", content=[text_part], **_build_status_fields(item)
    )


def _build_function_call(item: dict[str, Any]) -> object:
    call_id = item.get("call_id") or item.get("id") or ""
    # Clients that rebuild the items of a response do not send `status` back.
    text = arguments.serialize_arguments(
        item.get("arguments"), from_this_server=bool(item.get("status")), call_id=call_id
    )
    fields = {**item, **_build_status_fields(item), "call_id": call_id, "arguments": text}
    return api.ResponseFunctionToolCall.model_validate(fields)


def _build_input_message(item: dict[str, Any]) -> object:
    # "system" is reserved for `instructions`, the only input that the next response omits.
    role = "user" if item["role"] == "user" else "developer"
    return {"type": "message", "role": role, "content": _normalize_content(item.get("content"))}


def _normalize_content(content: object) -> object:
    return list(map(_normalize_content_part, content)) if isinstance(content, list) else content


def _normalize_content_part(part: object) -> object:
    if not isinstance(part, dict):
        return part
    part_type = part.get("type")
    if part_type == "input_image":
        return {**part, "detail": part.get("detail") or "auto"}
    if part_type == "input_file":
        name, url, data = part.get("filename"), part.get("file_url"), part.get("file_data")
        if attachments.is_data_url(url):
            url, data = None, data or url
        text: object = attachments.format_file(name or url, None, data)
    elif (
        part_type == "encrypted_content"
    ):  # Codex's agents put plain text there for other providers
        text = part.get(part_type)
    elif (text := text_joining.get_text(part)) is None:
        return part
    return {"type": "input_text", "text": text}


def _build_status_fields(item: dict[str, Any]) -> dict[str, Any]:
    """Return the `id` and `status` fields. vLLM continues an unfinished last item."""
    status = item.get("status")
    return {"id": "", "status": status if status in _UNFINISHED_STATUSES else "completed"}


def _extract_text(
    content: object, join: Callable[[list[str]], str] = text_joining.join_texts
) -> str | None:
    """Return the text of `content`, or None if it has a part that is not text."""
    if content is None or isinstance(content, str):
        return content or ""
    values = (part.get("text", part.get("refusal")) for part in filter_dicts(content))
    texts = [text for text in values if isinstance(text, str)]
    return join(texts) if isinstance(content, list) and len(texts) == len(content) else None
