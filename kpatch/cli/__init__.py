"""The command-line interface, and all terminal output.

Each module except `main` is one command. It defines `run_command`, and is imported on demand.
"""
