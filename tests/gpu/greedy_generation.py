"""Print the checkpoint's greedy response to a chat message, with transformers on the CPU.

    python -m tests.gpu.greedy_generation OUTPUT_DIRECTORY

This module runs in vLLM's interpreter.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, DeepseekV3ForCausalLM

from .checkpoint import write_checkpoint


def main(directory):
    write_checkpoint(directory, hidden_size=512)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    messages = [{"role": "user", "content": "Is it cold in Oslo?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt_ids = tokenizer.encode(prompt)
    model = DeepseekV3ForCausalLM.from_pretrained(directory, dtype=torch.float32)
    (token_ids,) = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=40)
    print(tokenizer.decode(token_ids[len(prompt_ids) :].tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
