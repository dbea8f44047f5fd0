"""Let the AITER flash-attention backend run non-causal batches, which DFlash drafts need.

A DFlash draft predicts a block of tokens that all attend to each other. Through vLLM 0.19 the
ROCm AITER backend supports only causal attention. Later releases have a `causal` flag, but their
extend path ignores it, and their non-causal decode rejects an FP8 cache and, with an AITER before
v0.1.16, reads the wrong pages. Passing the flag to every call is wrong: AITER's
`unified_attention` rejects non-causal batches, and context chunks are never causal.
"""

from pathlib import Path

from kpatch import Check, Drift, Inapplicable, Tree, Upstream
from kpatch.api.hooks import Runtime, find_module_of, module_of
from kpatch.api.nodes import Call, Class, Module

EDITS = "rocm_aiter_fa.py: the `causal` field and arguments, and the attention calls."
UPSTREAM = (
    "https://github.com/vllm-project/vllm/pull/39703 (vLLM 0.20.0), except the extend path and "
    "the bugs in its decode."
)
REMOVE_WHEN = (
    "vLLM's extend path passes the batch's `causal` flag, and its non-causal decode accepts an "
    "FP8 cache."
)
CHECKS = (Check("aiter-causal", script=Path(__file__).with_name("check.py"), optional=True),)

BACKEND = "v1/attention/backends/rocm_aiter_fa.py"
IMPL = "v1.attention.backends.rocm_aiter_fa:AiterFlashAttentionImpl"
METADATA = "AiterFlashAttentionMetadata"
CAUSAL_FLAG = "attn_metadata.causal"
REPLACEABLE_VALUES = ("True", "False", CAUSAL_FLAG, 'getattr(..., "causal", True)')
VARLEN = "(...).flash_attn_varlen_func"
UNIFIED = "unified_attention"
KVCACHE = "flash_attn_with_kvcache"
TRUNCATED_OFFSETS = "attn_metadata.query_start_loc[:num_decodes]"
FULL_OFFSETS = "attn_metadata.query_start_loc[: num_decodes + 1]"

# The AITER keyword arguments that decode.py handles. Any other one is drift, because it might
# contain a value for each head or token, which decode.py would have to rearrange.
COMMON_KEYWORDS = "q causal softmax_scale window_size softcap q_descale k_descale v_descale"
KVCACHE_KEYWORDS = f"{COMMON_KEYWORDS} k_cache v_cache cache_seqlens page_table"
UNIFIED_KEYWORDS = (
    f"{COMMON_KEYWORDS} k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k block_table"
)


def edit(tree: Tree) -> None:
    module = find_module_of(tree, IMPL) or tree.find_module(BACKEND)
    if module is None:
        raise Inapplicable("this vLLM has no AITER flash-attention backend")
    impl = module.cls("AiterFlashAttentionImpl")
    if impl.find_calls("torch.ops.vllm.flash_attn_varlen_func"):
        raise Inapplicable("this early AITER backend has no prefill, extend and decode paths")

    kvcache_calls = impl.find_calls(KVCACHE)
    try:
        add_causal_field(tree, module)
        # A backend that has its own non-causal decode already declares what it supports.
        if not kvcache_calls:
            declare_non_causal_support(module)
    except Drift as drift:
        tree.add_drift(drift)
    report_unknown_kernels(tree, module, impl)
    new_token_calls, multi_token_calls = patch_varlen_calls(impl), patch_unified_calls(module, impl)
    is_guarded = all(map(is_guarded_by_flag, multi_token_calls))
    if is_guarded and all(map(is_fixed_upstream, kvcache_calls)) and not module.is_edited:
        raise Upstream("the backend has a `causal` field, and passes it to its attention calls")

    for call in new_token_calls:
        if (window := call.keyword("window_size")) and not window.matches("(-1, -1)"):
            window.wrap(f"get_attention_window({CAUSAL_FLAG}, {{}})")
    for call in multi_token_calls:
        require_parameter(call, CAUSAL_FLAG)
        require_keywords(call, UNIFIED_KEYWORDS, optional="alibi_slopes sinks")
        call.callee.wrap(f"select_unified_kernel({CAUSAL_FLAG}, {{}})")
    for call in kvcache_calls:
        disable_kvcache_branch(impl, call)
    imported_names = "UNIFIED_TAKES_ANY_BATCH, " * bool(
        kvcache_calls
    ) + "select_unified_kernel, " * bool(multi_token_calls)
    module.ensure_import(
        f"from vllm._kpatch.aiter_causal.decode import {imported_names}get_attention_window"
    )
    for name in ("aiter_causal.decode", "aiter_causal.activity"):
        Runtime().install(tree, name)


