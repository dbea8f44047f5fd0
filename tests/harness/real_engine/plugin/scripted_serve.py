"""Write a model directory, and run `vllm serve` on it.

The first argument has the model options as JSON. The other arguments are flags for `vllm serve`.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import bootstrap

TOKENIZER_EOS = "[EOS]"
K3_TOKENIZER_FILES = ("tokenization_kimi.py", "encoding_k3.py", "tokenizer_config.json")


def write_kimi_like_model(directory, slow):
    """Write the harness's model, with two properties of Kimi that affect only the engine."""
    from patches.kimi.checks.harness.builders import EOS
    from patches.kimi.checks.harness.model import write_model

    tokenizer = bootstrap.train_test_tokenizer()
    tokenizer.add_special_tokens([TOKENIZER_EOS])
    directory.mkdir()
    write_model(directory, tokenizer, slow=slow)
    # The end-of-turn token differs from the tokenizer's EOS, which is the one that grammars use.
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    settings["eos_token"] = TOKENIZER_EOS
    generation = {"eos_token_id": tokenizer.token_to_id(EOS)}
    (directory / "generation_config.json").write_text(json.dumps(generation))
    if slow:
        added = {"content": TOKENIZER_EOS, "special": True}
        settings["added_tokens_decoder"][tokenizer.token_to_id(TOKENIZER_EOS)] = added
        with (directory / "slow.py").open(
            "a"
        ) as source_file:  # xgrammar detects the type by this name
            source_file.write("\nSlow.vocab_files_names = {'vocab_file': 'inner.tiktoken'}\n")
        (directory / "inner.tiktoken").touch()
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model_for_tokenizer(directory, tokenizer):
    from patches.kimi.checks.fake_tokenizer.model import write_model

    config = json.loads((write_model(directory, tokenizer) / "config.json").read_text())
    generation = {"eos_token_id": config["eos_token_id"]}
    (directory / "generation_config.json").write_text(json.dumps(generation))


def run_server(model_options, *flags):
    import vllm.entrypoints.cli.serve  # noqa: F401  (otherwise imported after start-up)
    from vllm.entrypoints.cli.main import main

    directory = Path(os.environ["SCRIPTED_STATE"], "model")
    directory.with_name("api.pid").write_text(str(os.getpid()))
    options = json.loads(model_options)
    tokenizer_directory, is_k3 = options.pop("tokenizer"), options.pop("k3")
    if is_k3:
        from patches.kimi.checks.fake_tokenizer.k3_model import write_model

        write_model(directory, tokenizer_directory and Path(tokenizer_directory))
        if tokenizer_directory:  # replace the fake tokenizer's code and control tokens
            for name in K3_TOKENIZER_FILES:
                shutil.copyfile(Path(tokenizer_directory, name), directory / name)
    elif tokenizer_directory:
        write_model_for_tokenizer(directory, Path(tokenizer_directory))
    else:
        write_kimi_like_model(directory, **options)
    sys.argv[1:] = [
        *("serve", str(directory), "--served-model-name=kimi", "--host=127.0.0.1"),
        *("--enforce-eager", "--trust-remote-code", "--dtype=bfloat16"),
        *("--max-model-len=32768", "--max-num-seqs=32", "--disable-uvicorn-access-log"),
        *("--hf-overrides", '{"model_type": "kimi_k2"}', *flags),
    ]
    bootstrap.restore_garbage_collection()
    main()


if __name__ == "__main__":
    run_server(*sys.argv[1:])
