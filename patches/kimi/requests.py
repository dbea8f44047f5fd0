"""Render a Kimi conversation as the model generated it, and apply each API's thinking option.

vLLM rejects some of its own responses when they are sent back as history, splits one turn into
several, and drops the reasoning that Kimi's chat template keeps during a tool loop. The
conversation then fails, or the model's quality drops and the prefix cache misses. Message text that
matches a control token is encoded as that token. Kimi's chat template also reads only the
`thinking` argument, which no standard request field sets.
"""

from pathlib import Path

from kpatch import Check

from .hooks import chat, messages, prompt, responses, scale_out
from .hooks.targets import SETTINGS_HOOK, prepare_tree

EDITS = (
    "The route class of six routers, and a few lines at `render_chat`, `tokenize_prompts`, their "
    "`_async` forms, `safe_apply_chat_template` and the converter of /v1/responses input."
)
UPSTREAM = (
    "Partly fixed: `reasoning_content` and merged Responses items in 0.22.0, the developer "
    "and system roles in 0.23.0, and malformed tool call arguments in 0.29.0."
)
REMOVE_WHEN = "vLLM renders every past response as Kimi generated it, in all three APIs."
CHECKS = (Check("kimi-requests", script=Path(__file__).parent / "checks/requests.py"),)


edit = prepare_tree
HOOKS = (
    SETTINGS_HOOK,
    *chat.REQUEST_HOOKS,
    *responses.REQUEST_HOOKS,  # before the prompt hooks: truncation must be the outer decorator
    *messages.REQUEST_HOOKS,
    *scale_out.REQUEST_HOOKS,
    *prompt.REQUEST_HOOKS,
)
