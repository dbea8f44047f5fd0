"""Append to a detokenizer's text without copying it.

This is separate from `detokenizer`, because kimi-parsers uses it for every model, and a mismatch
in the surface of that module must not disable it.
"""

from ..surface.engine import BaseDetokenizer


def append_text(detokenizer: BaseDetokenizer, addition: str) -> None:
    """Append `addition` to `detokenizer.output_text`.

    CPython extends a string in place only if a local variable is the only reference to it.
    """
    text, detokenizer.output_text = detokenizer.output_text, ""
    text += addition
    detokenizer.output_text = text
