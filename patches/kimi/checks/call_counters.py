"""Counters of tokenizer work, so that a check can detect a slow path without measuring time."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tiktoken
from transformers import PreTrainedTokenizer


@dataclasses.dataclass
class TokenizerCounters:
    encoded_chars: int = 0
    """The number of characters that tiktoken encoded."""
    slow_path_chars: int = 0
    """The number of characters that the Python implementation in transformers tokenized."""
    token_lookups: int = 0
    """Calls of `convert_ids_to_tokens`. vLLM's slow detokenizer makes one for each token."""


@contextlib.contextmanager
def count_tokenizer_calls() -> Iterator[TokenizerCounters]:
    """Count the tokenizer calls that are made inside the `with` block."""
    counters = TokenizerCounters()

    def patch_method(owner: Any, name: str, field: str, get_size: Callable[..., int]) -> Any:
        """Return a mock patch that adds `get_size(*args)` to `field` on each call of the method."""
        original = getattr(owner, name)

        def count_call(*args: Any, **kwargs: Any) -> Any:
            vars(counters)[field] += get_size(*args)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, count_call)

    with (
        patch_method(tiktoken.Encoding, "encode", "encoded_chars", _get_text_length),
        patch_method(tiktoken.Encoding, "encode_ordinary", "encoded_chars", _get_text_length),
        patch_method(PreTrainedTokenizer, "tokenize", "slow_path_chars", _get_text_length),
        patch_method(PreTrainedTokenizer, "convert_ids_to_tokens", "token_lookups", lambda *_: 1),
    ):
        yield counters


def _get_text_length(_: object, text: str) -> int:
    return len(text)
