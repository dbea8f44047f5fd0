"""Detokenize by table lookup for tokens of complete characters, and with vLLM for the others.

For each new token, vLLM decodes a window of tokens twice and returns the difference. After an
ordinary token, with no pending bytes, that difference is the text of the new token. So vLLM needs
to decode only the last token of such a sequence, as context for the next token.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from kpatch.api.hooks.declared import Call, around, real

from ..surface.detokenizer import Detokenizer
from ..surface.engine import EngineRequest, SamplingParams
from ..surface.tokenizer import KimiTokenizer
from .detection import UnsupportedTokenizerError, build_output_sample
from .hooks import get_fast_paths
from .text import append_text


@around
def wrap_detokenizer_factory(factory: Call) -> Any:
    """Wrap the class method that creates a request's detokenizer, to enable the fast path."""

    def create_detokenizer(**options: bool) -> Any:
        request: EngineRequest = copy.copy(factory["request"])
        request.sampling_params = real(SamplingParams)(**options)
        return factory(request=request)

    detokenizer, paths = factory(), get_fast_paths(factory["tokenizer"])
    if paths and type(detokenizer) is real(Detokenizer):
        texts = paths.get_path(
            paths.token_texts, lambda tokenizer: build_token_texts(tokenizer, create_detokenizer)
        )
        if texts is not None:
            return enable_fast_path(detokenizer, texts)
    return detokenizer


class TokenTexts(dict[int, str | None]):
    """Lazily maps each token id to its text, or to None if that depends on adjacent tokens."""

    def __init__(self, tokenizer: KimiTokenizer) -> None:
        self.markers = frozenset({*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens})
        self._tokenizer = tokenizer
        self._ids = range(len(tokenizer))

    def __missing__(self, token_id: int) -> str | None:
        if token_id not in self._ids:
            return None
        (token,) = self._tokenizer.convert_ids_to_tokens([token_id])
        text = None
        if token and token not in self.markers:
            text = self._tokenizer.convert_tokens_to_string([token])
        self[token_id] = text if text and "\ufffd" not in text else None
        return self[token_id]


if TYPE_CHECKING:

    class _StockDetokenizer(Detokenizer):
        def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None: ...
        def decode_next(self, next_token_id: int) -> str: ...
else:
    _StockDetokenizer = object  # `_create_fast_class` adds vLLM's class as a base


class _FastDetokenizerMixin(_StockDetokenizer):
    token_ids: list[int]
    token_texts: TokenTexts
    _follows_plain_text = False
    _pending_token_id: int | None = None  # the last token, if vLLM has not decoded it

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        """Append the text of all `new_token_ids` at once, if no stop condition must be checked."""
        if not (self.stop or stop_terminated) and (text := self._look_up_text(new_token_ids)):
            self.token_ids += new_token_ids
            append_text(self, text)
            return None
        return super().update(new_token_ids, stop_terminated)

    def decode_next(self, next_token_id: int) -> str:
        if text := self._look_up_text([next_token_id]):
            return text
        if self._pending_token_id is not None:
            # vLLM reads the token from `token_ids`, not from the argument.
            all_token_ids, self.token_ids = self.token_ids, [self._pending_token_id]
            super().decode_next(self._pending_token_id)
            self.token_ids, self._pending_token_id = all_token_ids, None
        text = super().decode_next(next_token_id)
        self._follows_plain_text = bool(text and self.token_texts[next_token_id])
        return text

    def _look_up_text(self, ids: list[int]) -> str:
        """Return the text of `ids`, or "" without a state change if the slow path is required."""
        if not (self._follows_plain_text and ids):
            return ""
        text, texts = "", self.token_texts
        for token_id in ids:
            if (token_text := texts[token_id]) is None:
                return ""
            text += token_text
        self._pending_token_id = ids[-1]
        return text


@functools.cache
def _create_fast_class(stock: type) -> type:
    return type(stock.__name__, (_FastDetokenizerMixin, stock), {})


def enable_fast_path(detokenizer: Detokenizer, texts: TokenTexts) -> Detokenizer:
    detokenizer.__class__ = _create_fast_class(type(detokenizer))
    cast(_FastDetokenizerMixin, detokenizer).token_texts = texts
    return detokenizer


def build_token_texts(
    tokenizer: KimiTokenizer, create_detokenizer: Callable[..., Detokenizer]
) -> TokenTexts:
    """Return the token text table for `tokenizer`, after validating it on a sample.

    Raise `UnsupportedTokenizerError` unless each step produces the same text and state as vLLM's
    loop.
    """
    texts = TokenTexts(tokenizer)
    ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(build_output_sample(texts.markers)))
    for step, (skip_special, add_spaces) in enumerate(
        itertools.product((False, True), repeat=2), start=1
    ):
        options = {"skip_special_tokens": skip_special, "spaces_between_special_tokens": add_spaces}
        stock = create_detokenizer(**options)
        batched, per_token = (
            enable_fast_path(create_detokenizer(**options), texts),
            enable_fast_path(create_detokenizer(**options), texts),
        )
        for detokenizer in (stock, batched, per_token):
            detokenizer.token_ids.clear()  # the prompt, which would be slow to compare
        for step_ids in (ids[offset : offset + step] for offset in range(0, len(ids), step)):
            stock.update(step_ids, False)
            batched.update(step_ids, False)
            type(stock).update(per_token, step_ids, False)
            if batched.output_text != stock.output_text or vars(batched) != vars(per_token):
                raise UnsupportedTokenizerError(
                    "the fast and slow paths produce different texts for a sample"
                )
    return texts
