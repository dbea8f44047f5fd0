"""Non-causal attention over the paged KV cache, with the kernel that kernel_selection.py selects.

AITER's `unified_attention` supports every cache layout, reads FP8 and can be captured in a graph,
but before v0.1.32 it is causal only. However, the last token of a sequence attends to the complete
sequence even with a causal mask. The grouped method therefore passes a group of a request's tokens
as additional heads of one last token, so that each of them attends to the complete sequence.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .kernel_selection import (
    Kernel,
    KernelArguments,
    Method,
    has_fp8_cache,
    is_uniform,
    select_method,
)

UNIFIED_TAKES_ANY_BATCH = True
"""The patch adds this constant to a condition, to disable vLLM's own non-causal branch."""
# The kernel holds all queries of a KV head in one tile, which must fit the GPU's shared memory.
_MAX_QUERIES_PER_KV_HEAD = 64


def get_attention_window(causal: bool, window: tuple[int, int]) -> tuple[int, int]:
    """Return the sliding `window` to use, extended to the right for a non-causal batch.

    The window `(left, 0)` is causal regardless of the kernel's `causal` argument.
    """
    left, right = window
    return window if left < 0 or right != 0 or causal else (left, left)


def select_unified_kernel(causal: bool, unified_attention: Kernel) -> Kernel:
    """Return `unified_attention` for a causal batch, or else a non-causal wrapper of it."""
    if causal:
        return unified_attention
    return partial(_compute_non_causal_attention, unified_attention)


def _compute_non_causal_attention(unified_attention: Kernel, **arguments: Any) -> None:
    """Write the non-causal attention of the batch to `arguments["out"]`."""
    method = select_method(unified_attention, arguments)
    if method is Method.KVCACHE:
        _attend_with_kvcache(arguments)
    elif arguments.get("alibi_slopes") is not None:
        raise NotImplementedError(
            "AITER has no non-causal decode with ALiBi. "
            "Choose another attention backend for this model."
        )
    elif method is Method.BIDIRECTIONAL:
        unified_attention(**arguments, bidirectional_query_block=True)
    else:
        _attend_with_grouped_queries(unified_attention, arguments)


