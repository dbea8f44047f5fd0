"""The implementation of each command, without argument parsing or printing."""
