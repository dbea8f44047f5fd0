"""Test that the `verify` check fails if any component of the patch is broken."""

import pytest
from vllm._kpatch.kimi.runtime.tokenizer import cache, cache_salt, detokenizer, hooks, prompts

from patches.kimi.checks.tokenizer import check


def encode_with_missing_id(self, text, salt, encode=prompts.PromptEncoder.encode):
    ids = encode(self, text, salt)
    return ids[:50] + ids[51:] if salt else ids


def build_corrupt_token_texts(
    tokenizer, create_detokenizer, build_original=detokenizer.build_token_texts
):
    texts = build_original(tokenizer, create_detokenizer)
    texts[tokenizer.encode(" the")[0]] = "?"
    return texts


INJECTED_FAULTS = {
    "slow path": (hooks, "is_kimi_tokenizer", lambda _: False),
    "from its start": (cache.SegmentCache, "add_segments", lambda *_: None),
    "another cache_salt": (
        cache_salt,
        "add_salt",
        lambda text, _, original=cache_salt.add_salt: original(text, None),
    ),
    "ids differ": (prompts.PromptEncoder, "encode", encode_with_missing_id),
    "slow detokenizer": (detokenizer, "get_fast_paths", lambda _: None),
    "arrived as": (detokenizer, "build_token_texts", build_corrupt_token_texts),
}


def test_check_passes_and_reports_disabled_patch(monkeypatch):
    monkeypatch.setenv("KPATCH_TOKENIZER", "0")
    monkeypatch.setenv("KPATCH_TOKENIZER_CACHE_MB", "0")
    assert "switches the patch off in this environment" in check()


@pytest.mark.parametrize("message", INJECTED_FAULTS)
def test_check_detects_injected_fault(message, monkeypatch):
    monkeypatch.setattr(*INJECTED_FAULTS[message])
    with pytest.raises(AssertionError, match=message):
        check()
