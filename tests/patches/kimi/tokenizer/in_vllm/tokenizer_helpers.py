"""Helpers that load a tokenizer, encode prompts and collect log messages."""

import contextlib
import logging
import os
from unittest import mock

from transformers import AutoTokenizer
from vllm._kpatch.kimi.runtime.tokenizer import cache_salt
from vllm.tokenizers.hf import get_cached_tokenizer

from patches.kimi.checks.fake_tokenizer import write_tokenizer

__all__ = ["write_tokenizer"]


def load_tokenizer(directory):
    return AutoTokenizer.from_pretrained(directory, trust_remote_code=True)


def create_tokenizer_pair(tokenizer):
    with mock.patch.dict(os.environ, KPATCH_TOKENIZER="0"):
        stock_tokenizer = get_cached_tokenizer(tokenizer)
    return stock_tokenizer, get_cached_tokenizer(tokenizer)


def encode_prompt(tokenizer, text, salt=None, **options):
    """Return the token ids of `text`, by calling `tokenizer` as the renderer does."""
    prompt = (
        cache_salt.add_salt(text, salt)
        if isinstance(tokenizer, cache_salt.SaltAwareTokenizer)
        else text
    )
    return tokenizer(prompt, **{"add_special_tokens": False, **options})["input_ids"]


@contextlib.contextmanager
def forbid_log_messages(logger, level):
    """Yield a list of the messages of `logger`, and assert that the caller has removed them all."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    yield messages
    logger.removeHandler(handler)
    assert not messages
