"""The entry points that vLLM's wrappers in `_custom_ops.py` call before their own kernels.

Each function has the name of its wrapper, and returns whether it wrote the cache. If it did not,
the wrapper calls vLLM's kernel. The functions run once per layer and step, so they only look up a
cached op and call it.
"""

from pathlib import Path

import torch
from torch.compiler import is_dynamo_compiling

from .formats import QUANT_TILE
from .library import WRITTEN, raise_unless_unsupported
from .routing import Router

router = Router(Path(__file__).parent)


def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    skip_scale: bool = False,
) -> bool:
    # A traced graph keeps vLLM's op, because vLLM's compiler passes and caches depend on it.
    if is_dynamo_compiling():
        return False
    op = router.mla[kv_cache.device, kv_cache_dtype, skip_scale]
    if op is None:
        return False
    status = op(kv_c, k_pe, kv_cache, slot_mapping, scale)
    return status == WRITTEN or raise_unless_unsupported(status)


def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    scale_format: str,
) -> bool:
    if is_dynamo_compiling() or quant_block_size != QUANT_TILE:
        return False
    op = router.indexer[kv_cache.device, scale_format, False]
    if op is None:
        return False
    status = op(k, kv_cache, slot_mapping)
    return status == WRITTEN or raise_unless_unsupported(status)
