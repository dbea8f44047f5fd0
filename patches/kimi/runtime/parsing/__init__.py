"""Parsers that turn Kimi's token ids and text into deltas. They do not depend on vLLM."""
