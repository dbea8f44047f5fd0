"""Convert the tool call ids of a conversation to Kimi's format before it is rendered.

Kimi's chat template renders past call ids unchanged, and the model imitates them. After a client
sends one id such as `call_a81f`, the model stops generating `functions.NAME:N`, which is the only
part of a call that names its tool. This patch replaces each id that is repeated or in another
format with an unused `functions.NAME:N`, and each tool result follows its own call.
"""

from pathlib import Path

from kpatch import Check

from .hooks import prompt, scale_out
from .hooks.targets import SETTINGS_HOOK, prepare_tree

EDITS = "One line at the start of the renderer's `render_chat` and `render_chat_async`."
UPSTREAM = "No vLLM release rewrites these ids."
REMOVE_WHEN = "vLLM or Kimi's chat template renumbers the ids of past tool calls."
CHECKS = (Check("kimi-history-ids", script=Path(__file__).parent / "checks/history_ids.py"),)

edit = prepare_tree
HOOKS = (SETTINGS_HOOK, scale_out.RENDER_SETTINGS_HOOK, *prompt.HISTORY_ID_HOOKS)
