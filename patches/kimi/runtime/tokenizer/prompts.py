"""Encode a prompt by splitting it into messages and tokenizing only those that are not cached."""

from collections.abc import Callable

from ..server_config import TEMPLATE_FORMAT
from ..surface.tokenizer import KimiTokenizer
from .bpe import compile_word_patterns, create_segment_encoder
from .cache import TokenIds, get_process_cache
from .detection import UnsupportedTokenizerError, build_prompt_sample, require_supported_tokenizer

_END_OF_MESSAGE = TEMPLATE_FORMAT.end_of_message


class PromptEncoder:
    """A faster equivalent of `tokenize` followed by `convert_tokens_to_ids`.

    The constructor raises `UnsupportedTokenizerError` if the results differ for a sample.
    """

    def __init__(self, tokenizer: KimiTokenizer) -> None:
        require_supported_tokenizer(tokenizer)
        self._marker_ids = {name: (index,) for name, index in tokenizer.get_added_vocab().items()}
        self._marker_patterns = compile_word_patterns(self._marker_ids)
        # `str.split` is several times as fast as `re`, which then runs only on uncached messages.
        has_end_of_message = _END_OF_MESSAGE in self._marker_ids
        self._separator = _END_OF_MESSAGE if has_end_of_message else min(self._marker_ids)
        self._encode_plain_text: Callable[[str], list[int]] = create_segment_encoder(tokenizer)
        self._cache = get_process_cache()
        self._identity = object()  # not `self`, which the cache would keep alive

        sample = build_prompt_sample(self._marker_ids, tokenizer.model.special_tokens_set)
        tokens = tokenizer.tokenize(sample, split_special_tokens=False)
        if self.encode(sample, None) != tokenizer.convert_tokens_to_ids(tokens):
            raise UnsupportedTokenizerError(
                "the fast and slow paths produce different ids for a sample"
            )

    def encode(self, text: str, salt: bytes | None) -> list[int]:
        """Return the token ids of `text`. Without a `salt`, the cache is not read or written."""
        segments = text.split(self._separator)
        scope = self._identity, salt
        ids_by_segment = self._cache.get_segments(scope, segments) if salt else {}
        new_entries = {
            segment: self._encode_segment(segment, 0)
            for segment in dict.fromkeys(segments)
            if segment not in ids_by_segment
        }
        if salt:
            self._cache.add_segments(scope, new_entries)
        ids_by_segment |= new_entries
        ids: list[int] = []
        for segment in segments:
            ids += ids_by_segment[segment]
            ids += self._marker_ids[self._separator]
        ids.pop()
        return ids

    def _encode_segment(self, segment: str, first_pattern_index: int) -> TokenIds:
        if not segment:
            return ()
        if segment in self._marker_ids:
            return self._marker_ids[segment]
        for pattern_index in range(first_pattern_index, len(self._marker_patterns)):
            if len(parts := self._marker_patterns[pattern_index].split(segment)) > 1:
                ids: list[int] = []
                for part in parts:
                    ids += self._encode_segment(part, pattern_index + 1)
                return tuple(ids)
        return tuple(self._encode_plain_text(segment))
