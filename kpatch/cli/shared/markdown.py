"""Format tables as Markdown."""

import html
import re
from collections.abc import Sequence

from kpatch.cli.shared.terminal import escape_control_characters

# An underscore between letters or digits is not markup.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([_escape_cell(text) for text in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _escape_cell(text: str) -> str:
    return _MARKUP.sub(
        r"\\\g<0>", html.escape(escape_control_characters(text.replace("\n", " ")), quote=False)
    )
