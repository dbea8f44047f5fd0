"""The checks that `verify --url` runs against a live server.

They run in kpatch's process, and are not installed into vLLM.
"""
