"""Reuse the rendered and tokenized start of a conversation in its next turn."""
