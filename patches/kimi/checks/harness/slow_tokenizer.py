"""A Python tokenizer that is copied into the model directory.

Kimi's tokenizer is also written in Python, and vLLM uses a different detokenizer for those.
"""

import os
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizer


class Slow(PreTrainedTokenizer):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        self.bpe_tokenizer = Tokenizer.from_file(os.path.join(settings["name_or_path"], "bpe.json"))
        self.vocabulary: dict[str, int] = self.bpe_tokenizer.get_vocab()
        super().__init__(**settings)

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    def get_vocab(self) -> dict[str, int]:
        return self.vocabulary

    def _tokenize(self, text: str, **_: Any) -> Any:
        return self.bpe_tokenizer.encode(text).tokens

    def _convert_token_to_id(self, token: str) -> Any:
        return self.bpe_tokenizer.token_to_id(token)

    def _convert_id_to_token(self, index: int) -> Any:
        return self.bpe_tokenizer.id_to_token(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> Any:
        return self.bpe_tokenizer.decoder.decode(tokens)
