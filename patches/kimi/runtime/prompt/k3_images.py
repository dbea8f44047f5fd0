"""Keep a text that contains K3's image placeholder from capturing an image.

The placeholder consists of ordinary tokens, and vLLM inserts the images at the first occurrences of
these token ids. In a prompt with images, every other occurrence therefore gets different token ids
for the same text.
"""

import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from . import text_joining
from .fields import filter_dicts, get_nested

Message = dict[str, Any]

_PLACEHOLDER = "<|kimi_image_placeholder|>"
# Random, so that no request contains them. Neither reaches the model.
_ESCAPED_PLACEHOLDER, _IMAGE_SENTINEL = secrets.token_hex(16), secrets.token_hex(16)


def escape_placeholders(message: Any) -> Any:
    """Escape the placeholder in a message's content. Before 0.35, vLLM adds real ones to it."""
    content = get_nested(message, "content")
    if isinstance(content, list):
        return {**message, "content": list(map(_escape_part, content))}
    if isinstance(content, str) and _PLACEHOLDER in content:
        return {**message, "content": content.replace(_PLACEHOLDER, _ESCAPED_PLACEHOLDER)}
    return message


def unescape_placeholders(message: Message) -> None:
    """Convert vLLM's placeholders to image parts and restore the escaped ones, in place."""
    content = message.get("content")
    if isinstance(content, str) and _PLACEHOLDER in content:
        parts: list[Any] = []
        for text in content.split(_PLACEHOLDER):
            parts += [{"type": "image"}, text_joining.to_text_part(text)]
        content = message["content"] = parts[1:]
    if isinstance(content, str):
        message["content"] = content.replace(_ESCAPED_PLACEHOLDER, _PLACEHOLDER)
    for part in filter_dicts(content):
        if isinstance(part.get("text"), str):
            part["text"] = part["text"].replace(_ESCAPED_PLACEHOLDER, _PLACEHOLDER)


def encode_with_images(
    conversation: list[Message], encode: Callable[[list[Message]], list[int]], tokenizer: Any
) -> list[int]:
    """Return `encode(conversation)`, in which only images have the placeholder's token ids."""
    prompt = encode(conversation)
    image_count = sum(
        _is_image(part) for message in conversation for part in filter_dicts(message.get("content"))
    )
    if not image_count:
        return prompt
    placeholder_ids: list[int] = tokenizer.encode(_PLACEHOLDER)
    if len(_find_subsequences(prompt, placeholder_ids)) <= image_count:
        return prompt
    split_encodings = (
        tokenizer.encode(_PLACEHOLDER[:offset]) + tokenizer.encode(_PLACEHOLDER[offset:])
        for offset in range(1, len(_PLACEHOLDER))
    )
    text_ids = next(ids for ids in split_encodings if ids != placeholder_ids)
    # The encoder tokenizes each content part separately, so the sentinel's ids are always the same.
    prompt = encode(list(map(_replace_images, conversation)))
    prompt = _replace_subsequences(prompt, placeholder_ids, text_ids)
    return _replace_subsequences(prompt, tokenizer.encode(_IMAGE_SENTINEL), placeholder_ids)


def _escape_part(part: Any) -> Any:
    if (text := text_joining.get_text(part)) and _PLACEHOLDER in text:
        return text_joining.to_text_part(text.replace(_PLACEHOLDER, _ESCAPED_PLACEHOLDER))
    return part


def _is_image(part: object) -> bool:
    return get_nested(part, "type") in ("image", "image_url")


def _replace_images(message: Message) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    sentinel = text_joining.to_text_part(_IMAGE_SENTINEL)
    return {**message, "content": [sentinel if _is_image(part) else part for part in content]}


def _find_subsequences(ids: list[int], target: list[int]) -> list[int]:
    """Return the offsets of the non-overlapping occurrences of `target` in `ids`."""
    offsets, offset = [], 0
    with contextlib.suppress(ValueError):  # `index` has found no further occurrence
        while True:
            offset = ids.index(target[0], offset)
            if ids[offset : offset + len(target)] == target:
                offsets.append(offset)
                offset += len(target)
            else:
                offset += 1
    return offsets


def _replace_subsequences(ids: list[int], target: list[int], replacement: list[int]) -> list[int]:
    result, start = [], 0
    for offset in _find_subsequences(ids, target):
        result += ids[start:offset] + replacement
        start = offset + len(target)
    return result + ids[start:]
