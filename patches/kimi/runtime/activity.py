"""Report which Kimi patches are inactive on a server, why, and how to activate them."""

import os
from typing import Protocol

from kpatch.api.hooks.declared import real
from kpatch.env_flags import is_env_enabled

from .server_config import OutputParser, ServerConfig
from .surface.server import Arguments, ModelConfig, load_tokenizer

_PROMPT_PATCHES = ("kimi-requests", "kimi-history-ids", "kimi-tokenizer")
_RESPONSE_PATCHES = ("kimi-parsers", "kimi-strict-tools", "length-flush")
_TOOL_FLAGS = "--tool-call-parser {} --enable-auto-tool-choice"
_REASONING_FLAG = "--reasoning-parser {}"


class _Config(Protocol):
    model_config: ModelConfig


def inactive(arguments: Arguments, config: _Config) -> dict[str, str]:
    """Return the reason for each patch that has no effect with these settings, by patch id."""
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip() == "1":
        reason = "the Rust front end has its own parsers; unset VLLM_USE_RUST_FRONTEND"
        return dict.fromkeys((*_RESPONSE_PATCHES, *_PROMPT_PATCHES), reason)
    server = ServerConfig(arguments, config.model_config)
    if server.mode.model_format and server.mode.model_format.find_tokenizer_mismatch:
        tokenizer = real(load_tokenizer)(config.model_config)
        server = ServerConfig(arguments, config.model_config, tokenizer=tokenizer)
    mode = server.mode
    if mode.tokenizer_mismatch:
        reason = (
            f"the tokenizer differs from the one that kpatch expects ({mode.tokenizer_mismatch})"
        )
        return dict.fromkeys((*_RESPONSE_PATCHES, "kimi-requests", "kimi-history-ids"), reason)
    reasons = {}
    if mode.model_format and not mode.model_format.has_kpatch_parsers:
        reason = "it is for K2; K3 has no call ids, and uses vLLM's own grammar"
        reasons = dict.fromkeys(("kimi-history-ids", "kimi-strict-tools"), reason)
    parser_name = mode.model_format.model_types[0] if mode.model_format else "kimi_k2"
    tool_flags, reasoning_flag = (
        _TOOL_FLAGS.format(parser_name),
        _REASONING_FLAG.format(parser_name),
    )
    if mode.output_parser is OutputParser.VLLM:
        reason = f"no Kimi parser is selected; for Kimi, pass {tool_flags} {reasoning_flag}"
        reasons = (
            dict.fromkeys(
                (*_RESPONSE_PATCHES, *(() if mode.model_format else _PROMPT_PATCHES)), reason
            )
            | reasons
        )
    if not mode.parses_tool_calls:
        reasons.setdefault("kimi-strict-tools", f"it needs Kimi's tool parser: {tool_flags}")
    elif not is_env_enabled("VLLM_ENFORCE_STRICT_TOOL_CALLING", default=True):
        reasons["kimi-strict-tools"] = "disabled by VLLM_ENFORCE_STRICT_TOOL_CALLING; unset it"
    if not (mode.parses_reasoning and mode.output_parser is OutputParser.KPATCH):
        reasons.setdefault(
            "length-flush", f"it needs {reasoning_flag}, and no non-Kimi tool parser"
        )
    elif server.template_arguments.get("force_nonempty_content") is False:
        reasons["length-flush"] = (
            "force_nonempty_content is false in --default-chat-template-kwargs, unless a request "
            "overrides it"
        )
    if not is_env_enabled("KPATCH_TOKENIZER", default=True):
        reasons.setdefault("kimi-tokenizer", "disabled by KPATCH_TOKENIZER; unset it")
    return reasons
