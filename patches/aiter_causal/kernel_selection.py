"""Select the AITER kernel for a non-causal batch, and log the selection.

vLLM's own choice, `flash_attn_with_kvcache`, is kept for every batch that it computes correctly.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any

Kernel = Callable[..., object]
KernelArguments = dict[str, Any]
"""The keyword arguments that vLLM passes to AITER's `unified_attention`."""

_LAUNCHER_NAME = "attention_forward_decode_triton_impl"

logger = logging.getLogger(__name__)
logged_selections: set[str] = set()
"""The selections of this process. Each is logged once, and `kpatch verify` prints them."""


class Method(Enum):
    """A way to compute non-causal attention. The value is its description in the log."""

    KVCACHE = "flash_attn_with_kvcache"
    BIDIRECTIONAL = "unified_attention with bidirectional_query_block"
    GROUPED = "unified_attention with grouped queries"


def select_method(unified_attention: Kernel, arguments: KernelArguments) -> Method:
    """Return the method for the batch, and log it with its reason if that is new."""
    reason = _find_kvcache_limitation(arguments)
    # `bidirectional_query_block` does not apply the window to a request's own new tokens, so it is
    # correct only if they all fit in the window.
    has_narrow_window = 0 <= arguments["window_size"][0] < arguments["max_seqlen_q"] - 1
    if reason is None:
        method = Method.KVCACHE
    elif _has_bidirectional_option(unified_attention) and not has_narrow_window:
        method = Method.BIDIRECTIONAL
    else:
        method = Method.GROUPED
    selection = f"{method.value}, {f'because {reason}' if reason else 'as in stock vLLM'}"
    if selection not in logged_selections:
        logged_selections.add(selection)
        logger.info("kpatch: non-causal draft attention uses AITER's %s", selection)
    return method


def is_uniform(arguments: KernelArguments) -> bool:
    """Return whether all requests of the batch have the same query length."""
    return bool(len(arguments["q"]) == len(arguments["seqused_k"]) * arguments["max_seqlen_q"])


def has_fp8_cache(arguments: KernelArguments) -> bool:
    return bool(arguments["k"].element_size() == 1)


def _find_kvcache_limitation(arguments: KernelArguments) -> str | None:
    """Return why `flash_attn_with_kvcache` cannot compute the batch, or None if it can."""
    if has_fp8_cache(arguments):
        return "the KV cache is FP8"
    if arguments["softcap"]:
        return "the model has a logit soft cap"
    if arguments.get("sinks") is not None:
        return "the model has attention sinks"
    if not is_uniform(arguments):
        return "the query lengths differ"
    return _find_kvcache_bug()


@cache
def _find_kvcache_bug() -> str | None:
    """Return a description of a known bug in the installed `flash_attn_with_kvcache`, or None.

    A source build of AITER can have any version number, so this function inspects the kernel's
    launcher, in whichever module defines it. The launcher has the same name in every AITER with
    these bugs, which v0.1.16 fixed. An AITER without that name is therefore newer, and is accepted.
    """
    try:
        # This also imports the launcher's module.
        from aiter.ops.triton.attention.mha_v3 import flash_attn_with_kvcache  # noqa: F401
    except ImportError as error:
        return f"flash_attn_with_kvcache cannot be imported: {error}"
    launchers = {
        vars(module)[_LAUNCHER_NAME]
        for name, module in sys.modules.copy().items()
        if name.startswith("aiter.") and inspect.ismodule(module) and _LAUNCHER_NAME in vars(module)
    }
    for launcher in launchers:
        try:
            source = inspect.getsource(launcher)
        except (OSError, TypeError) as error:
            return f"the source of {_LAUNCHER_NAME} cannot be read: {error}"
        code = "\n".join(line.partition("#")[0] for line in source.splitlines())
        if "k_cache.stride(0)" not in code:
            return "this AITER's flash_attn_with_kvcache ignores the stride between pages"
        if ".item()" in code:
            return "this AITER's flash_attn_with_kvcache cannot be captured in a graph"
    return None


@cache
def _has_bidirectional_option(unified_attention: Kernel) -> bool:
    return "bidirectional_query_block" in inspect.signature(unified_attention).parameters
