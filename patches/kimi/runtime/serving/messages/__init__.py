"""The adapter for /v1/messages.

vLLM converts the response of the chat handler, and this adapter corrects the result, so that the
content blocks and the stop reason are the same in every release, streaming or not.
"""
