"""Convert a request's history and thinking options to the prompt format that Kimi expects."""
