"""Run vLLM's AITER backend, from its metadata builder to `forward`, against torch's attention.

The backend's kernels for cache gathering, state merging and FP8 quantization are replaced by torch.
"""

import contextlib
import dataclasses
import inspect
import itertools
import re
from types import SimpleNamespace
from unittest import mock

import fake_aiter
import torch
import triton
from packaging.version import Version
from vllm.v1.attention.backend import CommonAttentionMetadata

HEAD_SIZE, BLOCK_SIZE = 32, 16
Q_SCALE, K_SCALE, V_SCALE = 2.0, 0.5, 0.25
# Use the MI300X's FP8 format if Triton's interpreter supports it, and otherwise the MI350X's.
FP8 = torch.float8_e4m3fn if Version(triton.__version__) < Version("3.8") else torch.float8_e4m3fnuz


class GraphCaptureMode(torch.overrides.TorchFunctionMode):
    """Simulates graph capture, in which reading a value from the device is an error."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "nonzero", "__bool__", "__int__", "__index__"):
            raise RuntimeError(f"{function.__name__} during capture")
        return function(*args, **(kwargs or {}))


def gather_cache(key_cache, value_cache, key, value, block_tables, cu_seqlens_kv, seq_starts, **_):
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens_kv.tolist())):
        for cache, target in ((key_cache, key), (value_cache, value)):
            rows = cache[block_tables[i].long()].flatten(0, 1)
            target[start:end] = rows[seq_starts[i] : seq_starts[i] + end - start]


def merge_states(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None):
    lse = torch.logaddexp(prefix_lse, suffix_lse)
    parts = ((prefix_output, prefix_lse), (suffix_output, suffix_lse))
    output[:] = sum(
        part * (part_lse - lse).exp().nan_to_num().T[..., None] for part, part_lse in parts
    )
    if output_lse is not None:
        output_lse[:] = lse


def quantize_fp8(rows, scale):
    return (rows / scale).to(FP8), scale


def compute_reference_attention(q, k, v, causal, window, sinks, soft_cap):
    position, key_position = torch.arange(len(k))[-len(q) :, None], torch.arange(len(k))
    visible = key_position <= position if causal else torch.ones(len(q), len(k), dtype=torch.bool)
    if window:
        visible &= (position - key_position).abs() < window
    bias = torch.where(visible, 0.0, -torch.inf).expand(q.shape[1], -1, -1)
    # Express the soft cap as a bias: the difference that it makes to each score.
    if soft_cap:
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, keys) * HEAD_SIZE**-0.5
        bias = bias + soft_cap * (scores / soft_cap).tanh() - scores
    # A sink is an additional key with a fixed score and a zero value.
    if sinks is not None:
        k, v = (torch.cat([x, torch.zeros_like(x[:1])]) for x in (k, v))
        bias = torch.cat([bias, sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, attn_mask=bias, enable_gqa=True).transpose(0, 1)


def build_paged_cache(backend, keys, values, heads_outermost):
    """Scatter the sequences over shuffled pages, in this release's cache layout."""
    pages_per_request = 4 * (max(map(len, keys)) // (4 * BLOCK_SIZE) + 1)
    table = torch.randperm(len(keys) * pages_per_request).view(len(keys), -1)
    planes = torch.randn(2, table.numel(), BLOCK_SIZE, *keys[0].shape[1:])
    for plane, sequences in zip(planes, (keys, values), strict=True):
        for pages, rows in zip(table, sequences, strict=True):
            position = torch.arange(len(rows))
            plane[pages[position // BLOCK_SIZE], position % BLOCK_SIZE] = rows
    forward = inspect.getsource(backend.AiterFlashAttentionImpl.forward)
    if unbind_match := re.search(r"kv_cache\.unbind\((\d)\)", forward):
        return planes.movedim(0, int(unbind_match[1])).contiguous(), table.int()
    packed = torch.cat(list(planes), dim=-1).transpose(1, 2)
    if heads_outermost:
        return packed.transpose(0, 1).contiguous().transpose(0, 1), table.int()
    return packed.contiguous(), table.int()


def build_metadata(backend, impl, batch, table, causal, build, drafts):
    config = mock.MagicMock()
    config.model_config.dtype = torch.float32
    config.model_config.get_num_kv_heads.return_value = impl.num_kv_heads
    config.model_config.get_head_size.return_value = HEAD_SIZE
    config.parallel_config.decode_context_parallel_size = 1
    config.scheduler_config.max_num_seqs = 8
    config.kernel_config.enable_jit_warmup = False
    config.speculative_config = SimpleNamespace(
        num_speculative_tokens=drafts, parallel_drafting=False, max_num_new_slots_for_drafting=0
    )
    layer = SimpleNamespace(
        impl=impl, kv_sharing_target_layer_name=None, kv_cache_update_bypass=False
    )
    layer._q_scale = torch.tensor(1.0)
    backend.get_layers_from_vllm_config = lambda *_: {"draft": layer}
    builder = backend.AiterFlashAttentionBackend.get_builder_cls()(
        SimpleNamespace(block_size=BLOCK_SIZE), ["draft"], config, torch.device("cpu")
    )
    starts = torch.tensor(
        [0, *itertools.accumulate(query_length for query_length, _ in batch)], dtype=torch.int32
    )
    lengths = torch.tensor([sum(request) for request in batch], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        num_reqs=len(batch),
        num_actual_tokens=int(starts[-1]),
        max_query_len=max(query_length for query_length, _ in batch),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=torch.zeros(int(starts[-1]), dtype=torch.int64),
        causal=causal,
    )
    if "seq_lens_cpu_upper_bound" in {field.name for field in dataclasses.fields(common)}:
        common.seq_lens_cpu_upper_bound = lengths
    extra = {"build": {"common_prefix_len": 0}, "build_for_drafting": {"draft_index": 0}}
    return getattr(builder, build)(common_attn_metadata=common, **extra.get(build, {}))


def run_case(
    backend,
    causal,
    batch,
    heads=4,
    kv_heads=2,
    drafts=3,
    window=None,
    sinks=False,
    slopes=None,
    soft_cap=None,
    fp8=False,
    fp8_query=False,
    heads_outermost=False,
    build="build",
    scale_names=("_k_scale", "_v_scale"),
    tolerance=1e-4,
    kvcache_calls=False,
):
    """Run one batch, and return "correct", "incorrect", "unsupported" or an error message.

    With `kvcache_calls`, return the recorded calls of `flash_attn_with_kvcache` instead.
    """
    torch.manual_seed(0)
    impl_class = backend.AiterFlashAttentionBackend.get_impl_cls()
    if sinks and "sinks" not in inspect.signature(impl_class).parameters:
        return "unsupported"
    if not hasattr(backend.AiterFlashAttentionBackend.get_builder_cls(), build):
        return "unsupported"
    options = {"sinks": torch.randn(heads) + 2} if sinks else {}
    shape, cache_format = (heads, HEAD_SIZE, HEAD_SIZE**-0.5, kv_heads), "fp8" if fp8 else "auto"
    impl = impl_class(*shape, slopes, window, cache_format, soft_cap, **options)

    queries = [torch.randn(query_length, heads, HEAD_SIZE) for query_length, _ in batch]
    if fp8_query:
        queries = [rows.to(FP8).float() * Q_SCALE for rows in queries]
    # Use values that FP8 represents exactly.
    stored = [
        [torch.randn(sum(request), kv_heads, HEAD_SIZE).to(FP8).float() for request in batch]
        for _ in "kv"
    ]
    cache, table = build_paged_cache(backend, *stored, heads_outermost)
    scales = (K_SCALE, V_SCALE) if fp8 else (1.0, 1.0)
    if fp8:
        cache = cache.to(FP8).view(torch.uint8)
    keys, values = (
        [rows * scale for rows in sequence_list]
        for sequence_list, scale in zip(stored, scales, strict=True)
    )
    query = torch.cat(queries)
    key, value = (
        torch.cat(
            [rows[-query_length:] for rows, (query_length, _) in zip(sequences, batch, strict=True)]
        )
        for sequences in (keys, values)
    )
    output = torch.full_like(query, torch.nan)
    layer = SimpleNamespace(**dict(zip(scale_names, map(torch.tensor, scales), strict=True)))
    layer._q_scale = torch.tensor(Q_SCALE)
    fake_aiter.KVCACHE_CALLS.clear()
    if fp8_query:
        impl.use_fp8_extend_query = True
    try:
        metadata = build_metadata(backend, impl, batch, table, causal, build, drafts)
        with (
            GraphCaptureMode()
            if build == "build_for_cudagraph_capture"
            else contextlib.nullcontext()
        ):
            impl.forward(layer, query, key, value, cache, metadata, output)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if kvcache_calls:
        return list(fake_aiter.KVCACHE_CALLS)
    attention_options = causal, window, options.get("sinks"), soft_cap
    expected = torch.cat(
        [
            compute_reference_attention(*tensors, *attention_options)
            for tensors in zip(queries, keys, values, strict=True)
        ]
    )
    return "correct" if torch.allclose(output, expected, atol=tolerance) else "incorrect"


def run_cases(backend, causal, cases):
    backend.cp_mha_gather_cache, backend.merge_attn_states = gather_cache, merge_states
    backend.ops = SimpleNamespace(scaled_fp8_quant=quantize_fp8)
    backend.async_tensor_h2d = lambda tensor, device: tensor
    # Use a small chunk size, so that a context has several chunks.
    backend._CP_TOKENS_PER_ITER_ROCM = 64
    return {name: run_case(backend, causal, **case) for name, case in cases.items()}
