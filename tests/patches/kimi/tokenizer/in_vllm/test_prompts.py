"""Test that the fast path produces the same prompt token ids as the slow path."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from random_text import generate_plain_text, generate_text, get_markers
from tokenizer_helpers import encode_prompt
from vllm._kpatch.kimi.runtime.tokenizer import prompts

from patches.kimi.checks.call_counters import count_tokenizer_calls


@pytest.fixture(autouse=True)
def initialized_fast_path(fast_tokenizer):
    encode_prompt(fast_tokenizer, "Hello")


def assert_same_ids(stock_tokenizer, fast_tokenizer, text, **options):
    """Assert that both tokenizers produce the same ids, on a cache miss and on a cache hit."""
    expected = encode_prompt(stock_tokenizer, text, **options)
    with count_tokenizer_calls() as counters:
        for _ in range(2):
            is_same = encode_prompt(fast_tokenizer, text, **options) == expected
            assert is_same, ascii(text[:300])
    assert counters.slow_path_chars == 0


def test_random_texts(stock_tokenizer, fast_tokenizer):
    rng, markers = random.Random(1), get_markers(stock_tokenizer)
    for _ in range(1200):
        assert_same_ids(
            stock_tokenizer,
            fast_tokenizer,
            generate_text(rng, markers, rng.choice([1, 3, 10, 80])) or "a",
        )


def test_complete_and_partial_marker_pairs(stock_tokenizer, fast_tokenizer):
    markers = get_markers(stock_tokenizer)
    for first in markers:
        pairs = (
            first + second + first[:-1] + second + first[1:] + second[:2] + " "
            for second in markers
        )
        assert_same_ids(stock_tokenizer, fast_tokenizer, "".join(pairs))


def test_all_vocabulary_tokens(stock_tokenizer, fast_tokenizer):
    ids = list(range(len(stock_tokenizer)))
    random.Random(2).shuffle(ids)
    assert_same_ids(stock_tokenizer, fast_tokenizer, stock_tokenizer.model.decode(ids[:40_000]))


def test_empty_text(stock_tokenizer, fast_tokenizer):
    assert encode_prompt(fast_tokenizer, "") == encode_prompt(stock_tokenizer, "") == []


@pytest.mark.parametrize("length", [24_999, 25_000, 25_001, 50_003])
@pytest.mark.parametrize("unit", [" ", "a", " \n\x1c", "1a.", "你好🙂"])
def test_long_runs(stock_tokenizer, fast_tokenizer, unit, length):
    run, boundary = (unit * length)[:length], "x" if unit.isspace() else " "
    prefix = generate_plain_text(random.Random(length), length % 17_000)
    assert_same_ids(
        stock_tokenizer, fast_tokenizer, f"{prefix}{boundary}{run}{boundary}end<think>{boundary}"
    )


@pytest.mark.parametrize("start", ["", "<think>abc", "[EOS]abc"])
def test_texts_over_400_000_characters(stock_tokenizer, fast_tokenizer, start):
    """A word spans the split offset, which is measured from the last marker."""
    segment = (
        ("the file " * 45_000)[:399_993]
        + " assistant "
        + generate_plain_text(random.Random(3), 3000)
    )
    assert_same_ids(stock_tokenizer, fast_tokenizer, start + segment[3 * bool(start) :])


def test_encode_method_is_unchanged_for_long_text(stock_tokenizer, fast_tokenizer):
    text = "x" * 3 + "<think>" + "a" * 25_010
    assert stock_tokenizer.encode(text) != encode_prompt(stock_tokenizer, text)
    assert fast_tokenizer.encode(text) == stock_tokenizer.encode(text)
    assert_same_ids(stock_tokenizer, fast_tokenizer, text)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_and_added_special_tokens(stock_tokenizer, fast_tokenizer, side, monkeypatch):
    rng, markers = random.Random(4), get_markers(stock_tokenizer)
    for tokenizer in (stock_tokenizer, fast_tokenizer):
        monkeypatch.setattr(tokenizer, "truncation_side", side)
    for _ in range(100):
        options = {"truncation": rng.random() < 0.8, "add_special_tokens": rng.random() < 0.5}
        text = generate_text(rng, markers, 30)
        assert_same_ids(
            stock_tokenizer,
            fast_tokenizer,
            text,
            max_length=rng.choice([1, 2, 20, 10**6]),
            **options,
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True, "return_special_tokens_mask": True, "return_token_type_ids": True},
        {"truncation": True, "max_length": 50, "return_overflowing_tokens": True},
        {"split_special_tokens": True},
        {"is_split_into_words": True},
    ],
)
def test_call_signatures_and_options(stock_tokenizer, fast_tokenizer, options):
    rng, markers = random.Random(5), get_markers(stock_tokenizer)
    first_text, second_text = (generate_text(rng, markers, 500) for _ in range(2))
    batches = [(first_text,), ([first_text, second_text],)]
    if "truncation" not in options:
        batches += [
            ([first_text, "", "short"],),
            (first_text, second_text),
            ([first_text, second_text], [second_text, first_text]),
        ]
    for arguments in batches:
        if "is_split_into_words" not in options or isinstance(arguments[0], list):
            assert dict(fast_tokenizer(*arguments, **options)) == dict(
                stock_tokenizer(*arguments, **options)
            )
    assert fast_tokenizer.encode(first_text, add_special_tokens=True) == stock_tokenizer.encode(
        first_text, add_special_tokens=True
    )
    assert fast_tokenizer.tokenize(first_text) == stock_tokenizer.tokenize(first_text)


def test_batch_uses_fast_path(fast_tokenizer):
    with count_tokenizer_calls() as counters:
        fast_tokenizer([generate_plain_text(random.Random(seed), 2000) for seed in range(2)])
    assert counters.slow_path_chars == 0


def test_mutating_result_does_not_affect_cache(stock_tokenizer, fast_tokenizer):
    encode_prompt(fast_tokenizer, "one segment").append(7)
    assert_same_ids(stock_tokenizer, fast_tokenizer, "one segment")


def test_next_turn_encodes_only_new_text(fast_tokenizer):
    history = "".join(
        f"<|im_user|>{generate_plain_text(random.Random(n), 500)}<|im_end|>" for n in range(20)
    )
    encode_prompt(fast_tokenizer, history)
    with count_tokenizer_calls() as counters:
        encode_prompt(fast_tokenizer, history + "<|im_user|>new words<|im_end|>")
    assert counters.encoded_chars == len("new words")


def test_isolates_salts_and_does_not_cache_unsalted_text(fast_tokenizer):
    text = "salted " * 300
    for salt in ("one", "two", None):
        for expected in (len(text), 0):
            with count_tokenizer_calls() as counters:
                encode_prompt(fast_tokenizer, text, salt)
            assert counters.encoded_chars == expected
    size = prompts.get_process_cache().size
    with count_tokenizer_calls() as counters:
        fast_tokenizer(text), fast_tokenizer(text + "!")
    assert (counters.encoded_chars, prompts.get_process_cache().size) == (2 * len(text) + 1, size)


@pytest.mark.parametrize("text", ["Hi", "中文", "a text with no end of a message"])
def test_cache_keys_are_plain_str(stock_tokenizer, fast_tokenizer, text):
    assert_same_ids(stock_tokenizer, fast_tokenizer, text)
    assert {type(segment) for _, segment in prompts.get_process_cache()._entries} == {str}


def test_concurrent_encoding_with_small_cache(stock_tokenizer, fast_tokenizer, monkeypatch):
    cache = prompts.get_process_cache()
    monkeypatch.setattr(cache, "_entries", type(cache)(30_000)._entries)
    rng, markers = random.Random(6), get_markers(stock_tokenizer)
    expected = {
        (text := generate_text(rng, markers, 60)): encode_prompt(stock_tokenizer, text)
        for _ in range(30)
    }

    def has_expected_ids(job):
        text, salt = job
        return encode_prompt(fast_tokenizer, text, salt) == expected[text]

    jobs = [(rng.choice(list(expected)), rng.choice([None, "a"])) for _ in range(600)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(has_expected_ids, jobs))
    assert 0 < cache.size <= 30_000


@pytest.mark.parametrize("clone", [copy.copy, lambda text: pickle.loads(pickle.dumps(text))])
def test_copy_uses_fast_path(stock_tokenizer, fast_tokenizer, clone):
    cloned_tokenizer = clone(fast_tokenizer)
    encode_prompt(cloned_tokenizer, "Hello")
    assert type(cloned_tokenizer).__name__ == type(stock_tokenizer).__name__
    assert_same_ids(
        stock_tokenizer,
        cloned_tokenizer,
        generate_text(random.Random(7), get_markers(stock_tokenizer), 200),
    )
