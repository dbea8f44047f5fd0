"""Check small non-causal decodes in vLLM's AITER backend against torch's attention."""

import dataclasses
import importlib
import inspect
import itertools
import traceback
from types import SimpleNamespace
from typing import Any
from unittest import SkipTest

import torch
from vllm.platforms import current_platform

from .._gpus import open_gpus
from .._lookup import create_skip_error, import_defining_module

backend = import_defining_module("v1.attention.backends.rocm_aiter_fa:AiterFlashAttentionImpl")

_KERNEL_SELECTION_MODULE = "vllm._kpatch.aiter_causal.kernel_selection"
_HEAD_COUNT, _KV_HEAD_COUNT, _HEAD_SIZE, _PAGE_SIZE = 4, 2, 64, 16
_BLOCK_TABLE = [[5, 2], [1, 4]]
_SEQUENCE_LENGTHS = [21, 6]
_K_SCALE, _V_SCALE = 0.5, 0.25
# Much larger than bfloat16's rounding error, and much smaller than the error that a causal mask or
# a wrong page causes.
_TOLERANCE = 0.03
_DECODE_CASES = {
    "equal lengths": ([4, 4], "auto"),
    "unequal lengths": ([2, 4], "auto"),
    "an FP8 cache": ([4, 4], "fp8"),
}


def check() -> str:
    """Run the comparison on an AMD GPU. Raise `SkipTest` if there is no GPU or no AITER."""
    device = _find_aiter_gpu()
    try:
        importlib.import_module("aiter.ops.triton.unified_attention")
    except ModuleNotFoundError as error:
        if error.name not in ("aiter", "aiter.ops"):
            raise
        raise SkipTest("it needs AITER, which is not installed") from None
    with torch.cuda.device(device):
        return f"on the GPU, {compare_decodes(device, torch.bfloat16)}"


def compare_decodes(device: torch.device, dtype: torch.dtype) -> str:
    """Run every decode case on `device`, and return a summary that names the kernel of each.

    Raise `AssertionError` if a result differs from torch's by more than the tolerance.
    """
    if "supports_spec_as_decode=True" not in inspect.getsource(backend):
        raise SkipTest("this vLLM's AITER backend has no multi-token decode")
    if backend.rocm_aiter_ops.is_shuffle_kv_cache_enabled():
        raise SkipTest("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT is on, so vLLM runs no draft on AITER")
    selections = importlib.import_module(_KERNEL_SELECTION_MODULE).logged_selections
    summaries = []
    for name, (query_lengths, kv_cache_dtype) in _DECODE_CASES.items():
        selections.clear()
        try:
            max_error = _measure_max_error(query_lengths, kv_cache_dtype, device, dtype)
        except (AttributeError, TypeError) as error:
            # The fake layer and metadata depend on vLLM names that the patch does not use. An error
            # outside the patch's code therefore means that this check is incompatible.
            if "/_kpatch/" in traceback.format_exc():
                raise
            raise create_skip_error(f"{type(error).__name__}: {error}") from error
        if not max_error <= _TOLERANCE:
            raise AssertionError(
                f"the non-causal decode with {name} differs from torch's attention "
                f"by {max_error:.2g}; the tolerance is {_TOLERANCE}"
            )
        kernel_description = " and ".join(sorted(selections)) or "selected by vLLM"
        summaries.append(f"{name} ({kernel_description})")
    return f"non-causal decodes equal torch's attention, with {', '.join(summaries)}"


def _find_aiter_gpu() -> torch.device:
    for device in open_gpus() if torch.version.hip else ():
        if torch.cuda.get_device_properties(device).gcnArchName.startswith(("gfx94", "gfx95")):
            return device
    raise SkipTest("it needs AITER and an AMD GPU (MI300 or later), and none can be opened here")


