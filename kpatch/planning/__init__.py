"""Compute the states and edits of the patches. This package writes no files."""
