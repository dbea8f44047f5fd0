"""A Kimi-K2 model directory for the harness, with a tiktoken tokenizer."""

import json
import shutil
from pathlib import Path

from .. import harness
from ..harness.builders import EOS
from ..harness.model import write_config
from . import write_tokenizer
from .tokenization import SPECIAL_TOKEN_COUNT


def write_model(directory: Path, tokenizer: Path | None = None) -> Path:
    """Write a K2 model into `directory`, and return `directory`.

    It has the fake tokenizer, or the tokenizer and chat template from the directory `tokenizer`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(
        Path(harness.__file__).with_name("template.jinja"), directory / "chat_template.jinja"
    )
    if tokenizer is None:
        write_tokenizer(directory)
    else:
        for pattern in ("*.py", "*.jinja", "tiktoken.model", "tokenizer_config.json"):
            for path in tokenizer.glob(pattern):
                shutil.copyfile(path, directory / path.name)
    added_tokens = json.loads((directory / "tokenizer_config.json").read_bytes())[
        "added_tokens_decoder"
    ]
    (eos_token_id,) = (
        int(index) for index, token in added_tokens.items() if token["content"] == EOS
    )
    ordinary_token_count = len((directory / "tiktoken.model").read_bytes().splitlines())
    write_config(directory, ordinary_token_count + SPECIAL_TOKEN_COUNT, eos_token_id)
    return directory
