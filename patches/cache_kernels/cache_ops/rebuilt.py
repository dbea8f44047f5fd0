"""Find the cache ops that the user's diffs rebuild. Those kernels take precedence over kpatch's."""

import importlib
from functools import cache
from pathlib import Path

MLA_OP, INDEXER_OP = "concat_and_cache_mla", "indexer_k_quant_and_cache"
_LIBRARY = Path(__file__).parents[1] / "native" / "rebuilt.so"


@cache
def get_rebuilt_ops() -> tuple[str, ...]:
    if not _LIBRARY.is_file():
        return ()
    manifest = importlib.import_module("vllm._kpatch.native").read_manifest(_LIBRARY)
    names = {name for name, _ in manifest["ops"]}
    return tuple(op for op in (MLA_OP, INDEXER_OP) if f"_C_cache_ops::{op}" in names)
