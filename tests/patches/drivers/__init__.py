"""Scripts that run in vLLM's interpreter. Each compares variants of a module and prints JSON."""
