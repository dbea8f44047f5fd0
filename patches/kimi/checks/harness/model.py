"""A model directory without weights, with a Kimi-like chat template and a small tokenizer."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from .builders import EOS, MARKER_ABBREVIATIONS

ARCHITECTURE = "ScriptedForCausalLM"
SPECIAL_TOKENS = [EOS, "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
MARKERS = ["<think>", "</think>", *MARKER_ABBREVIATIONS.values()]
_DIRECTORY = Path(__file__).parent


def train_small_tokenizer(texts: Iterable[str] = ()) -> Tokenizer:
    """Train a byte-level tokenizer on the ASCII `texts`. Other text takes one token per byte."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*filter(str.isascii, texts), " word" * 99], trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([*MARKERS, "<tool_call>", "</tool_call>"])
    return tokenizer


def write_model(directory: Path, tokenizer: Tokenizer, *, slow: bool = True) -> Path:
    """Write a model into `directory`. With `slow`, it has a Python tokenizer, as Kimi does."""
    template = (_DIRECTORY / "template.jinja").read_text(encoding="utf-8")
    settings: dict[str, Any] = {"eos_token": EOS, "chat_template": template}
    if slow:
        shutil.copyfile(_DIRECTORY / "slow_tokenizer.py", directory / "slow.py")
        settings["auto_map"] = {"AutoTokenizer": ["slow.Slow", None]}
        settings["tokenizer_class"] = "Slow"
        settings["additional_special_tokens"] = SPECIAL_TOKENS
        settings["added_tokens_decoder"] = {
            tokenizer.token_to_id(token): {"content": token, "special": token in SPECIAL_TOKENS}
            for token in SPECIAL_TOKENS + MARKERS
        }
    else:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer.save(str(directory / ("bpe.json" if slow else "tokenizer.json")))
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    write_config(directory, tokenizer.get_vocab_size(), tokenizer.token_to_id(EOS))
    return directory


def write_config(directory: Path, vocab_size: int, eos_token_id: int) -> None:
    config = {
        "model_type": "llama",
        "architectures": [ARCHITECTURE],
        "vocab_size": vocab_size,
        "max_position_embeddings": 262144,
        "eos_token_id": eos_token_id,
    }
    (directory / "config.json").write_text(json.dumps(config))
