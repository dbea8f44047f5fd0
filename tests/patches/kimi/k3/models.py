"""Write a K3 model that accepts images and has no weights. This runs in the server process."""

import json
import shutil
from pathlib import Path

import vision
from vllm import ModelRegistry
from vllm.models.kimi_k3 import KimiK3ForConditionalGeneration

from patches.kimi.checks.fake_tokenizer import k3_model
from patches.kimi.checks.harness.k3_builders import CONTROL_TOKENS, EOS

MEDIA_TOKENS = [f"<|media_{name}|>" for name in ("begin", "content", "end", "pad")]


def write_model(_, directory, source=None, encoder=None, model_type="kimi_k3", efforts=None):
    """Write the fake tokenizer, or Moonshot's from `source` with the encoder file `encoder`.

    `efforts` replaces the efforts that the fake tokenizer accepts.
    """
    directory = k3_model.write_model(Path(directory), controls=[*CONTROL_TOKENS, *MEDIA_TOKENS])
    if source:
        for name in ("tokenization_kimi.py", "tokenizer_config.json", "tiktoken.model"):
            shutil.copyfile(Path(source, name), directory / name)
        shutil.copyfile(Path(source, encoder), directory / "encoding_k3.py")
    if efforts:
        with (directory / "tokenization_kimi.py").open("a") as file:
            print(f"EFFORTS = {efforts!r}", file=file)
    tokens = json.loads((directory / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    ids = {token["content"]: int(index) for index, token in tokens.items()}
    architecture = KimiK3ForConditionalGeneration.__name__
    ModelRegistry.register_model(architecture, KimiK3ForConditionalGeneration)
    files = {
        "config.json": {
            "model_type": model_type,
            "architectures": [architecture],
            "media_placeholder_token_id": ids["<|media_pad|>"],
            "text_config": {"vocab_size": ids["[BOS]"] + 256, "max_position_embeddings": 262144},
        },
        "generation_config.json": {"eos_token_id": ids[EOS]},
        "preprocessor_config.json": {
            "auto_map": {"AutoImageProcessor": "image_processor.FakeImageProcessor"},
            "media_proc_cfg": vision.MEDIA_CONFIG,
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    (directory / "image_processor.py").write_text(vision.IMAGE_PROCESSOR)
