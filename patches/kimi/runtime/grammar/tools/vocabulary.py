"""Kimi's vocabulary as llguidance needs it, and the token ids of the tool call markers."""

from typing import Any, NamedTuple

import llguidance
import numpy

from ...server_config import TEMPLATE_FORMAT
from ...surface.grammar import EngineTokenizer

_SPECIAL_PREFIX = b"\xff"  # llguidance never matches a token with this prefix as text
_JSON_WHITESPACE = b" \t\r\n"
# A byte-level vocabulary stores these bytes unchanged, and maps the others to U+0100 and above.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_DECODER = dict(enumerate(sorted({*range(0x100)} - _PRINTABLE_BYTES), 0x100))


class _TokenizerAdapter(NamedTuple):
    """The tokenizer interface of llguidance. It encodes only to force tokens, which is disabled."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []


class MaskVocabulary:
    """The bytes of each token and the marker ids. It needs no backend and no fast tokenizer."""

    def __init__(self, tokenizer: EngineTokenizer, size: int) -> None:
        ids = tokenizer.get_vocab()
        self.eos = tokenizer.eos_token_id
        markers = TEMPLATE_FORMAT.markers
        self.section, self.section_end = ids[markers.section_begin], ids[markers.section_end]
        self.call, self.call_end = ids[markers.call_begin], ids[markers.call_end]
        self.arguments = ids[markers.arguments_begin]
        # Special tokens never reach the client, so they cannot be part of an argument.
        special_ids = set(tokenizer.all_special_ids) - {ids.get(marker) for marker in markers}
        self.texts = [b""] * size
        for token_text, token in ids.items():
            if token < size and token not in special_ids and token != self.eos:
                self.texts[token] = _decode_token(token_text)
        separators = (b" ", b"\n", b"\n\n")
        self.spaces = frozenset(
            token for token, text in enumerate(self.texts) if text in separators
        )
        self.whitespace_ids = frozenset(
            token_id
            for token_id, text in enumerate(self.texts)
            if text and not text.lstrip(_JSON_WHITESPACE)
        )
        self.stripped_ids = _build_stripped_ids(self.texts)
        tokens = _TokenizerAdapter(
            [text or _SPECIAL_PREFIX + b"hidden" for text in self.texts], self.eos
        )
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))

    def is_text(self, token: int) -> bool:
        return 0 <= token < len(self.texts) and bool(self.texts[token])


def _build_stripped_ids(texts: list[bytes]) -> Any:
    """Map each token id to the id of its text without leading whitespace, or else to itself."""
    ids_by_text = {text: token_id for token_id, text in enumerate(texts) if text}
    stripped_ids = numpy.arange(len(texts), dtype=numpy.int32)
    for token_id, text in enumerate(texts):
        if (stripped := text.lstrip(_JSON_WHITESPACE)) != text:
            stripped_ids[token_id] = ids_by_text.get(stripped, token_id)
    return stripped_ids


def _decode_token(token_text: str) -> bytes:
    """Return the bytes of a vocabulary entry, or no bytes if it cannot be part of UTF-8 text."""
    try:
        text = token_text.translate(_BYTE_DECODER).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is stored as plain text
        text = token_text.encode()
    return b"" if _SPECIAL_PREFIX in text else text  # 0xFF never occurs in UTF-8
