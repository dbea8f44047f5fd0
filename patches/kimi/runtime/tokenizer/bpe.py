"""Encode text segments that contain no added token.

The model's tokenizer code still decides where the text is split, and at which lengths. It runs on a
copy of the tokenizer in which three slow components are replaced.
"""

import copy
import dataclasses
import functools
import random
import re
from collections.abc import Callable, Iterable
from typing import Any, cast

import tiktoken

from ..surface.tokenizer import KimiTokenizer, RunSplitter
from .detection import UnsupportedTokenizerError

_PATTERN_SUFFIX = r"|\s+(?!\S)|\s+"
_SPACE = re.compile(r"\s")


def copy_with_fast_bpe(tokenizer: KimiTokenizer) -> KimiTokenizer:
    fast_tokenizer = copy.copy(tokenizer)
    fast_tokenizer.model = _FastEncoding(tokenizer.model)
    fast_tokenizer._split_whitespaces_or_nonwhitespaces = _create_fast_splitter(
        tokenizer._split_whitespaces_or_nonwhitespaces
    )
    return fast_tokenizer


def create_segment_encoder(tokenizer: KimiTokenizer) -> Callable[[str], list[int]]:
    fast_tokenizer = copy_with_fast_bpe(tokenizer)
    # `_tokenize` converts each id to a string through `decoder`, and transformers converts it back.
    # A `decoder` that maps ids to ids avoids both conversions.
    token_strings = [tokenizer.decoder[index] for index in range(len(tokenizer.decoder))]
    context = _TokenizeContext(
        fast_tokenizer.encode, tokenizer.convert_tokens_to_ids(token_strings)
    )
    return functools.partial(cast(Any, type(tokenizer)._tokenize), context)


@dataclasses.dataclass(slots=True)
class _TokenizeContext:
    """The `self` argument for `_tokenize`, with attribute access twice as fast as a tokenizer's."""

    encode: Callable[[str], list[int]]
    decoder: list[int]


class _FastEncoding:
    """Wraps a tiktoken encoding to skip its special token search and the setup on each call."""

    def __init__(self, original: tiktoken.Encoding) -> None:
        self._original = original
        self._optimized = _optimize_pattern(original)
        self._special_prefix_patterns = compile_word_patterns(
            token[:8] for token in original.special_tokens_set
        )

    def encode(self, text: str, **options: Any) -> Any:
        if options == {"disallowed_special": ()}:
            return self._optimized.encode_ordinary(text)
        if options != {"allowed_special": "all"} or any(
            pattern.search(text) for pattern in self._special_prefix_patterns
        ):
            return self._original.encode(text, **options)
        return self._optimized.encode_ordinary(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _optimize_pattern(encoding: tiktoken.Encoding) -> tiktoken.Encoding:
    """Return an equivalent of `encoding` that is about 25% faster.

    A single lookahead makes tiktoken's regex engine try every alternative separately. An atomic
    group compiles the other alternatives to one automaton. It matches the same text, because
    nothing follows the group.
    """
    pattern = encoding._pat_str
    if not pattern.endswith(_PATTERN_SUFFIX):
        return encoding
    return tiktoken.Encoding(
        encoding.name,
        pat_str=f"(?>{pattern.removesuffix(_PATTERN_SUFFIX)}){_PATTERN_SUFFIX}",
        mergeable_ranks=encoding._mergeable_ranks,
        special_tokens=encoding._special_tokens,
    )


def _create_fast_splitter(original: RunSplitter) -> RunSplitter:
    """Wrap `original` so that it runs only if the text may contain a run that must be split.

    The model's splitter reads every character in Python, and almost never finds such a run.
    """

    def split_runs(text: str, max_length: int, /) -> Iterable[str]:
        return original(text, max_length) if _can_contain_long_run(text, max_length) else (text,)

    rng = random.Random(0)
    for _ in range(200):
        alphabets = rng.sample([" ", "\n", "\t\u3000", "a", "aB", "7", ".-", "中", "🙂"], k=4)
        text = "".join(
            "".join(rng.choices(alphabet, k=rng.randrange(12))) for alphabet in alphabets
        )
        if list(split_runs(text, 16)) != list(original(text, 16)):
            raise UnsupportedTokenizerError("it splits long runs of characters by another rule")
    return split_runs


def _can_contain_long_run(text: str, max_length: int) -> bool:
    """Return False if `text` cannot contain a run of more than `max_length` characters.

    Such a run, of whitespace or of non-whitespace, fills an aligned block of half that length.
    """
    if len(text) <= max_length:
        return False
    block_size = max(max_length // 2, 1)
    blocks = (
        text[offset : offset + block_size]
        for offset in range(0, len(text) - block_size + 1, block_size)
    )
    return any(block.isspace() or not _SPACE.search(block) for block in blocks)


def compile_word_patterns(literals: Iterable[str]) -> list[re.Pattern[str]]:
    """Return one capturing pattern per first character of `literals`, the largest group first.

    `re` scans for one first character several times as fast as for a set of them.
    """
    suffixes: dict[str, list[str]] = {}
    for literal in sorted(set(literals)):
        suffixes.setdefault(literal[0], []).append(re.escape(literal[1:]))
    groups = sorted(suffixes.items(), key=lambda item: -len(item[1]))
    return [
        re.compile(f"({re.escape(first_char)}(?:{'|'.join(group)}))")
        for first_char, group in groups
    ]
