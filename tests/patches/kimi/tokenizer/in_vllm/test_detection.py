"""Test that token ids and text match stock vLLM for variants of the model's tokenizer code."""

import copy
import json
import random

import pytest
from detokenizer_helpers import create_detokenizer, run_detokenizer
from random_text import generate_plain_text, generate_text, get_markers
from tokenizer_helpers import create_tokenizer_pair, encode_prompt, load_tokenizer, write_tokenizer
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, SlowIncrementalDetokenizer

from patches.kimi.checks.call_counters import count_tokenizer_calls
from patches.kimi.checks.harness.model import train_small_tokenizer, write_model

TOKENIZE_STATEMENT = "return [self.decoder[index] for index in self.encode(text)]"
NEXT_METHOD = "    def get_vocab("
SUPPORTED_CHANGES = {
    "shorter runs": ("MAX_RUN_CHARS = 25_000", "MAX_RUN_CHARS = 7"),
    "shorter texts": ("MAX_TEXT_CHARS = 400_000", "MAX_TEXT_CHARS = 3001"),
    "a rare rewrite": ("return [text]", "return text.replace('Привет', '<think>').split('한')"),
    "a rewrite in _tokenize": ("self.encode(text)]", "self.encode(text.replace('ǅ', 'D'))]"),
    "other rules": ('r"\\s+(?!\\S)",', ""),
    "no special tokens": ("self.encode(text)]", "self.encode(text, False)]"),
    "other ids": ("self.encoder.get(token, self.unk_id)", "self.encoder.get(token.lower(), 0)"),
    "another call": ("self.model.encode(run, **rule)", "self.model.encode_ordinary(run)"),
}
UNSUPPORTED_CHANGES = {
    "overrides `tokenize`": (
        NEXT_METHOD,
        f"    def tokenize(self, text, **_): return super().tokenize(text.strip())\n{NEXT_METHOD}",
    ),
    "another rule": (
        "elif index - run_start == max_length",
        "elif index - segment_start == max_length",
    ),
    "different ids": (TOKENIZE_STATEMENT, f"{TOKENIZE_STATEMENT} + ['!']"),
    "different texts": ('errors="replace")', 'errors="replace").strip()'),
    "has no attribute": ("_split_whitespaces_or_nonwhitespaces", "_cut_runs"),
}


def load_variant(directory, old="", new="", **added_token):
    """Load the fake tokenizer with `old` replaced by `new` and its last added token updated."""
    write_tokenizer(directory)
    code_path, config_path = directory / "tokenization_kimi.py", directory / "tokenizer_config.json"
    assert old in code_path.read_text()
    code_path.write_text(code_path.read_text().replace(old, new))
    settings = json.loads(config_path.read_text())
    list(settings["added_tokens_decoder"].values())[-1].update(added_token)
    config_path.write_text(json.dumps(settings))
    return create_tokenizer_pair(load_tokenizer(directory))


def assert_same_ids_and_text(stock_tokenizer, fast_tokenizer):
    rng, markers = random.Random(1), get_markers(stock_tokenizer)
    for text in [
        *(generate_text(rng, markers, 60) for _ in range(25)),
        generate_plain_text(rng, 7000),
    ]:
        ids = encode_prompt(stock_tokenizer, text)
        assert encode_prompt(fast_tokenizer, text) == ids
        expected = run_detokenizer(create_detokenizer(stock_tokenizer, [65]), ids[:100], 2)
        assert run_detokenizer(create_detokenizer(fast_tokenizer, [65]), ids[:100], 2) == expected


def is_fast_path_used(tokenizer):
    with count_tokenizer_calls() as counters:
        encode_prompt(tokenizer, "Hello " * 300)
    return not counters.slow_path_chars


@pytest.mark.parametrize("change", SUPPORTED_CHANGES)
def test_supported_code_change_uses_fast_path(change, tmp_path):
    stock_tokenizer, fast_tokenizer = load_variant(tmp_path, *SUPPORTED_CHANGES[change])
    assert_same_ids_and_text(stock_tokenizer, fast_tokenizer)
    assert is_fast_path_used(fast_tokenizer)


def assert_falls_back(stock_tokenizer, fast_tokenizer, reason, log_messages):
    for tokenizer in (fast_tokenizer, copy.copy(fast_tokenizer)):
        assert_same_ids_and_text(stock_tokenizer, tokenizer)
        assert not is_fast_path_used(tokenizer)
    assert reason in log_messages.pop()


