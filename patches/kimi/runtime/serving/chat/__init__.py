"""The adapter for /v1/chat/completions. /v1/messages runs on top of it.

Like the other adapters, it has `request.normalize_request`, `response.wrap_handler`,
`response.wrap_response` and `stream.wrap_stream`.
"""
