"""A worker that runs the scripted model. It verifies drafts as vLLM does at temperature 0."""

import dataclasses
import os
import time
from pathlib import Path

import numpy
import torch
from scripted_model import ScriptedSequence, create_model
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1 import kv_cache_interface, outputs
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker import worker_base

_LATENT_SIZE, _ROTARY_SIZE = 512, 64
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(outputs.ModelRunnerOutput)}
_original_sample_tokens = UniProcExecutor.sample_tokens


def _sample_tokens_deferred(executor, grammar, non_block=False):
    """Report the step as unfinished, as it is on a GPU when the engine schedules the next one.

    If the step appeared finished, older releases would drain their queue and leave drafts unmasked.
    """
    future = _original_sample_tokens(executor, grammar, non_block)
    if non_block:
        future.done = lambda: False
    return future


UniProcExecutor.sample_tokens = _sample_tokens_deferred


def _do_nothing(self, *_, **__):
    return None


class Worker(worker_base.WorkerBase):
    load_model = initialize_cache = reset_encoder_cache = update_max_model_len = _do_nothing
    execute_dummy_batch = probe_forward = get_kv_connector_handshake_metadata = _do_nothing

    def init_device(self):
        torch.set_num_threads(1)
        Path(os.environ["SCRIPTED_STATE"], "engine.pid").write_text(str(os.getpid()))
        self.model = create_model(cached_tokenizer_from_config(model_config=self.model_config))
        self.draft_count = getattr(self.speculative_config, "num_speculative_tokens", 0)
        self.sequences, self.blocks, self.logprobs = {}, {}, {}
        self.sampled, self.cache = [], None

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_spec(self):
        spec = kv_cache_interface.MLAAttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=_LATENT_SIZE + _ROTARY_SIZE,
            dtype=torch.bfloat16,
        )
        return {"layer.0": spec}

    def get_kv_cache_layer_configs(self):
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        return {
            layer: kv_cache_interface.KVCacheLayerConfig(FullAttentionManager.config(), spec)
            for layer, spec in self.get_kv_cache_spec().items()
        }

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 256 << 20

    def initialize_from_config(self, config):
        if os.environ["SCRIPTED_WRITES_CACHE"]:
            shape = (config.num_blocks, self.cache_config.block_size, _LATENT_SIZE + _ROTARY_SIZE)
            self.cache = torch.zeros(shape, dtype=torch.bfloat16)
            self.expected_cache = self.cache.clone()

    def compile_or_warm_up_model(self):
        times = getattr(worker_base, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            for table in (self.sequences, self.blocks, self.logprobs):
                table.pop(request_id, None)
        self.step, self.computed_counts = step, {}
        for new_request in step.scheduled_new_reqs:
            self._add_request(new_request)
        cached = step.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            self.computed_counts[request_id] = cached.num_computed_tokens[index]
            if request_id in getattr(cached, "resumed_req_ids", ()):
                self.sequences[request_id].truncate_output(cached.num_output_tokens[index])
                self.blocks[request_id] = []
            self.blocks[request_id] += (cached.new_block_ids[index] or [[]])[0]
        if not step.total_num_scheduled_tokens:
            return _build_output([], [])
        if self.cache is not None:
            self._write_cache()
        return None

    def sample_tokens(self, grammar):
        request_ids, masks = list(self.step.num_scheduled_tokens), self._split_bitmask(grammar)
        self.sampled = [
            request_id for request_id in request_ids if self._is_past_prefill(request_id)
        ]
        sampled_ids = {
            request_id: self._sample_request(request_id, masks.get(request_id))
            for request_id in self.sampled
        }
        tokens = [sampled_ids.get(request_id, []) for request_id in request_ids]
        if delay := max(self.sequences[request_id].script.delay for request_id in request_ids):
            time.sleep(delay)
        return _build_output(
            request_ids,
            tokens,
            _build_logprobs([self.logprobs[request_id] for request_id in request_ids], tokens),
        )

    def take_draft_token_ids(self):
        request_ids = self.sequences if self.scheduler_config.async_scheduling else self.sampled
        request_ids = [request_id for request_id in request_ids if request_id in self.sequences]
        return outputs.DraftTokenIds(
            request_ids, [list(self.sequences[request_id].drafts) for request_id in request_ids]
        )

    def _add_request(self, new_request):
        request_id = new_request.req_id
        if sequence := self.sequences.get(
            request_id
        ):  # newer releases resume preempted requests here
            sequence.truncate_output(len(new_request.prefill_token_ids) - sequence.prompt_size)
        else:
            self.sequences[request_id] = ScriptedSequence(
                self.model, request_id, new_request.prompt_token_ids
            )
        self.computed_counts[request_id] = new_request.num_computed_tokens
        self.blocks[request_id] = list(new_request.block_ids[0])
        self.logprobs[request_id] = new_request.sampling_params.logprobs

    def _is_past_prefill(self, request_id):
        sequence = self.sequences[request_id]
        token_count = self.computed_counts[request_id] + self.step.num_scheduled_tokens[request_id]
        return token_count >= sequence.prompt_size + len(sequence.output)

    def _split_bitmask(self, grammar):
        """Return each constrained request's bitmask rows. From 0.33.0 their number is fixed."""
        request_ids = grammar.structured_output_request_ids if grammar else []
        has_fixed_rows = request_ids and len(grammar.grammar_bitmask) == len(request_ids) * (
            1 + self.draft_count
        )
        masks, row = {}, 0
        for request_id in request_ids:
            masks[request_id] = grammar.grammar_bitmask[row:]
            drafts = self.step.scheduled_spec_decode_tokens.get(request_id, ())
            row += 1 + (self.draft_count if has_fixed_rows else len(drafts))
        return masks

    def _sample_request(self, request_id, masks):
        sequence, sampled_ids = self.sequences[request_id], []
        drafts = list(self.step.scheduled_spec_decode_tokens.get(request_id, ()))
        if self.scheduler_config.async_scheduling:  # the scheduler sent placeholders
            drafts = (sequence.drafts + [-1] * len(drafts))[: len(drafts)]
        for index, draft in enumerate([*drafts, None]):
            sampled_ids.append(sequence.sample_token(None if masks is None else masks[index]))
            if sampled_ids[-1] != draft:
                break
        sequence.propose_drafts(self.draft_count)
        return sampled_ids

    def _write_cache(self):
        from vllm import _custom_ops

        size = self.cache_config.block_size
        slots = torch.tensor(
            [
                self.blocks[request_id][index // size] * size + index % size
                for request_id, count in self.step.num_scheduled_tokens.items()
                for index in range(
                    self.computed_counts[request_id], self.computed_counts[request_id] + count
                )
            ]
        )
        rows = torch.randn(len(slots), _LATENT_SIZE + _ROTARY_SIZE).bfloat16()
        latent, rotary = rows[:, :_LATENT_SIZE], rows[:, _LATENT_SIZE:]
        _custom_ops.concat_and_cache_mla(latent, rotary, self.cache, slots, "auto", torch.ones(()))
        self.expected_cache.flatten(0, 1)[slots] = rows
        touched = (slots // size).unique()
        assert torch.equal(self.cache[touched], self.expected_cache[touched]), "wrong cache bytes"


def _build_output(request_ids, tokens, logprobs=None):
    fields = {"req_ids": request_ids, "sampled_token_ids": tokens, "logprobs": logprobs}
    if "req_id_to_index" in _OUTPUT_FIELDS:
        fields["req_id_to_index"] = {
            request_id: index for index, request_id in enumerate(request_ids)
        }
    return outputs.ModelRunnerOutput(**fields)


def _build_logprobs(requested_counts, tokens):
    if all(count is None for count in requested_counts):
        return None
    width = 1 + max(count or 0 for count in requested_counts)
    rows = [
        [token, token, *range(width)][:width] for sampled_ids in tokens for token in sampled_ids
    ]
    ids = numpy.array(rows, dtype=numpy.int32).reshape(len(rows), width)
    values = numpy.where(ids == ids[:, :1], -0.1, -9.0).astype(numpy.float32)
    starts = numpy.cumsum([0, *map(len, tokens)]).tolist()
    return outputs.LogprobsLists(ids, values, numpy.ones(len(rows), dtype=numpy.int32), starts)
