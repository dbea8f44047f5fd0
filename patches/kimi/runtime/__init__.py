"""The code that runs inside vLLM. It is installed as `vllm/_kpatch/kimi/runtime/`."""
