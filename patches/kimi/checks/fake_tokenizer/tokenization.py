"""A fake tokenizer with the interface, text splitting and performance of Kimi's tokenizer.

This file is copied into a model directory. Like Kimi's tokenizer, `encode` uses tiktoken if it gets
no extra keyword argument, and the Python implementation in transformers otherwise. The results
differ for long texts, because only the second path first splits the text at added tokens.
"""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiktoken
from transformers import PreTrainedTokenizer

MAX_TEXT_CHARS = 400_000
MAX_RUN_CHARS = 25_000
SPECIAL_TOKEN_COUNT = 256

_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERNS = (
    r"\p{Han}+",
    f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)

# GPT-2's alphabet: a printable byte maps to itself, and the other bytes map to U+0100 and above.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_TO_CHARACTER = [
    chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)
]
CHARACTER_TO_BYTE = {character: byte for byte, character in enumerate(BYTE_TO_CHARACTER)}


class TikTokenTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    vocab_files_names = {"vocab_file": "tiktoken.model"}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, vocab_file: str, added_tokens_decoder: Any, **settings: Any) -> None:
        lines = map(str.split, Path(vocab_file).read_text(encoding="ascii").splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        added_tokens = {index: token.content for index, token in added_tokens_decoder.items()}
        self.special_tokens = {
            added_tokens.get(index, f"<|reserved_token_{index}|>"): index
            for index in range(len(ranks), len(ranks) + SPECIAL_TOKEN_COUNT)
        }
        self.model = tiktoken.Encoding(
            "fake-kimi",
            pat_str="|".join(SPLIT_PATTERNS),
            mergeable_ranks=ranks,
            special_tokens=self.special_tokens,
        )
        self.decoder = {
            index: "".join(
                BYTE_TO_CHARACTER[byte] for byte in self.model.decode_single_token_bytes(index)
            )
            for index in range(self.model.n_vocab)
        }
        self.encoder = {token: index for index, token in self.decoder.items()}
        self.unk_id = self.special_tokens[str(settings["unk_token"])]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    def encode(self, text: str, allow_special_tokens: bool = True, **options: Any) -> Any:
        if options:
            return super().encode(text, **options)
        if type(text) is not str:
            raise TypeError("expected a str")
        rule = {"allowed_special": "all"} if allow_special_tokens else {"disallowed_special": ()}
        ids = []
        for part in self.pre_tokenizer_process(text):
            for offset in range(0, len(part), MAX_TEXT_CHARS):
                block = part[offset : offset + MAX_TEXT_CHARS]
                for run in self._split_whitespaces_or_nonwhitespaces(block, MAX_RUN_CHARS):
                    ids += self.model.encode(run, **rule)
        return ids

    def decode(self, token_ids: int | list[int], **options: Any) -> Any:
        if options:
            return super().decode(token_ids, **options)
        return self.model.decode([token_ids] if isinstance(token_ids, int) else token_ids)

    def pre_tokenizer_process(self, text: str) -> list[str]:
        return [text]

    @staticmethod
    def _split_whitespaces_or_nonwhitespaces(text: str, max_length: int) -> Iterator[str]:
        segment_start = run_start = 0
        for index, character in enumerate(text):
            if character.isspace() != text[run_start].isspace():
                run_start = index
            elif index - run_start == max_length:
                yield text[segment_start:index]
                segment_start = run_start = index
        yield text[segment_start:]

    @property
    def vocab_size(self) -> int:
        return len(self.decoder)

    def get_vocab(self) -> dict[str, int]:
        return self.encoder

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return [self.decoder[index] for index in self.encode(text)]

    def _convert_token_to_id(self, token: str) -> int:
        return self.encoder.get(token, self.unk_id)

    def _convert_id_to_token(self, index: int) -> str | None:
        return self.decoder.get(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        encoded = bytes(CHARACTER_TO_BYTE[character] for character in "".join(tokens))
        return encoded.decode(errors="replace")
