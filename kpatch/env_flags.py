"""Parse boolean environment variables. This module is also installed for the run-time code."""

import os


def is_env_enabled(name: str, *, default: bool = False) -> bool:
    """Parse the boolean variable `name`. If it is unset or has another value, return `default`."""
    value = os.environ.get(name, "").strip().lower()
    if value in ("0", "false", "no", "off"):
        return False
    return value in ("1", "true", "yes", "on") or default