def add_causal_field(tree: Tree, module: Module) -> None:
    """Add `causal` to the backend's metadata, and copy it from the common attention metadata."""
    module.cls(METADATA).ensure_field("causal: bool")
    for constructor in module.calls(METADATA):
        value = constructor.keyword("causal")
        if value is None or any(map(value.matches, REPLACEABLE_VALUES)):
            # This lookup raises Drift if the source field does not exist.
            module_of(tree, "v1.attention.backend:CommonAttentionMetadata.causal")
            set_causal(constructor, "common_attn_metadata.causal")


def declare_non_causal_support(module: Module) -> None:
    """Make the backend's `supports_non_causal` return True, so that vLLM can select it."""
    backend = module.cls("AiterFlashAttentionBackend")
    method = backend.find_function("supports_non_causal")
    if method and not method.find_statements("return True"):
        last_line = method.code.strip().splitlines()[-1].strip()
        raise method.drift(f"expected `return True`, found `{last_line}`")
    backend.ensure_method("""
        @classmethod
        def supports_non_causal(cls) -> bool:
            return True
    """)


def report_unknown_kernels(tree: Tree, module: Module, impl: Class) -> None:
    """Report drift for each call that passes causal arguments to a kernel that is not patched.

    In such a call, `causal=True` or a window with no right side would run a draft's batch causally.
    """
    known_calls = {
        call for kernel in (VARLEN, UNIFIED, KVCACHE) for call in impl.find_calls(kernel)
    }
    known_calls.update(module.find_calls(METADATA))
    for arguments in ("causal=True", f"causal={CAUSAL_FLAG}, window_size=..."):
        for call in module.find_calls(f"(...)({arguments})"):
            if call not in known_calls:
                expected = f"`{arguments}` only in flash_attn_varlen_func, {UNIFIED} and {KVCACHE}"
                tree.add_drift(call.drift(f"expected {expected}, found it in `{call.callee.code}`"))


def patch_varlen_calls(impl: Class) -> list[Call]:
    """Set `causal` in the prefill and extend calls. Return the calls that use the batch's flag."""
    loops = impl.statements("for chunk_idx in ...: ...")
    context_calls = [call for loop in loops for call in loop.calls(VARLEN)]
    new_token_calls = [call for call in impl.calls(VARLEN) if call not in context_calls]
    for call in context_calls:
        set_causal(call, "False")
        if (extend_function := call.enclosing_function) not in (
            other.enclosing_function for other in new_token_calls
        ):
            raise extend_function.drift(
                "expected flash attention over the new tokens, found context only"
            )
    for call in new_token_calls:
        set_causal(call, CAUSAL_FLAG)
    return new_token_calls


def patch_unified_calls(module: Module, impl: Class) -> list[Call]:
    """Set `causal=True` in every `unified_attention` call, and fix truncated query offsets.

    Return the calls that can receive several tokens of one request. The others need no wrapper,
    because a single token attends to the complete sequence even with a causal mask.
    """
    unified_calls = impl.find_calls(UNIFIED)
    multi_token_calls = [
        call for call in unified_calls if not call.matches(f"{UNIFIED}(max_seqlen_q=1)")
    ]
    spec_decode_pattern = "self._init_reorder_batch_threshold(supports_spec_as_decode=True)"
    if not multi_token_calls and module.find_calls(spec_decode_pattern):
        raise impl.drift(f"expected a multi-token decode by `{UNIFIED}`, found none")
    for call in unified_calls:
        set_causal(call, "True")

    # Through vLLM 0.19, the kernel's query offsets lack their last element, and so do the scales
    # whose size is computed from them.
    for call in multi_token_calls:
        offsets = call.keyword("cu_seqlens_q")
        is_sliced = offsets and offsets.matches("(...)[:...]")
        if (
            offsets
            and is_sliced
            and not any(map(offsets.matches, (TRUNCATED_OFFSETS, "(...)[:... + 1]")))
        ):
            raise call.drift(f"expected `cu_seqlens_q={FULL_OFFSETS}`, found `{offsets.code}`")
    for node in (*unified_calls, *impl.find_expressions(f"{TRUNCATED_OFFSETS}.shape[0] - 1")):
        for offsets in node.find_expressions(TRUNCATED_OFFSETS):
            offsets.replace(FULL_OFFSETS)
    return multi_token_calls


