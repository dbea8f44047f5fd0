"""The members of the model's own tokenizer that the fast paths use.

The tokenizer's code is known only at run time, so the `detection` module and the comparisons on
first use check it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from tiktoken import Encoding
    from transformers import AddedToken

RunSplitter = Callable[[str, int], Iterable[str]]


class Trie(Protocol):
    _tokens: set[str]


class KimiTokenizer(Protocol):
    model: Encoding
    decoder: dict[int, str]
    _split_whitespaces_or_nonwhitespaces: RunSplitter

    # The rest is transformers' interface.
    added_tokens_decoder: dict[int, AddedToken]
    all_special_tokens: list[str]
    chat_template: object
    split_special_tokens: bool
    tokens_trie: Trie

    def __len__(self) -> int: ...
    def apply_chat_template(self, chat: Any, /, **options: Any) -> Any: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def encode(self, text: str) -> list[int]: ...
    def tokenize(self, text: str, **options: Any) -> list[str]: ...
    def _tokenize(self, text: str) -> list[str]: ...
    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]: ...
    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | None]: ...
    def convert_tokens_to_string(self, tokens: list[str]) -> str: ...
