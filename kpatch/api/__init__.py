"""The API for patch modules: a tree of files, and the syntax nodes in those files."""
