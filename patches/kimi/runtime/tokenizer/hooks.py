"""Add the fast paths to a loaded tokenizer, if it is a Kimi tokenizer."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from transformers import BatchEncoding, PreTrainedTokenizer

from kpatch.api.hooks.declared import Call, around

from ..surface.tokenizer import KimiTokenizer
from . import settings
from .cache_salt import SaltAwareTokenizer, SaltedText, remove_salt
from .detection import UnsupportedTokenizerError, is_kimi_tokenizer
from .prompts import PromptEncoder
from .segments import SALT_ARGUMENT, ChatEncoder, SaltAwareChatTokenizer, has_chat_encoder

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Shorter texts stay on the slow path unless they are prompts, so that a process which only looks
# up a few markers never builds the fast path.
_MIN_FAST_PATH_CHARS = 1000


@around
def wrap_tokenizer_factory(make_copy: Call) -> object:
    """Wrap the function that creates every cached copy of a tokenizer, including unpickled ones."""
    tokenizer, cached = make_copy["tokenizer"], make_copy()
    is_new = cached is not tokenizer and not isinstance(cached, _FastTokenizerMixin)
    if is_new and settings.is_enabled() and is_kimi_tokenizer(tokenizer):
        stock_class = type(cached)
        mixin = _FastChatTokenizerMixin if has_chat_encoder(tokenizer) else _FastTokenizerMixin
        bases = mixin, stock_class
        cached.__class__ = type(stock_class.__name__, bases, {"__module__": stock_class.__module__})
        cast(_FastTokenizerMixin, cached).fast_paths = _FastPaths(tokenizer)
    return cached


def get_fast_paths(tokenizer: object) -> "_FastPaths | None":
    return tokenizer.fast_paths if isinstance(tokenizer, _FastTokenizerMixin) else None


class _LazyPath(Generic[T]):
    """A fast path that is built and validated on first use, and again after tokens are added."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cached: tuple[object, T] | None = None

    def get_or_build(self, added_tokens: object, build: Callable[[], T]) -> T:
        with self._lock:
            if self._cached is None or self._cached[0] != added_tokens:
                self._cached = added_tokens, build()
            return self._cached[1]


class _FastPaths:
    """A tokenizer's fast paths. If one differs from the slow path, all of them are disabled."""

    def __init__(self, tokenizer: KimiTokenizer) -> None:
        self._tokenizer = tokenizer
        self.is_enabled = True
        self._prompt_encoder = _LazyPath[PromptEncoder]()
        self.chat_encoder = _LazyPath[ChatEncoder]()
        self.token_texts = _LazyPath[Any]()

    def get_prompt_encoder(self) -> PromptEncoder | None:
        return self.get_path(self._prompt_encoder, PromptEncoder)

    def get_path(self, path: _LazyPath[T], build: Callable[[KimiTokenizer], T]) -> T | None:
        if not self.is_enabled:
            return None
        try:
            return path.get_or_build(
                self._tokenizer.added_tokens_decoder, lambda: build(self._tokenizer)
            )
        except Exception as error:  # the model's code can raise any exception on unexpected input
            self.disable(error)
            return None

    def disable(self, error: Exception) -> None:
        self.is_enabled = False
        _warn_unsupported(
            str(error)
            if isinstance(error, UnsupportedTokenizerError)
            else f"{type(error).__name__}: {error}"
        )


@functools.cache
def _warn_unsupported(reason: str) -> None:
    logger.warning(
        "kimi-tokenizer: this tokenizer is unlike the Kimi tokenizers that kpatch knows (%s), so "
        "the slow path is used. Token ids and text are correct. Set %s=0 to silence this warning.",
        reason,
        settings.ENABLE_VARIABLE,
    )


@functools.cache
def _get_postprocessing_options() -> frozenset[str]:
    """Return the options that apply after tokenization, such as truncation and padding.

    Any other option may change how the text is split.
    """
    names = inspect.signature(PreTrainedTokenizer._encode_plus).parameters
    return frozenset(names) - {"text_pair", "is_split_into_words", "split_special_tokens"}


def _is_postprocessing_noop(options: Mapping[str, Any], ids: list[int]) -> bool:
    """Return whether `options` request only `ids`, without added tokens or truncation."""
    enabled_options = {name for name, value in options.items() if value and value != "do_not_pad"}
    is_within_limit = len(ids) <= (options.get("max_length") or len(ids))
    return is_within_limit and enabled_options <= {"truncation_strategy", "max_length", "verbose"}


class _FastTokenizerMixin(SaltAwareTokenizer):
    """Passes token ids instead of text to transformers, which still truncates and pads them."""

    fast_paths: _FastPaths
    split_special_tokens: bool

    def _encode_plus(self, text: object, *args: Any, **options: Any) -> Any:
        ids = None if args else self._encode_fast(text, options)
        if ids and isinstance(text, SaltedText) and _is_postprocessing_noop(options, ids):
            # vLLM reads only `input_ids`, and transformers would build three lists of this size.
            return BatchEncoding({"input_ids": ids})
        return cast(Any, super())._encode_plus(ids or remove_salt(text), *args, **options)

    def _batch_encode_plus(self, batch_text_or_text_pairs: Any, *args: Any, **options: Any) -> Any:
        """Encode a batch in transformers 4. Version 5 calls `_encode_plus` for each text."""
        batch = [
            (ids, None)
            if not args and (ids := self._encode_fast(text, options))
            else remove_salt(text)
            for text in batch_text_or_text_pairs
        ]
        return cast(Any, super())._batch_encode_plus(batch, *args, **options)

    def _encode_fast(self, text: object, options: Mapping[str, object]) -> list[int] | None:
        if not isinstance(text, str) or self.split_special_tokens:
            return None
        other_options = options.keys() - _get_postprocessing_options()
        if any(options[name] is not None and options[name] is not False for name in other_options):
            return None
        salt = text.salt if isinstance(text, SaltedText) else None
        if salt is None and len(text) < _MIN_FAST_PATH_CHARS:
            return None
        encoder = self.fast_paths.get_prompt_encoder()
        try:
            return encoder.encode(str(remove_salt(text)), salt) if encoder else None
        except Exception:  # if the text is invalid, the slow path raises the error to report
            logger.debug("kimi-tokenizer: one text takes the slow path", exc_info=True)
            return None


class _FastChatTokenizerMixin(_FastTokenizerMixin, SaltAwareChatTokenizer):
    def apply_chat_template(self, *args: Any, **options: Any) -> Any:
        salt, paths = options.pop(SALT_ARGUMENT, None), self.fast_paths
        has_encoder = isinstance(salt, bytes) and not options.get("chat_template")
        if has_encoder and (encoder := paths.get_path(paths.chat_encoder, ChatEncoder)):
            return encoder.encode(salt, *args, **options)
        return cast(Any, super()).apply_chat_template(*args, **options)
