"""Size limits for the tools of one request. Each limit is far above what agents send."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

_MAX_TOOLS = 4096
_MAX_CHARACTERS = 4_000_000  # several times the size of Kimi's context
_MAX_DEPTH = 200
_DEPTH_MESSAGE = f"A tool's schema nests more than {_MAX_DEPTH} levels deep."


def find_exceeded_limit(tools: Sequence[Any]) -> str | None:
    """Return a message that names the limit which `tools` exceeds, or None."""
    if len(tools) > _MAX_TOOLS:
        return f"The request has {len(tools):,} tools; the limit is {_MAX_TOOLS:,}."
    try:
        nodes = _to_builtin_types(list(tools))
        size = len(json.dumps(nodes, ensure_ascii=False, separators=(",", ":"), default=str))
    except RecursionError:
        return _DEPTH_MESSAGE
    if size > _MAX_CHARACTERS:
        return f"The request's tools take more than {_MAX_CHARACTERS:,} characters as JSON."
    for _ in range(_MAX_DEPTH):
        members = (node.values() if isinstance(node, dict) else node for node in nodes)
        nodes = [item for items in members for item in items if isinstance(item, (dict, list))]
        if not nodes:
            return None
    return _DEPTH_MESSAGE


def _to_builtin_types(value: Any) -> Any:
    """Convert pydantic models to dicts.

    Unlike `model_dump`, this does not copy schemas or run vLLM's serializers.
    """
    if isinstance(value, BaseModel):
        return {name: _to_builtin_types(member) for name, member in value if member is not None}
    return list(map(_to_builtin_types, value)) if isinstance(value, list) else value
