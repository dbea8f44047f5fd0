"""The adapter for /v1/responses."""
