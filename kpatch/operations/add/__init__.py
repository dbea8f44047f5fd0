"""Add a diff from a pull request, a URL or a file to a patch stack. See docs/patch-stacks.md."""
