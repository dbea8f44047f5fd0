"""Connect the parser to each of vLLM's three chat APIs."""
