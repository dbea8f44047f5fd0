"""Constrain Kimi's tool calls, in its native format, to the declared tools and their schemas.

vLLM ignores `strict` before 0.24.0, and for `tool_choice: "required"` it forces a JSON list that
Kimi was not trained on. Later releases force one order of properties, and do not constrain a call
outside a tool call section. With this patch, `strict` tools, `required` and a named tool are
constrained in all three APIs, with any structured-output backend. With KPATCH_STRICT_TOOLS=1 in the
server's environment, the names, keys, JSON types and enumerated values of every tool are also
constrained for `tool_choice: "auto"`.
"""

from pathlib import Path

from kpatch import Check

from .hooks import backports, grammar, scale_out
from .hooks.targets import prepare_tree

EDITS = (
    "The parser's request adjustment, the validation of structured outputs, and the engine's "
    "grammar initialization. The logic is in vllm/_kpatch/kimi/runtime/grammar/tools/."
)
UPSTREAM = "vLLM added structural tags for Kimi in 0.24.0, and --tool-strict-level in 0.31.0."
REMOVE_WHEN = "Stock vLLM passes the tests in tests/patches/kimi/strict_tools/."
REQUIRES = ("kimi-parsers",)
CHECKS = (Check("kimi-strict-tools", script=Path(__file__).parent / "checks/strict_tools.py"),)


edit = prepare_tree
HOOKS = (*grammar.STRICT_TOOL_HOOKS, *scale_out.STRICT_TOOL_HOOKS, *backports.STRICT_TOOL_HOOKS)
