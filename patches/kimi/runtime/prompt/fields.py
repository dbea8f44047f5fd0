"""Read the fields of a request, which may be malformed."""

from typing import Any


def get_nested(value: object, *keys: str) -> Any:
    """Return the value at the path `keys` in nested dicts, or None if it is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def filter_dicts(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_function_name(tool_or_call: object) -> str:
    return str(get_nested(tool_or_call, "function", "name") or "")


def get_list(message: dict[str, Any], key: str) -> list[Any]:
    """Return `message[key]` as a list, and store that list in `message`.

    pydantic's lazily validated iterables can be read only once.
    """
    items = message.get(key) or []
    if not isinstance(items, list):
        items = message[key] = list(items)
    return items
