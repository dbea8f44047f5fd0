"""Pass a request's `cache_salt` to the tokenizer together with the prompt text.

A thread pool and, in older releases, a batching queue separate the renderer from the tokenizer, so
neither a context variable nor a keyword argument reaches it. The salt is therefore an attribute of
the text. A plain `str` has no known salt, and must not be cached.
"""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ..surface.server import Renderer

Prompt = Mapping[str, Any]
_Tokenize = Callable[..., Awaitable[list[dict[str, Any]]]]


class SaltedText(str):
    salt: bytes
    """A digest of the request's `cache_salt`, or of None if the request has no salt."""
    plain: str
    """The same text as an exact `str`. A conversion would copy megabytes."""


class SaltAwareTokenizer:
    """Marks a tokenizer that accepts `SaltedText`. Kimi's code rejects subclasses of `str`."""


def remove_salt(text: object) -> object:
    return text.plain if isinstance(text, SaltedText) else text


def add_salt(text: str, salt: object) -> SaltedText:
    return _create_salted_text(text, hashlib.sha256(repr(salt or None).encode()).digest())


def copy_salt(original: str, text: str) -> str:
    """Return `text` with the salt of `original`, if that has one."""
    return _create_salted_text(text, original.salt) if isinstance(original, SaltedText) else text


def _create_salted_text(text: str, digest: bytes) -> SaltedText:
    result = SaltedText(text)
    result.salt, result.plain = digest, text
    return result


def wrap_tokenize_prompts(
    tokenize: _Tokenize, renderer: Renderer, extras: Prompt | None
) -> _Tokenize:
    """Wrap the renderer's `tokenize_prompts_async` to attach the salt to each prompt's text.

    `extras` contains the fields that the renderer adds to the prompts after tokenization.
    """
    if not isinstance(renderer.tokenizer, SaltAwareTokenizer):
        return tokenize

    def add_prompt_salt(prompt: Prompt) -> Prompt:
        if type(text := prompt.get("prompt")) is not str:
            return prompt
        salt = (extras or {}).get("cache_salt") or prompt.get("cache_salt")
        return {**prompt, "prompt": add_salt(text, salt)}

    async def tokenize_with_salt(
        prompts: Sequence[Prompt], *args: Any, **kwargs: Any
    ) -> list[dict[str, Any]]:
        results = await tokenize(list(map(add_prompt_salt, prompts)), *args, **kwargs)
        for result in results:
            if isinstance(text := result.get("prompt"), SaltedText):
                result["prompt"] = text.plain
        return results

    return tokenize_with_salt
