"""A Kimi-K3 model directory for the harness."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..harness.k3_builders import CONTROL_TOKENS, EOS
from ..harness.model import write_config
from . import write_tokenizer
from .tokenization import SPECIAL_TOKEN_COUNT

_DIRECTORY = Path(__file__).parent


def write_model(
    directory: Path, tokenizer: Path | None = None, controls: Sequence[str] = CONTROL_TOKENS
) -> Path:
    """Write a K3 model into `directory`, and return `directory`.

    The ordinary tokens are those of the fake tokenizer. If `tokenizer` is set, they are K2's tokens
    from that directory, which the real K3 also uses.
    """
    directory.mkdir(parents=True, exist_ok=True)
    write_tokenizer(directory)
    shutil.copyfile(_DIRECTORY / "tokenization.py", directory / "tokenization.py")
    shutil.copyfile(_DIRECTORY / "tokenization_k3.py", directory / "tokenization_kimi.py")
    if tokenizer:
        shutil.copyfile(tokenizer / "tiktoken.model", directory / "tiktoken.model")
    ordinary_token_count = len((directory / "tiktoken.model").read_bytes().splitlines())
    names = ["[BOS]", "[EOS]", *controls, "[UNK]", "[PAD]"]
    settings = json.loads((directory / "tokenizer_config.json").read_bytes())
    settings["additional_special_tokens"] = [EOS]
    settings["added_tokens_decoder"] = {
        index: {"content": name, "special": name == EOS or name[0] == "[", "normalized": False}
        for index, name in enumerate(names, ordinary_token_count)
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(settings), encoding="ascii")
    eos_token_id = ordinary_token_count + names.index(EOS)
    write_config(directory, ordinary_token_count + SPECIAL_TOKEN_COUNT, eos_token_id)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_token_id}))
    return directory
