"""Tokenize Kimi's prompts and decode its responses faster, with identical results.

When it is called with any keyword argument, as vLLM does, Kimi's tokenizer uses the Python
implementation in transformers. That costs the API server hundreds of milliseconds for every turn of
a long conversation. This patch calls tiktoken directly, caches each message's token ids for the
next turn, and decodes output tokens with a lookup table. With kimi-requests, the rendered history
is cached too. KPATCH_TOKENIZER=0 disables it without a revert, and KPATCH_TOKENIZER_CACHE_MB sets
the cache size. The tokenizers of other models are not changed.
"""

from pathlib import Path

from kpatch import Check

from .hooks import tokenizer
from .hooks.targets import prepare_tree

EDITS = (
    "The tokenizer factory, the detokenizer factory, the calls that render and tokenize prompts, "
    "and two passes over a prompt's token ids."
)
UPSTREAM = "No vLLM release has a fast path for Kimi's tokenizer."
REMOVE_WHEN = "Kimi provides a fast tokenizer, and vLLM caches tokenized text."
CHECKS = (Check("kimi-tokenizer", script=Path(__file__).parent / "checks/tokenizer.py"),)


edit = prepare_tree
HOOKS = tokenizer.TOKENIZER_HOOKS
