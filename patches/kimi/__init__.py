"""The Kimi patches, one per module.

These modules run in kpatch and define where vLLM is edited. `runtime/` is installed into vLLM and
runs there. `checks/` verifies the result.
"""
