"""Metrics, log lines and the incident file for repaired responses and invalid tool calls."""