def _measure_max_error(
    query_lengths: list[int], kv_cache_dtype: str, device: torch.device, dtype: torch.dtype
) -> float:
    """Return the largest absolute difference between the backend's output and torch's."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(sum(query_lengths), _HEAD_COUNT, _HEAD_SIZE, generator=generator).to(dtype)
    is_fp8 = kv_cache_dtype == "fp8"
    scales = (_K_SCALE, _V_SCALE) if is_fp8 else (1.0, 1.0)
    cache_values = torch.randn(_get_cache_shape(), generator=generator)
    cache_values = cache_values.to(current_platform.fp8_dtype() if is_fp8 else dtype)

    impl = backend.AiterFlashAttentionImpl(
        _HEAD_COUNT, _HEAD_SIZE, _HEAD_SIZE**-0.5, _KV_HEAD_COUNT, None, None, kv_cache_dtype
    )
    k_scale, v_scale = (torch.tensor(scale, device=device) for scale in scales)
    layer = SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale)
    cache = (cache_values.view(torch.uint8) if is_fp8 else cache_values).to(device)
    output = torch.full_like(query, torch.nan, device=device)
    impl.forward(
        layer, query.to(device), None, None, cache, _build_metadata(query_lengths, device), output
    )

    keys_and_values = [
        tensor * scale
        for tensor, scale in zip(_split_kv_cache(cache_values.float()), scales, strict=True)
    ]
    expected = []
    for request_query, pages, length in zip(
        query.float().split(query_lengths), _BLOCK_TABLE, _SEQUENCE_LENGTHS, strict=True
    ):
        operands = [
            request_query,
            *(tensor[pages].flatten(0, 1)[:length] for tensor in keys_and_values),
        ]
        attention_output = torch.nn.functional.scaled_dot_product_attention(
            *(operand.transpose(0, 1) for operand in operands), enable_gqa=True
        )
        expected.append(attention_output.transpose(0, 1))
    return float((output.cpu().float() - torch.cat(expected)).abs().max())


def _get_cache_shape() -> tuple[int, ...]:
    page_count = 6
    if get_shape := vars(backend.AiterFlashAttentionBackend).get("get_kv_cache_shape"):
        return tuple(get_shape(page_count, _PAGE_SIZE, _KV_HEAD_COUNT, _HEAD_SIZE))
    # From vLLM 0.29, all backends use this shape.
    return page_count, _KV_HEAD_COUNT, _PAGE_SIZE, 2 * _HEAD_SIZE


def _split_kv_cache(cache: torch.Tensor) -> Any:
    """Return the keys and the values, each with the shape (page, token, head, head size)."""
    if cache.dim() == 4:
        return cache.transpose(1, 2).chunk(2, dim=-1)
    return cache.unbind(cache.shape.index(2))


def _build_metadata(query_lengths: list[int], device: torch.device) -> Any:
    def to_int32_tensor(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    return _build_dataclass(
        backend.AiterFlashAttentionMetadata,
        causal=False,
        num_actual_tokens=sum(query_lengths),
        num_decodes=len(query_lengths),
        num_decode_tokens=sum(query_lengths),
        decode_metadata=_build_dataclass(
            backend.AiterFlashAttentionDecodeMetadata, max_query_len=max(query_lengths)
        ),
        query_start_loc=to_int32_tensor([0, *itertools.accumulate(query_lengths)]),
        seq_lens=to_int32_tensor(_SEQUENCE_LENGTHS),
        max_seq_len=max(_SEQUENCE_LENGTHS),
        block_table=to_int32_tensor(_BLOCK_TABLE),
    )


def _build_dataclass(dataclass_type: Any, **field_values: object) -> Any:
    """Instantiate a vLLM dataclass. Fields that are not in `field_values` are 0 or None.

    A decode does not read those fields.
    """
    defaults = {
        field.name: 0 if field.type is int else None for field in dataclasses.fields(dataclass_type)
    }
    return dataclass_type(**defaults | field_values)
