"""A small Kimi-like tiktoken tokenizer, for `verify`, the tests and the benchmarks."""

import base64
import json
from pathlib import Path

SPECIAL_TOKENS = (
    *("[BOS]", "[EOS]", "[EOT]", "[UNK]", "[PAD]"),
    *(f"<|im_{name}|>" for name in ("end", "user", "assistant", "system", "middle")),
    *(f"<|media_{name}|>" for name in ("begin", "content", "end", "pad")),
)
MARKERS = (
    *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
)
_WORDS = (
    "the a an of to in is it if for not and or self def return class import None True else try "
    "raise with from as await async loop call name path file read word user assistant tool It's "
    'HTTP Server future task result error é Привет 123 000 <| |> </ think ): (" ", == -> ...'
)
# Some tokens end inside a character, some begin inside one, and one is U+FFFD itself.
_BYTE_SEQUENCES = (
    *(
        word.encode()
        for word in ("你好", "世界", "中文", "。", "🙂", "\ufffd\ufffd", "\n\n", "\r\n")
    ),
    *(b"\xf0\x9f\xa6", b"\xf0\x9f\x91", b"\x97\xe6", b"\xa9\xf0\x9f", b"\xa9\n"),
    *(character * 16 for character in (b" ", b"a", b"-")),
)


def build_vocabulary() -> list[bytes]:
    """Return every byte and every prefix of each word, so that BPE merges can build the words."""
    words = [(space + word).encode() for word in _WORDS.split() for space in ("", " ")]
    prefixes = {
        word[:end] for word in (*words, *_BYTE_SEQUENCES) for end in range(2, len(word) + 1)
    }
    return [bytes([byte]) for byte in range(256)] + sorted(
        prefixes, key=lambda token: (len(token), token)
    )


def write_tokenizer(directory: Path) -> None:
    """Write the tokenizer's vocabulary, code and configuration into `directory`."""
    tokens = build_vocabulary()
    ranks = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (directory / "tiktoken.model").write_text("".join(ranks), encoding="ascii")
    code = Path(__file__).with_name("tokenization.py").read_bytes()
    (directory / "tokenization_kimi.py").write_bytes(code)
    # Every second id stays reserved: tiktoken treats it as special, but transformers does not.
    added_tokens = {
        len(tokens) + 2 * slot: {
            "content": name,
            "special": name in SPECIAL_TOKENS,
            "normalized": False,
        }
        for slot, name in enumerate(SPECIAL_TOKENS + MARKERS)
    }
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added_tokens,
        "additional_special_tokens": [name for name in SPECIAL_TOKENS if name.startswith("<")],
        "clean_up_tokenization_spaces": False,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(settings), encoding="ascii")
