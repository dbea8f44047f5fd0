"""Make /v1/responses apply the server's token limit, as /v1/chat/completions does.

Through vLLM 0.15.1 a response is limited only by the context length and the request. It ignores
`max_new_tokens` in the server's generation config, and the platform's own limit.
"""

from kpatch import Inapplicable, Tree, Upstream
from kpatch.api.hooks import module_of

EDITS = "The limit of a response's first turn, and of each turn after a built-in tool call."
UPSTREAM = "Fixed in vLLM 0.16.0."
REMOVE_WHEN = "Every server runs vLLM 0.16.0 or later."

HANDLER = "entrypoints.openai.responses.serving:OpenAIServingResponses"
TOOL_LOOP_PATHS = ("entrypoints/openai/engine/serving.py", "entrypoints/openai/serving_engine.py")
REMAINING_CONTEXT = "self.max_model_len - len(...)"


def edit(tree: Tree) -> None:
    if not tree.paths_defining("ResponsesRequest"):
        raise Inapplicable("this vLLM has no /v1/responses")
    module = module_of(tree, HANDLER)
    handler = module.cls("OpenAIServingResponses")
    if handler.find_calls("get_max_tokens"):
        raise Upstream("/v1/responses takes its limit from get_max_tokens, as chat does")
    limit = handler.statement("default_max_tokens = ...")
    if not limit.matches(f"default_max_tokens = {REMAINING_CONTEXT}"):
        raise limit.drift(f"expected the remaining context length, found `{limit.code.strip()}`")

    module.ensure_import("from vllm.platforms import current_platform")
    limit.insert_after("""\
        prompt_len = self.max_model_len - default_max_tokens
        default_max_tokens = min(
            default_max_tokens,
            self.default_sampling_params.get("max_tokens", default_max_tokens),
            current_platform.get_max_output_tokens(prompt_len),
        )
    """)

    # After a built-in tool call, vLLM computes the next limit from the context length only.
    tool_loop = (
        tree.module(*TOOL_LOOP_PATHS).cls("OpenAIServing").function("_generate_with_builtin_tools")
    )
    next_limit = tool_loop.statement(f"sampling_params.max_tokens = {REMAINING_CONTEXT}")
    next_limit.expression(REMAINING_CONTEXT).wrap("""
        min(
            sampling_params.max_tokens,
            {},
        )
    """)
