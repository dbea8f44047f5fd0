"""Convert manual edits, or the changes of a script, to a diff. See docs/patch-stacks.md."""
