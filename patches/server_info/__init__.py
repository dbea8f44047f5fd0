"""The patch that makes a running server report its fingerprint and active patches."""
