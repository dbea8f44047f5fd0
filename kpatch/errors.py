"""User-facing errors, the exceptions that set a patch's state, and message helpers."""

from collections.abc import Iterable
from pathlib import Path


class KpatchError(Exception):
    """Stops the command with a `message` and a `hint` for the next step, without a traceback."""

    exit_code = 2

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(f"{message}\n{hint}" if hint else message)
        self.message = message
        self.hint = hint


class CommandFailedError(KpatchError):
    """The usage was valid, but a patch drifted or a check failed."""

    exit_code = 1


class Drift(Exception):
    """The target code exists, but its structure is not one that the patch supports."""


class Upstream(Exception):
    """This vLLM is confirmed to contain the fix already."""


class Inapplicable(Exception):
    """The code that the patch targets does not exist in this vLLM."""


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return a hint for the unknown name `word`: the closest name in `known`, or all of them."""
    from difflib import get_close_matches

    choices = list(known)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}."


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` distinct names, followed by the number of omitted ones."""
    distinct = list(dict.fromkeys(names))
    suffix = f" and {len(distinct) - max_count} more" if len(distinct) > max_count else ""
    return ", ".join(distinct[:max_count]) + suffix


def find_line_number(path: Path, word: str) -> int:
    """Return the number of the first line of `path` that contains `word`, or 1 if none does."""
    lines = path.read_bytes().splitlines()
    return next(
        (line_number for line_number, line in enumerate(lines, 1) if word.encode() in line), 1
    )
