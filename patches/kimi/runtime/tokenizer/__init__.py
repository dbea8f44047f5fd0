"""Fast paths for Kimi's tokenizer, which produce the same token ids and text."""
