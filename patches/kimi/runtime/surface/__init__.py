"""The vLLM interfaces that the run-time code uses. Planning checks each declaration."""