def is_guarded_by_flag(call: Call) -> bool:
    """Return whether `call` is inside an `if` statement that tests the batch's `causal` flag."""
    conditions = (CAUSAL_FLAG, f"not {CAUSAL_FLAG}", f"{CAUSAL_FLAG} and ...")
    matches = (
        call.enclosing_function.find_statements(f"if {condition}: ...") for condition in conditions
    )
    return any(call in branch.find_calls(UNIFIED) for branches in matches for branch in branches)


def is_fixed_upstream(call: Call) -> bool:
    """Return whether a `flash_attn_with_kvcache` call is non-causal and supports an FP8 cache.

    With an FP8 cache the kernel requires an FP8 query, and such a query has a `q_descale`.
    """
    scale = call.keyword("q_descale")
    return scale is not None and not (scale.matches("None") or call.matches("(...)(causal=True)"))


def disable_kvcache_branch(impl: Class, call: Call) -> None:
    """Disable vLLM's non-causal branch, so that every batch reaches `unified_attention`.

    For the batches that this branch computes correctly, decode.py makes the same kernel call.
    """
    require_keywords(call, KVCACHE_KEYWORDS)
    if_statement = impl.statement("if ...: ...", containing=f"{KVCACHE}(...)")
    if not if_statement.find_calls(UNIFIED) or if_statement.find_statements("if ...: ..."):
        raise if_statement.drift(
            f"expected a branch between only `{KVCACHE}` and `{UNIFIED}`, found a different branch"
        )
    condition = if_statement.condition
    if not (condition.matches(CAUSAL_FLAG) or condition.matches(f"not {CAUSAL_FLAG}")):
        raise condition.drift(f"expected a test of `{CAUSAL_FLAG}`, found `{condition.code}`")
    (condition.find_expressions(CAUSAL_FLAG) or [condition])[0].wrap(
        "{} or UNIFIED_TAKES_ANY_BATCH"
    )


def require_keywords(call: Call, required: str, optional: str = "") -> None:
    """Raise Drift unless `call` has all `required` keywords, and otherwise only `optional` ones.

    Both parameters are space-separated lists of names.
    """
    keywords = {argument.keyword.value if argument.keyword else "*" for argument in call.node.args}
    if mismatches := sorted(keywords.difference(optional.split()) ^ set(required.split())):
        description = ", ".join(
            f"{'a new' if name in keywords else 'no'} `{name}`" for name in mismatches
        )
        raise call.drift(
            f"expected the known keywords of `{call.callee.code}`, found {description}"
        )


def require_parameter(call: Call, code: str) -> None:
    """Raise Drift if `code` is `name.attribute`, but the function has no parameter `name`."""
    variable, is_attribute, _ = code.partition(".")
    parameters = call.enclosing_function.parameters
    if is_attribute and variable not in parameters:
        raise call.drift(f"expected the parameter {variable}, found {', '.join(parameters)}")


def set_causal(call: Call, expected: str) -> None:
    """Set the `causal` argument of `call` to the expression `expected`.

    Only a constant or the batch's flag is replaced. Any other value is unknown logic, and is drift.
    """
    require_parameter(call, expected)
    value = call.keyword("causal")
    if value is None and call.positional:
        raise call.drift("expected keyword arguments, found positional ones")
    if value and not any(map(value.matches, REPLACEABLE_VALUES)):
        raise value.drift(f"expected `causal={expected}`, found `causal={value.code}`")
    call.set_keyword("causal", expected)
