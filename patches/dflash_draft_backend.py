"""Let an MLA model such as Kimi start with a DFlash draft.

When DFlash is configured, vLLM 0.20's selector requires a non-causal attention backend for every
layer, although only the draft needs one. That release has no non-causal MLA backend, so the target
model cannot load.
"""

from kpatch import Inapplicable, Tree, Upstream
from kpatch.api.hooks import module_of

EDITS = "The attention selector, which stops requiring a non-causal backend for MLA layers."
UPSTREAM = "Reported in https://github.com/z-lab/dflash/issues/62, and fixed in vLLM 0.21.0."
REMOVE_WHEN = "No server runs vLLM 0.20."

SELECTOR = "v1.attention.selector:get_attn_backend"


def edit(tree: Tree) -> None:
    if "dflash" not in module_of(tree, "config.speculative:SpeculativeConfig").code:
        raise Inapplicable("this vLLM has no DFlash")
    selector = module_of(tree, SELECTOR)
    if "non_causal" not in selector.code:
        raise Inapplicable("the selector never requires a non-causal backend")

    function = selector.function("get_attn_backend")
    flag_argument = function.call("AttentionSelectorConfig(use_non_causal=...)").keyword(
        "use_non_causal"
    )
    assert flag_argument
    flag_definition = (
        function.statement("use_non_causal = ...")
        if flag_argument.matches("use_non_causal")
        else flag_argument
    )

    def has_pattern(pattern: str) -> bool:
        return flag_argument.matches(pattern) or bool(flag_definition.find_expressions(pattern))

    if has_pattern("(...).attention_config.use_non_causal"):
        raise Upstream("only the draft's own attention config requires a non-causal backend")
    if has_pattern("... and not use_mla"):
        raise Upstream("MLA layers do not require a non-causal backend")
    if not has_pattern('(...).method == "dflash"'):
        raise flag_definition.drift(
            f"expected a test for DFlash, found `{' '.join(flag_definition.code.split())}`"
        )
    if "use_mla" not in function.parameters:
        raise function.drift(
            f"expected the parameter use_mla, found {', '.join(function.parameters)}"
        )
    flag_argument.wrap("{} and not use_mla")
