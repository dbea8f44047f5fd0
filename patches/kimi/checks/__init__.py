"""The checks that `kpatch verify` runs for the Kimi patches. They are not installed into vLLM."""
