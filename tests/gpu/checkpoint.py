"""Write a small checkpoint with Kimi-K2's attention, whose weights make it write a tool call.

    python -m tests.gpu.checkpoint OUTPUT_DIRECTORY [HIDDEN_SIZE]

The embeddings and the output head contain a bigram table: after `<think>` the model generates
SCRIPT_TOKENS. After any other token, the distribution is close to uniform. Attention has random
weights and contributes to the logits, so a wrong cache write changes the logprobs.

This module runs in vLLM's interpreter.
"""

import base64
import itertools
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from patches.kimi.checks.fake_tokenizer.model import write_model

from .script import SCRIPT_TOKENS

LAYER_COUNT = 4
# The dimensions of one of Kimi-K2's eight tensor-parallel shards. The dense MLP is as wide as that
# shard's part of the nine experts that one token uses.
HIDDEN_SIZE, INTERMEDIATE_SIZE, HEAD_COUNT = 7168, 2304, 8
Q_RANK, KV_RANK, ROPE_DIM, NOPE_DIM = 1536, 512, 64, 128
SCRIPT_LOGIT = 40


def add_script_tokens(vocabulary_path):
    """Replace the last tokens of a tiktoken vocabulary with the script's missing tokens.

    A bigram table needs a distinct token at each position. The number of tokens does not change,
    so the special tokens keep their ids.
    """
    tokens = [line.split()[0] for line in vocabulary_path.read_bytes().splitlines()]
    script_tokens = [base64.b64encode(token.encode()) for token in SCRIPT_TOKENS if token[0] != "<"]
    missing_tokens = [token for token in script_tokens if token not in tokens]
    tokens[-len(missing_tokens) :] = missing_tokens
    lines = (b"%s %d\n" % (token, rank) for rank, token in enumerate(tokens))
    vocabulary_path.write_bytes(b"".join(lines))


def build_config(hidden_size, vocab_size, eos_token_id):
    return {
        "model_type": "kimi_k2",
        "architectures": ["DeepseekV3ForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": vocab_size,
        "eos_token_id": eos_token_id,
        "max_position_embeddings": 4096,
        "hidden_size": hidden_size,
        "intermediate_size": INTERMEDIATE_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "first_k_dense_replace": LAYER_COUNT,
        "num_nextn_predict_layers": 0,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": HEAD_COUNT,
        "q_lora_rank": Q_RANK,
        "kv_lora_rank": KV_RANK,
        "qk_rope_head_dim": ROPE_DIM,
        "qk_nope_head_dim": NOPE_DIM,
        "v_head_dim": NOPE_DIM,
        "rope_theta": 50000.0,
    }


def create_linear(output_size, input_size, gain=1.0):
    return torch.randn(output_size, input_size) * (gain / input_size**0.5)


def create_layer(hidden_size):
    return {
        "input_layernorm": torch.ones(hidden_size),
        "post_attention_layernorm": torch.ones(hidden_size),
        "self_attn.q_a_proj": create_linear(Q_RANK, hidden_size),
        "self_attn.q_a_layernorm": torch.ones(Q_RANK),
        "self_attn.q_b_proj": create_linear(HEAD_COUNT * (NOPE_DIM + ROPE_DIM), Q_RANK),
        "self_attn.kv_a_proj_with_mqa": create_linear(KV_RANK + ROPE_DIM, hidden_size),
        "self_attn.kv_a_layernorm": torch.ones(KV_RANK),
        "self_attn.kv_b_proj": create_linear(HEAD_COUNT * 2 * NOPE_DIM, KV_RANK),
        "self_attn.o_proj": create_linear(hidden_size, HEAD_COUNT * NOPE_DIM, gain=0.4),
        "mlp.gate_proj": create_linear(INTERMEDIATE_SIZE, hidden_size),
        "mlp.up_proj": create_linear(INTERMEDIATE_SIZE, hidden_size),
        "mlp.down_proj": create_linear(hidden_size, INTERMEDIATE_SIZE, gain=0.1),
    }


def create_weights(hidden_size, vocab_size, script_ids):
    torch.manual_seed(0)
    embeddings = torch.randn(vocab_size, hidden_size)
    head = create_linear(vocab_size, hidden_size)
    for token_id, next_token_id in itertools.pairwise(script_ids):
        head[next_token_id] += embeddings[token_id] * SCRIPT_LOGIT / hidden_size
    weights = {
        "model.embed_tokens": embeddings,
        "model.norm": torch.ones(hidden_size),
        "lm_head": head,
    }
    for index in range(LAYER_COUNT):
        for name, tensor in create_layer(hidden_size).items():
            weights[f"model.layers.{index}.{name}"] = tensor
    return {f"{name}.weight": tensor.bfloat16() for name, tensor in weights.items()}


def write_checkpoint(directory, hidden_size=HIDDEN_SIZE):
    write_model(directory)
    add_script_tokens(directory / "tiktoken.model")
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    script_ids = tokenizer.encode("".join(SCRIPT_TOKENS))
    assert len(set(script_ids)) == len(script_ids), f"the script repeats a token: {script_ids}"
    config = build_config(hidden_size, tokenizer.vocab_size, eos_token_id=script_ids[-1])
    (directory / "config.json").write_text(json.dumps(config))
    weights = create_weights(hidden_size, tokenizer.vocab_size, script_ids)
    save_file(weights, directory / "model.safetensors")


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), *map(int, sys.argv[2:]))
