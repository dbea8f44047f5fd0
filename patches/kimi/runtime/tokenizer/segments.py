"""Encode K3 prompts with a cache of segments, most of which occurred in the previous turn.

The model's code renders the chat, on a copy of the tokenizer whose segment encoding method is
memoized. That method is a pure function, so the token ids do not depend on how it is called.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, cast

from transformers import PreTrainedTokenizer

from ..request_context import replace_template_arguments
from ..surface.server import ChatParams, Renderer
from ..surface.tokenizer import KimiTokenizer
from .bpe import copy_with_fast_bpe
from .cache import TokenIds, get_process_cache
from .cache_salt import add_salt
from .detection import UnsupportedTokenizerError, build_output_sample

SALT_ARGUMENT = "kpatch_salt"
"""The key of the salt in the template arguments. No other data reaches the encoder's thread."""

_ENCODE_METHODS = ("encode", "_encode_text_piece")
_Encode = Callable[..., list[int]]


class SaltAwareChatTokenizer:
    """Marks a tokenizer that accepts the argument `SALT_ARGUMENT`."""


def has_chat_encoder(tokenizer: KimiTokenizer) -> bool:
    is_overridden = (
        type(tokenizer).apply_chat_template is not PreTrainedTokenizer.apply_chat_template
    )
    return is_overridden and not tokenizer.chat_template


def add_salt_argument(
    renderer: Renderer, params: ChatParams, extras: Mapping[str, Any] | None
) -> Any:
    if not isinstance(renderer.tokenizer, SaltAwareChatTokenizer):
        return params
    salt = add_salt("", (extras or {}).get("cache_salt")).salt
    return replace_template_arguments(params, **{SALT_ARGUMENT: salt})


class ChatEncoder:
    """A faster equivalent of `apply_chat_template`.

    The constructor raises `UnsupportedTokenizerError` if the results differ for a sample.
    """

    def __init__(self, tokenizer: KimiTokenizer) -> None:
        self._fast_tokenizer = copy_with_fast_bpe(tokenizer)
        # If the model's code has both methods, only the one that the other calls is replaced.
        self._method_name = next(
            name for name in reversed(_ENCODE_METHODS) if name in dir(type(tokenizer))
        )
        self._encode_text: _Encode = getattr(self._fast_tokenizer, self._method_name)
        self._shared_ids = list(range(len(tokenizer)))  # the cache requires shared integers
        self._cache = get_process_cache()
        self._identity = object()  # not `self`, which the cache would keep alive

        chat = [{"role": "user", "content": build_output_sample(tokenizer.get_added_vocab())}]
        options = {"tokenize": True, "return_dict": False}
        if self.encode(b"", chat, **options) != tokenizer.apply_chat_template(chat, **options):
            raise UnsupportedTokenizerError(
                "the fast and slow paths produce different ids for a sample chat"
            )

    def encode(self, salt: bytes, conversation: Any, *args: Any, **options: Any) -> Any:
        """Call `apply_chat_template`. With an empty `salt`, the cache is not read or written."""
        request_cache: dict[tuple[str, bool], TokenIds] = {}

        def encode_text(text: str, allow_special_tokens: bool = True, **options: Any) -> list[int]:
            if options or type(text) is not str:
                return self._encode_text(text, allow_special_tokens, **options)
            if (segment := (text, allow_special_tokens)) not in request_cache:
                request_cache[segment] = self._encode_segment(*segment, salt)
            return list(request_cache[segment])

        tokenizer = copy.copy(self._fast_tokenizer)
        setattr(tokenizer, self._method_name, encode_text)
        return tokenizer.apply_chat_template(conversation, *args, **options)

    def _encode_segment(self, text: str, allows_special: bool, salt: bytes) -> TokenIds:
        scope = self._identity, salt, allows_special
        if salt and (cached := self._cache.get_segments(scope, (text,))):
            return cast(TokenIds, cached[text])
        ids = tuple(map(self._shared_ids.__getitem__, self._encode_text(text, allows_special)))
        if salt:
            self._cache.add_segments(scope, {text: ids})
        return ids
