"""Test that each step's output text matches vLLM's slow detokenizer."""

import random

import pytest
from detokenizer_helpers import create_detokenizer, run_detokenizer
from random_text import generate_text, get_markers
from tokenizer_helpers import encode_prompt

from patches.kimi.checks.call_counters import count_tokenizer_calls


def generate_token_ids(rng, tokenizer):
    """Return the ids of a random text, with random byte, marker, ordinary and invalid ids added."""
    ids = encode_prompt(tokenizer, generate_text(rng, get_markers(tokenizer), 12))
    for _ in range(rng.choice([0, 0, 2, 10])):
        vocab_size = len(tokenizer)
        ranges = [
            (0, 256),
            (0, vocab_size),
            (vocab_size - 256, vocab_size),
            (vocab_size, vocab_size + 2),
            (-1, 0),
        ]
        ids.insert(rng.randrange(len(ids) + 1), rng.randrange(*rng.choice(ranges)))
    return ids


def generate_sampling_options(rng, text):
    starts = rng.choices(range(len(text) + 1), k=rng.choice([0, 0, 1, 3]))
    return {
        "stop": [text[offset : offset + rng.randint(1, 6)] or "never" for offset in starts],
        "min_tokens": rng.choice([0, 0, 5]),
        "include_stop_str_in_output": rng.random() < 0.3,
        "skip_special_tokens": rng.random() < 0.5,
        "spaces_between_special_tokens": rng.random() < 0.5,
    }


def test_random_outputs(stock_tokenizer, fast_tokenizer):
    rng = random.Random(1)
    for _ in range(1500):
        ids = generate_token_ids(rng, stock_tokenizer) + generate_token_ids(rng, stock_tokenizer)
        prompt_length = rng.randrange(len(ids))  # the prompt may end inside a character
        prompt, output_ids = (
            [abs(token_id) for token_id in ids[:prompt_length]],
            ids[prompt_length:],
        )
        options = generate_sampling_options(
            rng,
            stock_tokenizer.model.decode([i for i in output_ids if 0 <= i < len(stock_tokenizer)]),
        )
        step_options = rng.choice([1, 2, 4, 9]), rng.random() < 0.5
        expected, actual = (
            run_detokenizer(
                create_detokenizer(tokenizer, prompt, **options), output_ids, *step_options
            )
            for tokenizer in (stock_tokenizer, fast_tokenizer)
        )
        assert actual == expected, (prompt, output_ids, options, step_options)


def test_all_vocabulary_tokens(stock_tokenizer, fast_tokenizer):
    ids = list(range(len(stock_tokenizer)))
    random.Random(2).shuffle(ids)
    for offset in range(0, min(len(ids), 40_000), 200):
        expected, actual = (
            run_detokenizer(create_detokenizer(tokenizer, [65]), ids[offset : offset + 200], 3)
            for tokenizer in (stock_tokenizer, fast_tokenizer)
        )
        assert actual == expected


@pytest.mark.parametrize("stop", [[], ["never"]])
def test_only_partial_characters_and_markers_use_slow_path(stock_tokenizer, fast_tokenizer, stop):
    ids = encode_prompt(stock_tokenizer, "the word " * 100 + "🦩</think>" + "the word " * 100)
    run_detokenizer(create_detokenizer(fast_tokenizer, [65]), ids, 4)  # fills the table
    detokenizer = create_detokenizer(fast_tokenizer, [65], stop=stop)
    with count_tokenizer_calls() as counters:
        run_detokenizer(detokenizer, ids, 4)
    assert 2 <= counters.token_lookups <= 10
    assert len(detokenizer.tokens) < 20
