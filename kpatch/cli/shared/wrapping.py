"""Wrap text and tables to a width. If the width is None, no line is wrapped."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

COLUMN_GAP = 2
# Minimum width of a wrapped column. A narrower one would have about one word per line.
_MIN_TEXT_WIDTH = 30
_WORD = re.compile(r" *(?:`[^`]{1,60}`|--skip (?=[^ ])|[^ ])+")


def wrap_text(text: str, width: int | None, *, indent: str = "", split_words: bool = False) -> str:
    """Wrap `text` to `width`, and prefix continuation lines with `indent`.

    A command in backticks stays on one line. A long path does too, unless `split_words` is set.
    """
    if width is None:
        return text
    lines = []
    for line in text.expandtabs().split("\n"):
        margin = line[: len(line) - len(line.lstrip(" "))][: width // 2] + indent
        current = ""
        for word in _split_words(line, max(width - len(margin), 1) if split_words else None):
            if current.strip() and len(current) + len(word) > width:
                lines.append(current)
                current, word = margin, word.lstrip(" ")
            current += word
        lines.append(current)
    return "\n".join(lines)


def _split_words(line: str, max_length: int | None) -> Iterator[str]:
    """Yield each word with its leading spaces. Split words that are longer than `max_length`."""
    for word in _WORD.findall(line):
        if max_length is None or len(word.lstrip(" ")) <= max_length:
            yield word
        else:
            for segment in re.split(r"(?<=/)|(?<! )(?= )", word):
                yield from (
                    segment[offset : offset + max_length]
                    for offset in range(0, len(segment), max_length)
                )


def compute_column_widths(rows: Sequence[Sequence[str]], width: int | None) -> list[int]:
    """Return the widths of all columns except the last.

    A cell of the first column that exceeds the returned width is printed on a separate line.
    """
    *widths, last_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    if width is not None and widths:
        available_width = (
            width - sum(widths[1:]) - COLUMN_GAP * len(widths) - min(last_width, _MIN_TEXT_WIDTH)
        )
        widths[0] = max((len(row[0]) for row in rows if len(row[0]) <= available_width), default=0)
    return widths


def split_table(rows: Sequence[Sequence[str]], width: int | None) -> list[list[list[str]]]:
    """Split a table into tables that fit `width`. Each one repeats the first column."""
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    blocks: list[list[int]] = [[]]
    for index, column_width in enumerate(other_widths, 1):
        used_width = first_width + sum(
            COLUMN_GAP + other_widths[column_index - 1] for column_index in blocks[-1]
        )
        if width is not None and blocks[-1] and used_width + COLUMN_GAP + column_width > width:
            blocks.append([])
        blocks[-1].append(index)
    return [[[row[0], *(row[i] for i in block)] for row in rows] for block in blocks]
