"""A real `vllm serve` that needs no GPU and runs from the standard wheel.

The API server, the engine process, the scheduler, the block manager and the grammar backends are
vLLM's own. The worker in `plugin/` has a scripted model, sampler and drafter.

    with RealEngine("0.36.0", patched_tree, drafts=4, env={"KPATCH_STRICT_TOOLS": "1"}) as engine:
        response = engine.send_request("Hm.</think>No.", tools=tools, tool_choice="required")
"""

from .server import HttpStatusError, RealEngine

__all__ = ["HttpStatusError", "RealEngine"]
