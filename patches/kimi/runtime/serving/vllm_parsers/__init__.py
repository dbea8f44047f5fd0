"""Implement vLLM's parser interfaces, for callers that do not go through the API adapters."""