def _attend_with_grouped_queries(unified_attention: Kernel, arguments: KernelArguments) -> None:
    """Split the queries into groups, and pass each group as the heads of one token."""
    q, out, max_query_length = arguments["q"], arguments["out"], arguments["max_seqlen_q"]
    max_group_size = max(1, _MAX_QUERIES_PER_KV_HEAD * arguments["k"].shape[2] // q.shape[1])
    has_window = arguments["window_size"][0] >= 0
    group_size = max_query_length if has_window else min(max_query_length, max_group_size)
    request_indices, group_ends = _split_into_groups(arguments, group_size)
    if is_uniform(arguments) and group_size == max_query_length:
        queries, results = q.unflatten(0, (-1, group_size)), out.unflatten(0, (-1, group_size))
        _attend_groups(unified_attention, arguments, request_indices, queries, results)
        return
    # Groups are aligned at their ends. A short group is padded at the start with the tokens that
    # precede it in the batch.
    query_indices = group_ends[:, None] + torch.arange(-group_size, 0, device=q.device)
    queries = q[query_indices.clamp(0, len(q) - 1)]
    results = out.new_empty(queries.shape)
    _attend_groups(unified_attention, arguments, request_indices, queries, results)
    token_indices = torch.arange(len(q), device=q.device, dtype=group_ends.dtype)
    # Tokens after the last group are padding. They receive that group's last result.
    group_indices = torch.searchsorted(group_ends, token_indices, right=True)
    group_indices = group_indices.clamp(max=len(group_ends) - 1)
    positions = (group_size + token_indices - group_ends[group_indices]).clamp(max=group_size - 1)
    out.copy_(results[group_indices, positions])


def _attend_with_kvcache(arguments: KernelArguments) -> None:
    """Make the same call as vLLM's non-causal branch, with the window extended to the right."""
    from aiter.ops.triton.attention.mha_v3 import flash_attn_with_kvcache

    output = flash_attn_with_kvcache(
        q=arguments["q"].unflatten(0, (-1, arguments["max_seqlen_q"])),
        k_cache=arguments["k"],
        v_cache=arguments["v"],
        cache_seqlens=arguments["seqused_k"],
        page_table=arguments["block_table"],
        causal=False,
        window_size=get_attention_window(False, arguments["window_size"]),
        softmax_scale=arguments["softmax_scale"],
        **{key: arguments[key] for key in ("softcap", "q_descale", "k_descale", "v_descale")},
    )
    arguments["out"].copy_(output.flatten(0, 1))


def _split_into_groups(
    arguments: KernelArguments, group_size: int
) -> tuple[torch.Tensor | slice, torch.Tensor]:
    """Split each request into groups of `group_size` tokens.

    Return the request index and the end offset of each group.
    """
    query_starts, request_count = arguments["cu_seqlens_q"], len(arguments["seqused_k"])
    if group_size == arguments["max_seqlen_q"]:
        return slice(None), query_starts[1:]
    cumulative_group_counts = ((query_starts.diff() + group_size - 1) // group_size).cumsum(0)
    # The exact number of groups is known only on the device, so use an upper bound. The extra
    # groups follow the last request.
    max_group_count = (len(arguments["q"]) + request_count * (group_size - 1)) // group_size
    group_indices = torch.arange(max_group_count, device=query_starts.device)
    request_indices = torch.searchsorted(cumulative_group_counts, group_indices, right=True)
    request_indices = request_indices.clamp(max=request_count - 1)
    following_groups = cumulative_group_counts[request_indices] - 1 - group_indices
    return request_indices, query_starts[1:][request_indices] - following_groups * group_size


def _attend_groups(
    unified_attention: Kernel,
    arguments: KernelArguments,
    request_indices: torch.Tensor | slice,
    queries: torch.Tensor,
    results: torch.Tensor,
) -> None:
    """Compute the attention of each group of `queries`, and write it to `results`.

    Both tensors have the shape (group, position, head, head size).
    """
    (group_count, group_size, _, _), kv_head_count = queries.shape, arguments["k"].shape[2]
    # The heads that share a KV head must be adjacent, so reorder the dimensions to (group, KV head,
    # position, head, head size).
    queries, results = (
        tensor.unflatten(2, (kv_head_count, -1)).transpose(1, 2) for tensor in (queries, results)
    )
    lengths = arguments["seqused_k"][request_indices]
    scale_shape = (len(arguments["seqused_k"]), kv_head_count)
    overrides = {
        "cu_seqlens_q": torch.arange(group_count + 1, device=lengths.device, dtype=torch.int32),
        # This is only an upper bound. It selects the same kernel tuning as a causal draft's decode.
        "max_seqlen_q": group_size,
        "block_table": arguments["block_table"][request_indices],
    }
    for scale_name in ("k_descale", "v_descale"):
        overrides[scale_name] = (
            arguments[scale_name].expand(scale_shape)[request_indices]
            if has_fp8_cache(arguments)
            else None
        )

    window_radius = arguments["window_size"][0]
    for positions, excluded_key_count, window in _plan_launches(group_size, window_radius):
        selected_queries = queries[:, :, positions]
        output = results.new_empty(selected_queries.shape)
        overrides["q"], overrides["out"] = selected_queries.flatten(1, 3), output.flatten(1, 3)
        overrides["seqused_k"] = (
            (lengths - excluded_key_count).clamp(min=0) if excluded_key_count else lengths
        )
        if (sinks := arguments.get("sinks")) is not None:
            overrides["sinks"] = (
                sinks.view(kv_head_count, -1).repeat(1, selected_queries.shape[2]).flatten()
            )
        unified_attention(**arguments | overrides | {"window_size": window})
        results[:, :, positions] = output


def _plan_launches(
    group_size: int, window_radius: int
) -> Iterator[tuple[slice, int, tuple[int, int]]]:
    """Yield one tuple for each kernel launch that a group needs.

    A tuple contains the positions that attend to the same keys, the number of keys to exclude from
    the end of the sequence, and the window. `window_radius` is negative if there is no window.
    """
    if window_radius < 0:
        yield slice(None), 0, (-1, -1)
        return
    # With a sliding window, a token attends to `window_radius` tokens on each side. Each position
    # then has different keys and needs a separate launch.
    for position in range(group_size):
        following_count = group_size - 1 - position
        visible_count = min(following_count, window_radius)
        yield (
            slice(position, position + 1),
            following_count - visible_count,
            (window_radius + visible_count, 0),
        )
