"""Report whether a server uses the cache kernels."""

from importlib.util import find_spec
from typing import Any

import torch

from .rebuilt import get_rebuilt_ops
from .routing import is_disabled

_K3_ARCHITECTURE_PREFIXES = ("KimiK3", "KimiLinear")
_VLLM_COMPILE_MODE = 3  # the only mode in which vLLM's compiler passes run


def inactive(arguments: object, config: Any) -> dict[str, str]:
    """Return the reason, by patch id, if the server does not use the kernels."""
    if is_disabled():
        return {"cache-kernels": "KPATCH_KERNELS disables them; unset it"}
    if not config.model_config.use_mla:
        return {"cache-kernels": "the model does not use MLA, or VLLM_MLA_DISABLE is set"}
    if ops := get_rebuilt_ops():
        return {"cache-kernels": f"a diff to csrc/ rebuilds {' and '.join(ops)}, and has priority"}
    reason = _find_bypass_reason(config)
    return {"cache-kernels": reason} if reason else {}


def _find_bypass_reason(config: Any) -> str | None:
    """Return why vLLM writes the cache without the ops that the kernels replace, or None."""
    model, draft = config.model_config, config.speculative_config
    draft_model = draft.draft_model_config if draft else None
    if draft_model and draft_model is not model and draft_model.use_mla and draft.method != "mtp":
        return None  # a separate MLA draft model writes its own cache
    is_cuda = torch.version.cuda is not None
    if any(name.startswith(_K3_ARCHITECTURE_PREFIXES) for name in model.architectures):
        # These models have no RoPE to fuse. Releases without K3 run Kimi Linear on generic layers.
        if is_cuda and find_spec("vllm.models") and find_spec("vllm.models.kimi_k3"):
            return "on CUDA, vLLM writes this model's cache with its own fused kernels"
        return None
    uses_indexer_op = is_cuda and "index_topk" in model.hf_text_config.to_dict()
    if _is_rope_fused(config.compilation_config) and not uses_indexer_op:
        return "the compiler pass fuse_rope_kvcache_cat_mla writes the cache with a fused kernel"
    return None


def _is_rope_fused(compilation: Any) -> bool:
    """Return whether the fusion pass runs, on a graph that has both RoPE and the cache write."""
    enabled_passes = {name for name, value in vars(compilation.pass_config).items() if value}
    return bool(
        "fuse_rope_kvcache_cat_mla" in enabled_passes  # vLLM has this pass from 0.22
        and compilation.mode == _VLLM_COMPILE_MODE
        and compilation.backend == "inductor"
        and (
            compilation.use_inductor_graph_partition
            or "vllm::unified_mla_kv_cache_update" not in (compilation.splitting_ops or ())
        )
    )
