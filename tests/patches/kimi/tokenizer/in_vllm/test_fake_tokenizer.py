"""Test that the fake tokenizer matches Moonshot's tokenizer when it has the same vocabulary."""

import os
import random
import shutil
from pathlib import Path

import pytest
from detokenizer_helpers import create_detokenizer, run_detokenizer
from random_text import generate_text, get_markers
from tokenizer_helpers import create_tokenizer_pair, encode_prompt, load_tokenizer

from patches.kimi.checks.fake_tokenizer import tokenization


@pytest.fixture(scope="module")
def fake_tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fake_tokenizer")
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(Path(os.environ["KIMI_TOKENIZER"], name), directory / name)
    shutil.copyfile(tokenization.__file__, directory / "tokenization_kimi.py")
    return create_tokenizer_pair(load_tokenizer(directory))[0]


def test_ids_and_text_match_reference(stock_tokenizer, fake_tokenizer):
    rng, markers = random.Random(1), get_markers(stock_tokenizer)
    texts = [generate_text(rng, markers, 40) for _ in range(100)]
    texts += ["x<think>" + "ab" * 12_600 + " " * 25_001, "<think>" + "the file " * 44_500]
    for text in texts:
        ids = encode_prompt(stock_tokenizer, text)
        assert encode_prompt(fake_tokenizer, text) == ids
        assert fake_tokenizer.encode(text) == stock_tokenizer.encode(text)
        assert fake_tokenizer.decode(ids) == stock_tokenizer.decode(ids)
        steps = [
            run_detokenizer(create_detokenizer(tokenizer, [65]), ids[:300], 3)
            for tokenizer in (stock_tokenizer, fake_tokenizer)
        ]
        assert steps[0] == steps[1]
