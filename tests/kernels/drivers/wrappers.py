"""Print as JSON which kernel each call through vLLM reaches. It runs in a patched vLLM 0.36.0."""

import json
from functools import partial

import torch
from vllm import _custom_ops
from vllm._kpatch.cache_ops.cases import WriteCase
from vllm._kpatch.cache_ops.formats import FP8_FORMATS, Layout
from vllm._kpatch.cache_ops.routing import call_vllm_op
from vllm.v1.attention.backend import MLAAttentionImpl

# The test's copy of vLLM has no compiled ops. This fake op records its calls.
vllm_calls = []
ops = torch.library.Library("_C_cache_ops", "FRAGMENT")
ops.define(
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor scale, bool skip_scale=False) -> ()"
)
ops.impl("concat_and_cache_mla", lambda *arguments: vllm_calls.append(arguments), "CPU")


def identify_kernel(layout, writer):
    vllm_calls.clear()
    mismatch_count = WriteCase(layout).count_mismatches(
        writer, FP8_FORMATS["e4m3fn"], torch.device("cpu")
    )
    return "vllm" if vllm_calls else f"{mismatch_count} wrong bytes" if mismatch_count else "kpatch"


def write_through_backend(layout, operands):
    keys, rope, cache, slots, scale = operands
    MLAAttentionImpl.do_kv_cache_update(None, keys, rope[:, None], cache, slots, "fp8", scale)


calls = {
    "auto": Layout.COPY,
    "fp8": Layout.FP8,
    "fp8, skip_scale": Layout.FP8_UNSCALED,
    "fp8_ds_mla": Layout.DS_MLA_POW2,
    "ue8m0": Layout.INDEXER_POW2,
    "mxfp8": Layout.INDEXER_MX,
    "fp8_e5m2": Layout.FP8,
    "auto, wrong cache": Layout.FP8,
}
outcomes = {
    name: identify_kernel(layout, partial(call_vllm_op, _custom_ops, name.partition(",")[0]))
    for name, layout in calls.items()
}
print(
    json.dumps(outcomes | {"attention backend": identify_kernel(Layout.FP8, write_through_backend)})
)
