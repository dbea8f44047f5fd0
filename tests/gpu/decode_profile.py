"""Run vLLM's engine in this process, and save greedy logprobs and a profile of decode steps.

    python -m tests.gpu.decode_profile MODEL_DIRECTORY KV_CACHE_DTYPE OUTPUT_PATH

After start-up the process creates OUTPUT_PATH and waits for the end of stdin. Several engines can
therefore start in parallel, and then be profiled one at a time.

This module runs in vLLM's interpreter, with VLLM_ENABLE_V1_MULTIPROCESSING=0.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile
from vllm import LLM, SamplingParams

BATCH_SIZES = (1, 64)
PROFILED_STEP_COUNT = 50
# Token ids below 256 are bytes. The lengths differ, so that the requests use different cache rows.
PROMPTS = [
    {"prompt_token_ids": [(index * 97 + offset * 31) % 256 for offset in range(20 + index)]}
    for index in range(max(BATCH_SIZES))
]


def start_engine(model_directory, kv_cache_dtype):
    # Inductor selects kernels by timing them, so two compiled engines can round differently.
    compilation_config = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return LLM(
        model_directory,
        trust_remote_code=True,
        max_num_seqs=max(BATCH_SIZES),
        kv_cache_dtype=kv_cache_dtype,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        compilation_config=compilation_config,
    )


def generate_logprobs(llm):
    """Return the token id and the logprob at each position of eight greedy completions."""
    parameters = SamplingParams(temperature=0, max_tokens=128, logprobs=0, ignore_eos=True)
    results = llm.generate(PROMPTS[:8], parameters, use_tqdm=False)
    return [
        (token_id, logprobs[token_id].logprob)
        for output in (result.outputs[0] for result in results)
        for token_id, logprobs in zip(output.token_ids, output.logprobs, strict=True)
    ]


def profile_decode(llm, batch_size):
    """Return the number of graph replays, and the durations in microseconds of each kernel."""
    engine = llm.llm_engine
    parameters = SamplingParams(temperature=0, max_tokens=2 * PROFILED_STEP_COUNT, ignore_eos=True)
    for index, prompt in enumerate(PROMPTS[:batch_size]):
        engine.add_request(f"{batch_size}-{index}", prompt, parameters)
    for _ in range(10):  # The prefill must not be in the profile.
        engine.step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEP_COUNT):
            engine.step()
        torch.cuda.synchronize()
    while engine.has_unfinished_requests():
        engine.step()

    durations = defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            durations[event.name].append(event.device_time)
    replay_count = sum("GraphLaunch" in event.name for event in profiler.events())
    return {"replay_count": replay_count, "durations": durations}


def main(model_directory, kv_cache_dtype, output_path):
    llm = start_engine(model_directory, kv_cache_dtype)
    logprobs = generate_logprobs(llm)
    Path(output_path).touch()
    sys.stdin.read()
    profiles = {batch_size: profile_decode(llm, batch_size) for batch_size in BATCH_SIZES}
    Path(output_path).write_text(json.dumps({"logprobs": logprobs, "profiles": profiles}))


if __name__ == "__main__":
    main(*sys.argv[1:])
