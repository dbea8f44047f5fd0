"""A fake AITER in plain torch, with the real parameter names, errors and bugs.

Options that vLLM's backend never passes are omitted, so passing one is an error.
"""

import functools
import sys
import types

import torch
from packaging.version import Version

KERNELS_PACKAGE = "aiter.ops.triton._triton_kernels"
LAUNCHER_NAME = "attention_forward_decode_triton_impl"
KVCACHE_CALLS = []


def mark_as_kernel(kernel):
    """Exempt `kernel` from `GraphCaptureMode`, because a real kernel reads values on the device."""

    @functools.wraps(kernel)
    def launch_kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return launch_kernel


def compute_attention(q, k, v, scale, causal, window, sinks=None, soft_cap=0, unmask_queries=False):
    """Return the output and the log-sum-exp of one sequence. Masks are aligned to its end."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    key_offset = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = window[0], 0 if causal else window[1]
    masked = ((key_offset > right) & (right >= 0)) | ((-key_offset > left) & (left >= 0))
    if unmask_queries:
        masked[:, len(k) - len(q) :] = False
    scores = scores.masked_fill(masked, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


@mark_as_kernel
def summarize_value(value):
    if not torch.is_tensor(value):
        return value
    return value.shape, value.stride(), value.float().sum().item()


def read_pages(cache, pages, length, descale):
    rows = cache.float()[pages.long()].flatten(0, 1)[:length]
    return rows if descale is None else rows * descale[:, None]


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    min_seqlen_q=0,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    alibi_slopes=None,
    return_lse=False,
    out=None,
    sink_ptr=None,
):
    out = torch.empty_like(q) if out is None else out
    lse = torch.empty(q.shape[1], len(q))
    for i in range(len(cu_seqlens_q) - 1):
        rows, keys = slice(*cu_seqlens_q[i : i + 2]), slice(*cu_seqlens_k[i : i + 2])
        out[rows], lse[:, rows] = compute_attention(
            q[rows], k[keys], v[keys], softmax_scale, causal, window_size, sink_ptr
        )
    return (out, lse) if return_lse else out


@mark_as_kernel
def unified_attention_from_0_1_32(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    max_seqlen_q,
    seqused_k,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    block_table,
    softcap,
    q_descale,
    k_descale,
    v_descale,
    alibi_slopes=None,
    sinks=None,
    bidirectional_query_block=False,
):
    assert causal, "unified_attention is causal only"
    q = q if q_descale is None else q.float() * q_descale
    for i, length in enumerate(seqused_k):
        rows = slice(cu_seqlens_q[i], cu_seqlens_q[i + 1])
        keys = read_pages(k, block_table[i], length, None if k_descale is None else k_descale[i])
        values = read_pages(v, block_table[i], length, None if v_descale is None else v_descale[i])
        options = softmax_scale, True, window_size, sinks, softcap, bidirectional_query_block
        out[rows], _ = compute_attention(q[rows], keys, values, *options)


def unified_attention_before_0_1_32(**arguments):
    unified_attention_from_0_1_32(**arguments, bidirectional_query_block=False)


def flash_attn_with_kvcache(
    launcher,
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens=None,
    softmax_scale=None,
    causal=True,
    window_size=(-1, -1),
    softcap=0.0,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    page_table=None,
):
    arguments = {name: value for name, value in locals().items() if name != "launcher"}
    KVCACHE_CALLS.append({name: summarize_value(value) for name, value in arguments.items()})
    assert q.dim() == 4, "q is (batch, query length, heads, head size)"
    if softcap:
        raise NotImplementedError("no softcap on a KV cache")
    if (q.itemsize == 1) != (k_cache.itemsize == 1):
        raise ValueError("Mixed FP8 and non-FP8 tensors provided")
    assert q.itemsize > 1, "the fake kernel does not support an FP8 query"
    options = softmax_scale, causal, window_size
    return launcher(q, k_cache, v_cache, cache_seqlens, page_table, options)


def launch_before_0_1_16(q, k_cache, v_cache, lengths, table, options):
    lengths.max().item()
    page_stride = k_cache.shape[1] * k_cache.stride(1)
    return decode_batch(q, k_cache, v_cache, page_stride, lengths, table, options)


def launch_from_0_1_16(q, k_cache, v_cache, lengths, table, options):
    return decode_batch(q, k_cache, v_cache, k_cache.stride(0), lengths, table, options)


@mark_as_kernel
def decode_batch(q, k_cache, v_cache, page_stride, lengths, table, options):
    caches = [x.as_strided(x.shape, (page_stride, *x.stride()[1:])) for x in (k_cache, v_cache)]
    out = torch.empty_like(q)
    for i, length in enumerate(lengths):
        out[i], _ = compute_attention(
            q[i], *(read_pages(x, table[i], length, None) for x in caches), *options
        )
    return out


def install_aiter(version, launcher_path=None):
    """Make `aiter` importable, with each function in the same module as in AITER `version`.

    `launcher_path`, as `module:name`, simulates a release that moves or renames the launcher.
    """
    version = Version(version)
    launcher = launch_before_0_1_16 if version < Version("0.1.16") else launch_from_0_1_16
    package = "flash_attn_triton_amd" if version < Version("0.1.30") else "attention.dao_ai"
    launcher_path = launcher_path or f"{KERNELS_PACKAGE}.{package}.fwd_decode:{LAUNCHER_NAME}"
    launcher_module, launcher_name = launcher_path.split(":")
    unified_attention = unified_attention_from_0_1_32
    if version < Version("0.1.32"):
        unified_attention = unified_attention_before_0_1_32
    register_aiter_modules(
        {
            "aiter": {"flash_attn_varlen_func": flash_attn_varlen_func},
            "aiter.ops.triton.unified_attention": {"unified_attention": unified_attention},
            "aiter.ops.triton.attention.mha_v3": {
                "flash_attn_with_kvcache": functools.partial(flash_attn_with_kvcache, launcher)
            },
            launcher_module: {launcher_name: launcher},
        }
    )


def register_aiter_modules(modules):
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]
    for name, members in modules.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
