"""Hooks: small edits that make vLLM call run-time code. `docs/hooks.md` describes this API."""

from kpatch.api.hooks.edits import (
    After,
    Before,
    Decorate,
    Field,
    Has,
    Keyword,
    Prepend,
    Replace,
    Wrap,
)
from kpatch.api.hooks.hook import Hook, Shape
from kpatch.api.hooks.runtime_installer import Runtime
from kpatch.api.hooks.symbol_lookup import find_module_of, module_of

__all__ = [
    "After",
    "Before",
    "Decorate",
    "Field",
    "Has",
    "Hook",
    "Keyword",
    "Prepend",
    "Replace",
    "Runtime",
    "Shape",
    "Wrap",
    "find_module_of",
    "module_of",
]
