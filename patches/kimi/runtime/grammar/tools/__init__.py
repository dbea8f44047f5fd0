"""Constrain tool calls to their schemas.

The API server decides how to constrain a request's tool calls (`requests`, `policy`), and sends the
result to the engine as a structural tag (`tag`). The engine converts each tool's schema to a
grammar (`schema`, `compiler`) that llguidance runs (`matchers`). `calls` matches Kimi's markers
between those grammars, and `calls_or_content` also allows content in the response format.
"""
