"""These tests run in vLLM's interpreter, on a tree with kimi-tokenizer.

KIMI_TOKENIZER names a directory with Moonshot's tokenizer, which replaces the fake tokenizer.
"""

import bootstrap  # noqa: F401

# isort: split
import logging
import os
from pathlib import Path

import pytest
from tokenizer_helpers import (
    create_tokenizer_pair,
    forbid_log_messages,
    load_tokenizer,
    write_tokenizer,
)


@pytest.fixture(scope="session", autouse=True)
def temporary_module_cache(tmp_path_factory):
    from transformers import dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    if directory := os.environ.get("KIMI_TOKENIZER"):
        return create_tokenizer_pair(load_tokenizer(Path(directory)))
    write_tokenizer(directory := tmp_path_factory.mktemp("fake_tokenizer"))
    return create_tokenizer_pair(load_tokenizer(directory))


@pytest.fixture(scope="session")
def stock_tokenizer(tokenizers):
    """The tokenizer with the patch disabled, as in stock vLLM."""
    return tokenizers[0]


@pytest.fixture(scope="session")
def fast_tokenizer(tokenizers):
    return tokenizers[1]


@pytest.fixture(autouse=True)
def log_messages():
    """The patch's log messages. A test must remove those that it expects.

    Any remaining message fails the test, because a fallback to the slow path would hide a bug.
    """
    from vllm._kpatch.kimi.runtime.tokenizer import hooks

    hooks._warn_unsupported.cache_clear()
    with forbid_log_messages(hooks.logger, logging.DEBUG) as messages:
        yield messages
