"""Replace the `kimi_k2` tool and reasoning parsers with one incremental state machine.

vLLM's Kimi parsers lose or corrupt text when an engine step contains several tokens, as with
speculative decoding, or when stop strings delay the text. They drop tool calls with unusual ids,
report truncated calls as complete, and in older releases become slower with every token. With this
patch, a response depends only on the prompt, the model's output and the finish reason, in
/v1/chat/completions, /v1/responses and /v1/messages, streaming or not.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kpatch import Check, Tree

from .hooks import backports, chat, grammar, messages, registry, responses, scale_out, tokenizer
from .hooks.targets import SETTINGS_HOOK, prepare_tree

EDITS = (
    "Both parser registries, the parser manager, the chat, Responses, Messages, render, "
    "generate, derender and batch handlers, the structured-output manager and the detokenizer. "
    "The logic is in vllm/_kpatch/kimi/."
)
UPSTREAM = "vLLM rewrote these parsers in 0.23.0 and 0.25.0, and no release has all the fixes."
REMOVE_WHEN = "Stock vLLM passes every test case in tests/patches/kimi/."
CHECKS = (Check("kimi-replies", script=Path(__file__).parent / "checks/parsers.py"),)
REPLAY = Path(__file__).parent / "checks/replay.py"


def edit(tree: Tree) -> None:
    prepare_tree(tree)
    tree.warn(
        "VLLM_USE_RUST_FRONTEND is set. vLLM's Rust server has its own Kimi parser, which the Kimi "
        "patches do not change. Unset the variable, or set it to `auto`, to use them.",
        when_env="VLLM_USE_RUST_FRONTEND",
    )


def ask_server(endpoint: Any, model: Any, progress: Callable[[str], None]) -> list[Any]:
    """Send the probe requests of `verify --url` to `endpoint`, and return their results."""
    from .checks.live.probes import run_probes

    return run_probes(endpoint, model, progress)


def validate_calls(*arguments: Any) -> Sequence[str]:
    """Call the server's validator. It is imported late, because jsonschema is slow to import."""
    from .runtime.parsing import call_validation

    return call_validation.validate_calls(*arguments)


HOOKS = (
    SETTINGS_HOOK,
    *registry.PARSER_HOOKS,
    *chat.PARSER_HOOKS,
    *responses.PARSER_HOOKS,
    *messages.PARSER_HOOKS,
    *scale_out.PARSER_HOOKS,
    *grammar.PARSER_HOOKS,
    *tokenizer.PARSER_HOOKS,
    *backports.PARSER_HOOKS,
)
