"""Replay recorded model outputs through the handlers of stock and patched vLLM."""
