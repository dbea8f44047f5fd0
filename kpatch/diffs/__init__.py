"""Parse, apply, write and merge unified diffs."""
