"""Run `LLM.chat` on the scripted platform, and write the prompts to prompts.json.

The argument is a JSON object that maps each model type to its messages.
"""

import json
import sys
from pathlib import Path

import bootstrap
from scripted_serve import write_kimi_like_model
from vllm import LLM, SamplingParams

from patches.kimi.checks.fake_tokenizer import k3_model


def get_prompt(model_type, messages):
    model_directory = Path(model_type).absolute()
    if model_type == "kimi_k3":
        k3_model.write_model(model_directory)
    else:
        write_kimi_like_model(model_directory, slow=True)
    llm = LLM(
        str(model_directory),
        tokenizer_mode="kimi_k3" if model_type == "kimi_k3" else "auto",
        trust_remote_code=True,
        enforce_eager=True,
        dtype="bfloat16",
        max_model_len=4096,
    )
    # Set after loading, because the real config classes reject the small model's fields.
    llm.model_config.hf_config.model_type = model_type
    (output,) = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    tokenizer, token_ids = llm.get_tokenizer(), output.prompt_token_ids
    added_tokens = {index: token for token, index in tokenizer.get_added_vocab().items()}
    return {
        "text": tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(token_ids)),
        "control_tokens": [added_tokens[index] for index in token_ids if index in added_tokens],
    }


if __name__ == "__main__":
    bootstrap.restore_garbage_collection()
    prompts = {key: get_prompt(key, messages) for key, messages in json.loads(sys.argv[1]).items()}
    Path("prompts.json").write_text(json.dumps(prompts))
