"""Return Kimi's reasoning as content if the token limit is reached before any content.

A response that uses all of its tokens for reasoning has the finish reason `length` and empty
content, so a client that displays only content displays nothing. Agents that detect the token limit
from empty content need `--skip length-flush`, or `chat_template_kwargs: {"force_nonempty_content":
false}`.
"""

from pathlib import Path

from kpatch import Check
from kpatch.api.hooks import Hook, Prepend, Shape

from .hooks.scale_out import PARSING_HANDLERS, restrict_hook
from .hooks.targets import HANDLERS, prepare_tree

EDITS = "One line at the start of the chat, Responses, generate, derender and batch handlers."
UPSTREAM = "No vLLM release returns Kimi's truncated reasoning as content."
REMOVE_WHEN = "Your clients display reasoning, or vLLM supports `force_nonempty_content` for Kimi."
REQUIRES = ("kimi-parsers",)
CHECKS = (Check("length-flush", script=Path(__file__).parent / "checks/length_flush.py"),)

edit = prepare_tree


def _build_flush_hook(api: str, target: str) -> Hook:
    return Hook(
        f"flush-{api}",
        why="The parser of kimi-parsers needs a per-request flag to return reasoning as content.",
        remove_when=REMOVE_WHEN,
        runtime="kimi.runtime.request_context as kimi_request_context",
        shapes=(Shape(target, Prepend("kimi_request_context.allow_reasoning_flush()")),),
    )


HOOKS = (
    *(_build_flush_hook(api, target) for api, (target, _) in HANDLERS.items()),
    *(restrict_hook(_build_flush_hook(*handler)) for handler in PARSING_HANDLERS.items()),
)
