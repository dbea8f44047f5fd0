"""Recognize Kimi's tokenizer, whose code comes with the model and may differ.

The fast paths are used only after they match the tokenizer's own results on the sample texts here.
"""

from collections.abc import Iterable

import tiktoken
from transformers import PreTrainedTokenizer

from ..surface.tokenizer import KimiTokenizer

RUN_SPLITTER = "_split_whitespaces_or_nonwhitespaces"
# The fast path bypasses these methods, so the model's tokenizer must not override them.
_BYPASSED_METHODS = ("tokenize", "prepare_for_tokenization", "_encode_plus", "_batch_encode_plus")
_SAMPLE_TEXT = (
    " It's the  HTTPServer's 1234567th call;\tWE'LL see.\r\n\n"
    "    def f(x):  \n        return x['a'] <= 3.50 \n"
    "你好，世界。漢字とかな 한국어 Привет مرحبا ｆｕｌｌ ﬁ"  # noqa: RUF001
    " é e\u0301 ² İß\u00a0\u3000\u2028\u200b\x00\x1c\x85"
    "🙂👩\u200d👩\u200d👧🦩𠜎 \ufffd a . b , c n't  "
)


class UnsupportedTokenizerError(Exception):
    """The fast path cannot reproduce this tokenizer. The message describes the difference."""


def is_kimi_tokenizer(tokenizer: object) -> bool:
    return isinstance(tokenizer, PreTrainedTokenizer) and any(
        base_class.__name__ == "TikTokenTokenizer" or RUN_SPLITTER in vars(base_class)
        for base_class in type(tokenizer).__mro__
    )


def require_supported_tokenizer(tokenizer: KimiTokenizer) -> None:
    for base_class in type(tokenizer).__mro__:
        if base_class not in PreTrainedTokenizer.__mro__:
            for name in _BYPASSED_METHODS:
                if name in vars(base_class):
                    raise UnsupportedTokenizerError(f"it overrides `{name}`")
    if type(tokenizer.model) is not tiktoken.Encoding:
        raise UnsupportedTokenizerError("its `model` is not a `tiktoken.Encoding`")
    added_tokens = tokenizer.added_tokens_decoder.values()
    for token in added_tokens:
        if token.lstrip or token.rstrip or token.single_word:
            raise UnsupportedTokenizerError(
                f"its token {token.content!r} depends on the text around it"
            )
    markers = {token.content for token in added_tokens}
    if not markers == tokenizer.tokens_trie._tokens >= set(tokenizer.all_special_tokens):
        raise UnsupportedTokenizerError("it does not split text exactly at its added tokens")
    if _can_overlap(markers):
        raise UnsupportedTokenizerError("its added tokens can overlap")


def _can_overlap(tokens: Iterable[str]) -> bool:
    """Return whether two matches of `tokens` can overlap. If not, search order is irrelevant."""
    tokens = set(tokens)
    prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
    return any(
        token[start:] in prefixes for token in tokens for start in range(1, len(token))
    ) or any(
        token in other_token for token in tokens for other_token in tokens if token != other_token
    )


def build_output_sample(markers: Iterable[str]) -> str:
    """Return a sample output text. It is short, because outputs are compared token by token."""
    first, *_, last = 2 * sorted(markers)
    return f"{first}{_SAMPLE_TEXT}{last}{first} a{last}🦩{first}b c"


def build_prompt_sample(markers: Iterable[str], special_tokens: Iterable[str]) -> str:
    markers = sorted(markers)
    reserved_tokens = sorted(set(special_tokens).difference(markers))[:2]
    marker_samples = (
        f"a {tag} b{tag}{tag}\n{tag[:-1]}{tag}{tag[1:]} {tag.swapcase()}"
        for tag in markers + reserved_tokens
    )
    return "".join(
        [
            _SAMPLE_TEXT,
            *marker_samples,
            _SAMPLE_TEXT,
            "\ud83d lone \ude42\ud83d\ude42",
            _SAMPLE_TEXT,
        ]
    )
