"""Make vLLM select kpatch's parsers for the name `kimi_k2`, and a front end that uses them.

A plugin that has registered that name takes precedence. kpatch's parsers are imported lazily,
because they derive from vLLM's base classes, whose modules import this one.
"""

import contextlib
from typing import Any

from kpatch.api.hooks.declared import Call, around

from ...server_config import ServerConfig
from ...surface.parsers import ModelFacts
from ...surface.server import Arguments


@around
def wrap_tool_parser_lookup(look_up: Call) -> Any:
    """Decorate the registry lookup, to replace vLLM's `kimi_k2` tool parser."""
    if not _is_stock_kimi_parser(look_up["name"], parser_class := look_up()):
        return parser_class
    from .tool_parser import KimiK2ToolParser

    return KimiK2ToolParser


@around
def wrap_reasoning_parser_lookup(look_up: Call) -> Any:
    """Decorate the registry lookup, to replace vLLM's `kimi_k2` reasoning parser."""
    if not _is_stock_kimi_parser(look_up["name"], parser_class := look_up()):
        return parser_class
    from .reasoning_parser import KimiK2ReasoningParser

    return KimiK2ReasoningParser


def _is_stock_kimi_parser(name: str, parser: type) -> bool:
    return name == "kimi_k2" and parser.__module__.startswith("vllm.")


def get_python_frontend_reason(arguments: Arguments, model_info: ModelFacts) -> str | None:
    """Return why `auto` must choose the Python front end, or None. vLLM logs the reason.

    The Rust front end has its own Kimi parser, which no Python patch reaches.
    """
    with contextlib.suppress(KeyError):  # a parser that only Rust or a plugin knows
        if ServerConfig(arguments, model_info.model_config).mode.model_format:
            return "kpatch: its Kimi patches reach only the Python front end"
    return None
