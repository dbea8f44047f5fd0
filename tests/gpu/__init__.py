"""End-to-end tests on one GPU, with stock and patched vLLM. `scripts/test-gpu` runs them."""
