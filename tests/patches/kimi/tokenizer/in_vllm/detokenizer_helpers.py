"""Helpers that create and run vLLM's incremental detokenizer."""

from types import SimpleNamespace

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


def create_detokenizer(tokenizer, prompt_ids, **options):
    sampling_params = SamplingParams(**options)
    request = SimpleNamespace(
        request_id="0",
        prompt_token_ids=prompt_ids,
        prompt_embeds=None,
        sampling_params=sampling_params,
    )
    return IncrementalDetokenizer.from_new_request(tokenizer, request)


def run_detokenizer(detokenizer, ids, step_size, ends_with_stop_token=False):
    """Detokenize `ids` until a stop, and return every value that vLLM's output processor reads."""
    steps = []
    for offset in range(0, len(ids), step_size):
        is_last = offset + step_size >= len(ids)
        stop = detokenizer.update(
            ids[offset : offset + step_size], is_last and ends_with_stop_token
        )
        text = detokenizer.get_next_output_text(is_last or bool(stop), delta=True)
        steps.append((stop, text, detokenizer.num_output_tokens()))
        if stop:
            break
    return steps, detokenizer.output_text, list(detokenizer.output_token_ids)
