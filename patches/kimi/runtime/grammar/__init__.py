"""Structured-output grammars that leave Kimi's reasoning unconstrained."""
