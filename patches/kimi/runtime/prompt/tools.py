"""Read a request's tools and previous tool calls in the form that the prompt contains."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from kpatch.api.hooks.declared import real

from ..server_config import TEMPLATE_FORMAT
from ..surface.apis import to_chat_tools
from .fields import get_list

_CALL_ITEM_TYPES = ("function_call", "custom_tool_call", "tool_search_call")


def get_call_ids(items: Iterable[Any] | None) -> tuple[str, ...]:
    """Return the prompt's ids of the calls in chat messages or in /v1/responses items."""
    calls = []
    for item in items if isinstance(items, list | tuple) else ():
        if tool_calls := get_field(item, "tool_calls"):
            for call in get_list(item, "tool_calls") if isinstance(item, dict) else tool_calls:
                name = get_field(get_field(call, "function"), "name")
                calls.append((get_field(call, "id"), name))
        elif get_field(item, "type") in _CALL_ITEM_TYPES:
            calls.append((get_field(item, "call_id"), get_field(item, "name")))
    pairs = ((str(call_id), str(name)) for call_id, name in calls)
    return tuple(TEMPLATE_FORMAT.assign_call_ids(pairs))


def get_function_definitions(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the function definitions that the prompt contains for chat or /v1/responses tools."""
    if any(get_field(tool, "type") != "function" for tool in tools):
        tools = real(to_chat_tools)(tools, "auto") or ()
    return [dict(get_field(tool, "function") or tool) for tool in tools]


def get_field(item: Any, name: str) -> Any:
    """Return the field `name` of a dict or pydantic model from a request, or None.

    OpenAI's API defines these field names, and most of the fields are optional.
    """
    if type(item) is dict:
        return item.get(name)
    if isinstance(item, BaseModel):
        item = vars(item)
    return item.get(name) if isinstance(item, Mapping) else None
