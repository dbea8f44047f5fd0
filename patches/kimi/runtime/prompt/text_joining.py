"""Join texts so that whitespace always separates them."""

from collections.abc import Iterable
from typing import Any

# The key that contains the text, for each content part type.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_REASONING_KEYS = ("thinking", "reasoning", "text", "summary", "content")


def join_texts(texts: Iterable[str]) -> str:
    """Join `texts`, and insert a newline at each boundary that has no whitespace."""
    segments: list[str] = []
    for text in filter(None, texts):
        if segments and _is_separator_required(segments[-1], text):
            segments.append("\n")
        segments.append(text)
    return "".join(segments)


def join_reasoning(reasoning: object) -> str:
    """Return the text of `reasoning`, which is a string, a part, or a list of either."""
    if isinstance(reasoning, str):
        return reasoning
    texts, stack = [], [reasoning]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += map(value.get, reversed(_REASONING_KEYS))
        elif isinstance(value, list):
            stack += reversed(value)
        elif value:
            texts.append(str(value))
    return join_texts(texts)


def merge_adjacent_texts(parts: list[Any]) -> list[Any]:
    """Merge adjacent text parts that have no whitespace between them, with a newline.

    K2.5's chat template renders parts without a separator, whereas vLLM inserts a newline for the
    earlier templates. After merging, both render the same text.
    """
    groups: list[tuple[Any, list[str]]] = []
    for part in parts:
        text = get_text(part)
        if (
            text
            and groups
            and (group_texts := groups[-1][1])
            and _is_separator_required(group_texts[-1], text)
        ):
            group_texts.append(text)
        elif text != "":
            groups.append((part, [text] if text else []))
    return [part if len(texts) < 2 else to_text_part("\n".join(texts)) for part, texts in groups]


def get_text(part: object) -> str | None:
    """Return the text of a content part, or None for a part without text, such as an image."""
    if isinstance(part, dict):
        part = part.get(_TEXT_KEYS.get(str(part.get("type", "text")), ""))
    return part if isinstance(part, str) else None


def to_text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _is_separator_required(before: str, after: str) -> bool:
    return not (before[-1].isspace() or after[0].isspace())
