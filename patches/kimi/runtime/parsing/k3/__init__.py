"""A state machine that parses the output format of Kimi-K3."""
