"""Disaggregated chat: /render, /inference/v1/generate and /derender, which may be three servers.

These modules contain no parsing of their own. They restore the inputs of the chat adapter from what
a router sends, and put its deltas into vLLM's responses.
"""
