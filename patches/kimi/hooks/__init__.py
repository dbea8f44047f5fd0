"""The hooks of the Kimi patches, grouped by feature. They run in kpatch, not in vLLM."""
