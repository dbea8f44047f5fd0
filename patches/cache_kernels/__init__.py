"""The `cache-kernels` patch: the edit to vLLM, the kernel builder, and the run-time package."""
