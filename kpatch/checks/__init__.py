"""Checks that verify a patched vLLM."""
