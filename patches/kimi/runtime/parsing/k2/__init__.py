"""Kimi-K2's output format as a state machine. Nothing here knows vLLM."""
