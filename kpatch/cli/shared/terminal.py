"""Print results to stdout, and progress, warnings and errors to stderr.

Patch ids, notes and a target's output are untrusted text, so this module escapes all output.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from kpatch.cli.shared.wrapping import COLUMN_GAP, compute_column_widths, split_table, wrap_text
from kpatch.errors import KpatchError

if TYPE_CHECKING:
    from kpatch.diffs.file_diffs import FileDiff

_COLORS = {
    **dict.fromkeys(("applied", "passed", "refreshed", "+"), "green"),
    **dict.fromkeys(("pending", "not run", "waiting", "warning:"), "yellow"),
    **dict.fromkeys(("drift", "failed", "conflict", "error:", "-"), "red"),
    **dict.fromkeys(("upstream", "@"), "cyan"),
}


class _Settings:
    """The state that all output functions of this process share."""

    is_quiet = False
    color: str | None = None
    """The value of `--color`, or None if it was not passed."""
    paged_lines: list[str] | None = None
    """The lines for stdout that `page_output` has collected, or None outside of it."""


settings = _Settings()


@contextmanager
def page_output(*, is_enabled: bool) -> Iterator[None]:
    """Show the block's stdout in the user's pager, if `is_enabled` and stdout is a terminal."""
    if not (is_enabled and sys.stdout.isatty()):
        yield
        return
    from kpatch.cli.shared.pager import run_pager

    lines = settings.paged_lines = []
    try:
        yield
    finally:
        settings.paged_lines = None
    text = "\n".join(lines)
    if lines and not run_pager(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace")):
        _write_line(text)


def escape_control_characters(text: str) -> str:
    """Escape all non-printable characters except line feeds and tabs."""
    if text.isprintable():
        return text
    return "".join(
        character
        if character.isprintable() or character in "\n\t"
        else character.encode("unicode_escape").decode()
        for character in text
    )


def print_line(text: str) -> None:
    _write_line(wrap_text(escape_control_characters(text), _get_terminal_width()))


def print_paragraphs(text: str) -> None:
    """Rewrap and print text that is wrapped at another width. Keep lists and indented lines."""
    width = _get_terminal_width()
    if width is not None and any(len(line) > width for line in text.split("\n")):
        text = re.sub(r"(?m)^(\S.{39,})\n(?=[^\s*+-])(?![\w-]+:|\d+\.)", r"\1 ", text)
    print_line(text)


def print_verbatim(text: str) -> None:
    """Print `text` without wrapping, for code and paths that the user may copy."""
    _write_line(escape_control_characters(text))


def print_progress(text: str) -> None:
    """Print a progress message, unless `--quiet` was passed.

    Continuation lines are indented, so none looks like a new message.
    """
    if settings.is_quiet:
        return
    lines = escape_control_characters(text).replace("\n", "\n  ")
    _write_line(wrap_text(lines, _get_terminal_width(err=True), indent="  "), err=True)


def print_warning(text: str) -> None:
    _print_with_label("warning:", text)


def print_error(text: str) -> None:
    _print_with_label("error:", text)


def print_table(rows: Sequence[Sequence[str]], *, no_wrap: bool = False) -> None:
    """Print aligned columns. The last one is wrapped to the remaining width, unless `no_wrap`."""
    if not rows:
        return
    rows = [
        [
            *(escape_control_characters(cell.replace("\n", " ")) for cell in row[:-1]),
            escape_control_characters(row[-1]),
        ]
        for row in rows
    ]
    width = _get_terminal_width()
    widths = compute_column_widths(rows, width)
    margin = sum(column_width + COLUMN_GAP for column_width in widths)
    available_width = None if width is None or no_wrap else max(width - margin, 1)
    for *cells, last_cell in rows:
        if cells and len(cells[0]) > widths[0]:
            _write_line(cells[0])
            cells[0] = ""
        padded = [
            _colorize_text(cell.ljust(column_width))
            for cell, column_width in zip(cells, widths, strict=True)
        ]
        wrapped_cell = wrap_text(last_cell, available_width, split_words=True).replace(
            "\n", "\n" + " " * margin
        )
        _write_line((" " * COLUMN_GAP).join([*padded, _colorize_text(wrapped_cell)]).rstrip())


def print_grid(rows: Sequence[Sequence[str]]) -> None:
    """Print a table of short cells. Columns that do not fit continue in a table below."""
    for index, block in enumerate(split_table(rows, _get_terminal_width())):
        if index:
            _write_line("")
        print_table(block, no_wrap=True)


def print_json(value: object) -> None:
    _write_line(json.dumps(value, indent=2))


def print_diff(diffs: Iterable[FileDiff]) -> None:
    """Print diffs. Without colour, a file or a pipe receives the exact bytes for `git apply`."""
    for diff in diffs:
        if not (sys.stdout.isatty() or _has_color()):
            _write_line(diff.text.removesuffix(b"\n"))
            continue
        is_header = True
        for line in escape_control_characters(diff.text.decode(errors="replace")).split("\n")[:-1]:
            is_header &= not line.startswith("@@")
            if is_header:
                _write_line(click.style(line, bold=True) if _has_color() else line)
            else:
                _write_line(_colorize_text(line, color_key=line[:1]))


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def _print_with_label(label: str, text: str) -> None:
    lines = wrap_text(
        f"{label} {escape_control_characters(text)}", _get_terminal_width(err=True), indent="  "
    )
    _write_line(_colorize_text(label, err=True) + lines.removeprefix(label), err=True)


def _get_terminal_width(*, err: bool = False) -> int | None:
    """Return the terminal width, or None for a file or pipe, where wrapping would break grep."""
    stream = sys.stderr if err else sys.stdout
    if not stream.isatty():
        return None
    columns_variable = os.environ.get("COLUMNS", "")
    columns = (
        int(columns_variable)
        if columns_variable.isdecimal()
        else os.get_terminal_size(stream.fileno()).columns
    )
    return max(columns, 20) if columns else 80


def _write_line(line: str | bytes, *, err: bool = False) -> None:
    """Write a line. A broken pipe must not stop the command or change its exit code."""
    if settings.paged_lines is not None and isinstance(line, str) and not err:
        settings.paged_lines.append(line)
        return
    try:
        click.echo(line, err=err, color=True)
    except OSError as error:
        # Discard the buffered output, which would fail again when the interpreter exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        if not err and not isinstance(error, BrokenPipeError):
            raise KpatchError(
                f"Cannot write the output: {error.strerror}.",
                hint="Redirect stdout to another file.",
            ) from None


def _has_color(*, err: bool = False) -> bool:
    if settings.color in ("always", "never"):
        return settings.color == "always"
    stream = sys.stderr if err else sys.stdout
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _colorize_text(text: str, *, color_key: str = "", err: bool = False) -> str:
    color = _COLORS.get(color_key or text.strip())
    return click.style(text, fg=color) if color and _has_color(err=err) else text
