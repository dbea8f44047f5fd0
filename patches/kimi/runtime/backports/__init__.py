"""The run-time code of the hooks in `hooks/backports.py`, which only past releases need."""
