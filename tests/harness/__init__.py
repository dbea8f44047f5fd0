"""Helpers that run real vLLM servers for the tests and the benchmarks."""