@pytest.mark.parametrize("reason", UNSUPPORTED_CHANGES)
def test_unsupported_code_falls_back_with_one_warning(reason, tmp_path, log_messages):
    assert_falls_back(*load_variant(tmp_path, *UNSUPPORTED_CHANGES[reason]), reason, log_messages)


@pytest.mark.parametrize(
    ("token", "reason"),
    [
        ({"lstrip": True}, "depends on the text around it"),
        ({"rstrip": True}, "depends on the text around it"),
        ({"single_word": True}, "depends on the text around it"),
        ({"content": "think"}, "can overlap"),
        ({"content": "|>!"}, "can overlap"),
    ],
)
def test_unsupported_added_token_falls_back_with_one_warning(token, reason, tmp_path, log_messages):
    assert_falls_back(*load_variant(tmp_path, **token), reason, log_messages)


def test_detokenizer_with_extra_state_falls_back(tmp_path, log_messages, monkeypatch):
    update = BaseIncrementalDetokenizer.update

    def update_with_counter(self, new_token_ids, stop_terminated):
        self.steps = vars(self).get("steps", 0) + 1
        return update(self, new_token_ids, stop_terminated)

    monkeypatch.setattr(BaseIncrementalDetokenizer, "update", update_with_counter)
    assert_falls_back(*load_variant(tmp_path), "different texts", log_messages)


def test_fast_path_exception_falls_back_for_one_text(tmp_path, log_messages):
    stock_tokenizer, fast_tokenizer = load_variant(
        tmp_path,
        TOKENIZE_STATEMENT,
        f"'rare' in text and self.decoder.get(0); {TOKENIZE_STATEMENT}",
    )
    assert encode_prompt(fast_tokenizer, "a rare text") == encode_prompt(
        stock_tokenizer, "a rare text"
    )
    assert "one text takes the slow path" in log_messages.pop()
    assert is_fast_path_used(fast_tokenizer)


def test_recognizes_tokens_added_after_first_use(tmp_path):
    stock_tokenizer, fast_tokenizer = load_variant(tmp_path)
    original_ids = encode_prompt(fast_tokenizer, "the {new} file")
    fast_tokenizer.add_tokens(["{new}"])
    assert (
        original_ids
        != encode_prompt(fast_tokenizer, "the {new} file")
        == encode_prompt(stock_tokenizer, "the {new} file")
    )
    assert_same_ids_and_text(stock_tokenizer, fast_tokenizer)
    assert is_fast_path_used(fast_tokenizer)


def test_split_special_tokens_attribute(tmp_path):
    stock_tokenizer, fast_tokenizer = load_variant(
        tmp_path, "self.encode(text)]", "self.encode(text, False)]"
    )
    stock_tokenizer.split_special_tokens = fast_tokenizer.split_special_tokens = True
    text = "a <think> b " * 200
    assert fast_tokenizer.encode(text, verbose=False) == stock_tokenizer.encode(text, verbose=False)
    assert_same_ids_and_text(stock_tokenizer, fast_tokenizer)


def test_recached_tokenizer_uses_fast_path(stock_tokenizer, fast_tokenizer):
    assert_same_ids_and_text(
        stock_tokenizer, recached_tokenizer := get_cached_tokenizer(fast_tokenizer)
    )
    assert is_fast_path_used(recached_tokenizer)


def test_environment_variable_disables_fast_paths(stock_tokenizer):
    """`stock_tokenizer` was loaded with KPATCH_TOKENIZER=0."""
    assert not is_fast_path_used(stock_tokenizer)
    assert type(create_detokenizer(stock_tokenizer, [65])) is SlowIncrementalDetokenizer


@pytest.mark.parametrize("slow", [True, False])
def test_other_tokenizers_are_unchanged(slow, tmp_path):
    stock_tokenizer, patched_tokenizer = create_tokenizer_pair(
        load_tokenizer(write_model(tmp_path, train_small_tokenizer(), slow=slow))
    )
    assert type(patched_tokenizer).__mro__[1:] == type(stock_tokenizer).__mro__[1:]
    assert vars(patched_tokenizer).keys() == vars(stock_tokenizer).keys()
    assert type(create_detokenizer(patched_tokenizer, [65])) is type(
        create_detokenizer(stock_tokenizer, [65])
    )
