import asyncio
from types import SimpleNamespace

import pytest

from kpatch.patches.kimi.runtime.tokenizer import cache_salt, settings


@pytest.mark.parametrize(
    ("value", "expected_bytes"), [("", 512e6), ("0", 0), (" 256 ", 256e6), ("0.5", 500_000)]
)
def test_parses_cache_size_in_megabytes(value, expected_bytes, monkeypatch, caplog):
    monkeypatch.setenv(settings.CACHE_SIZE_VARIABLE, value)
    assert settings.get_cache_bytes() == expected_bytes
    assert not caplog.messages


@pytest.mark.parametrize("value", ["-1", "64MB", "nan", "inf"])
def test_invalid_cache_size_warns_and_uses_default(value, monkeypatch, caplog):
    monkeypatch.setenv(settings.CACHE_SIZE_VARIABLE, value)
    assert settings.get_cache_bytes() == 512e6
    (warning,) = caplog.messages
    assert f"{settings.CACHE_SIZE_VARIABLE}={value!r}" in warning


def tokenize_with_salt(prompt, extras, tokenizer_class=cache_salt.SaltAwareTokenizer):
    """Return the text that the tokenizer receives and the prompt that the renderer receives."""
    received_texts = []

    async def fake_tokenize(prompts):
        received_texts.extend(item.get("prompt") for item in prompts)
        return [dict(item) for item in prompts]

    renderer = SimpleNamespace(tokenizer=tokenizer_class())
    (result,) = asyncio.run(
        cache_salt.wrap_tokenize_prompts(fake_tokenize, renderer, extras)([prompt])
    )
    return received_texts[0], result


def get_salt_digest(extras, **prompt):
    return tokenize_with_salt({"prompt": "text", **prompt}, extras)[0].salt


def test_distinct_salts_have_distinct_digests():
    salts = [None, "a", "b", "None", "\ud800", 1, "1", ["a"]]
    digests = [get_salt_digest({"cache_salt": salt}) for salt in salts]
    assert None not in digests
    assert len(set(digests)) == len(salts)
    assert (
        get_salt_digest(None)
        == get_salt_digest({})
        == get_salt_digest({"cache_salt": ""})
        == digests[0]
    )
    assert get_salt_digest(None, cache_salt="a") == digests[1]
    assert get_salt_digest({"cache_salt": "b"}, cache_salt="a") == digests[2]


@pytest.mark.parametrize("prompt", [{"prompt": "text"}, {"prompt_token_ids": [1]}])
def test_removes_salt_after_tokenization(prompt):
    _, result = tokenize_with_salt(prompt, {"cache_salt": "a"})
    assert result == prompt
    assert list(map(type, result.values())) == list(map(type, prompt.values()))


def test_other_tokenizer_receives_plain_str():
    assert type(tokenize_with_salt({"prompt": "text"}, None, tokenizer_class=object)[0]) is str
