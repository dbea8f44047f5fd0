"""The batches on which the backend is compared with torch's attention."""

# Each request is (query length, context length). A query of up to `drafts` + 1 tokens is a decode.
_BATCHES = {
    "prefill": [(9, 0), (23, 0)],
    "extend": [(11, 70), (18, 5)],
    "mixed": [(4, 20), (4, 9), (12, 41), (10, 0)],
}
_DECODE_BATCHES = {
    "decode": [(4, 37), (4, 3), (4, 16)],
    "ragged-decode": [(2, 37), (4, 3), (1, 16)],
    "one-token-decode": [(1, 37), (1, 3)],
}
_UNIFORM, _RAGGED = _DECODE_BATCHES["decode"], _DECODE_BATCHES["ragged-decode"]


def _add_windowed_cases(batches):
    cases = {name: {"batch": batch} for name, batch in batches.items()}
    return cases | {f"{name}+window": case | {"window": 6} for name, case in cases.items()}


DECODES = _add_windowed_cases(_DECODE_BATCHES) | {
    "decode+narrow-window": {"batch": _UNIFORM, "window": 2},
    # The smallest window that contains the four tokens of a request, and the next smaller one.
    "decode+fp8+block-window": {"batch": _UNIFORM, "fp8": True, "window": 4},
    "decode+fp8+narrow-window": {"batch": _UNIFORM, "fp8": True, "window": 3},
    "decode+fp8": {"batch": _UNIFORM, "fp8": True},
    "ragged-decode+fp8+window": {"batch": _RAGGED, "fp8": True, "window": 6},
    "long-decode+fp8": {"batch": [(4, 530)], "fp8": True},
    "wide-decode": {"batch": [(11, 20)], "drafts": 10, "heads": 16, "fp8": True},
    "wide-ragged-decode+sinks+graph": {
        "batch": [(11, 20), (1, 3), (8, 9), (9, 0)],
        "drafts": 10,
        "heads": 16,
        "sinks": True,
        "build": "build_for_cudagraph_capture",
    },
    "decode+one-kv-head": {"batch": _UNIFORM, "kv_heads": 1},
    "decode+sinks": {"batch": _UNIFORM, "sinks": True},
    "decode+soft-cap": {"batch": _UNIFORM, "soft_cap": 1.5},
    "decode+heads-outermost": {"batch": _UNIFORM, "heads_outermost": True},
    "decode+graph": {"batch": _UNIFORM, "build": "build_for_cudagraph_capture"},
    "ragged-decode+fp8+graph": {
        "batch": _RAGGED,
        "fp8": True,
        "build": "build_for_cudagraph_capture",
    },
    "decode+drafting": {"batch": _UNIFORM, "build": "build_for_drafting"},
}
CASES = (
    _add_windowed_cases(_BATCHES)
    | {f"{name}+sinks": {"batch": _BATCHES[name], "sinks": True} for name in ("prefill", "extend")}
    | DECODES
)
ALIBI = {"alibi": {"batch": _RAGGED, "slopes": [0.5] * 4}}
FP8_QUERY = {
    f"{name}, {heads} heads": {"batch": batch, "heads": heads, "fp8": True, "fp8_query": True}
    for name, batch in _BATCHES.items()
    for heads in (4, 16)
    if name != "prefill"
}
# The cases that vLLM's own call of flash_attn_with_kvcache computes correctly.
KVCACHE_CASES = {
    name: DECODES[name] | {"kvcache_calls": True}
    for name in ("decode", "decode+graph", "decode+one-kv-head", "decode+heads-outermost")
}
