"""Convert the /v1/messages content blocks that vLLM rejects or drops to blocks that it supports."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...prompt import text_joining
from ...prompt.fields import get_nested
from .. import attachments

Block = dict[str, Any]

_HOSTED_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_ERROR_NOTE = "[The tool reported an error.]"


def normalize_message(message: Block) -> Iterator[Block]:
    """Yield `message` with normalized blocks, split at each result of a hosted tool.

    A tool that another provider ran inside a turn becomes a call, followed by a user message with
    the result.
    """
    role, blocks = message.get("role"), list[Any]()
    for block in _merge_thinking_blocks(message["content"]):
        block_type = str(block.get("type")) if isinstance(block, dict) else ""
        if role == "assistant" and block_type.endswith("_tool_result"):
            yield {**message, "content": blocks}
            yield {"role": "user", "content": [_convert_hosted_result(block)]}
            blocks = []
        else:
            blocks += _normalize_block(block, block_type)
    yield {**message, "content": blocks}


def flatten_blocks(content: list[Any]) -> list[Any]:
    """Convert the blocks of a tool result or a document to text and image blocks only."""
    flat_blocks, stack = [], content[::-1]
    while stack:
        block = stack.pop()
        if get_nested(block, "type") in ("text", "image"):
            flat_blocks.append(block)
        else:
            stack += reversed(_expand_block(block))
    return flat_blocks


def _normalize_block(block: Any, block_type: str) -> list[Any]:
    if block_type == "tool_use" or block_type in _HOSTED_CALL_TYPES:
        tool_input = block.get("input")
        return [
            {
                **block,
                "type": "tool_use",
                "input": tool_input if isinstance(tool_input, dict) else {},
            }
        ]
    if block_type == "tool_result":
        return [_normalize_tool_result(block)]
    if block_type in ("document", "search_result", "container_upload", "tool_reference"):
        return flatten_blocks([block])
    return [block]


def _merge_thinking_blocks(blocks: list[Any]) -> Iterator[Any]:
    """Replace each run of thinking blocks with one block."""
    for is_thinking, group in itertools.groupby(blocks, _is_thinking_block):
        if is_thinking:
            thinking_blocks = list(group)
            yield {
                **thinking_blocks[-1],
                "thinking": text_joining.join_texts(block["thinking"] for block in thinking_blocks),
            }
        else:
            yield from group


def _is_thinking_block(block: object) -> bool:
    return get_nested(block, "type") == "thinking" and isinstance(
        get_nested(block, "thinking"), str
    )


def _normalize_tool_result(block: Block) -> Block:
    """Flatten the content of a `tool_result` block, and add a note if `is_error` is true."""
    content = block.get("content")
    if isinstance(content, str | None):
        if block.get("is_error") is not True:
            return block
        content = [text_joining.to_text_part(content)] if content else []
    if not isinstance(content, list):
        return block
    notes = [text_joining.to_text_part(_ERROR_NOTE)] if block.get("is_error") is True else []
    return {**block, "content": notes + flatten_blocks(content)}


def _convert_hosted_result(block: Block) -> Block:
    content = block.get("content")
    if block["type"] != "mcp_tool_result":
        content = attachments.to_json_text(content)
    return _normalize_tool_result({**block, "type": "tool_result", "content": content})


def _expand_block(block: Any) -> list[Any]:
    """Replace a block that is neither text nor an image. Nested blocks are returned unchanged."""
    block_type = get_nested(block, "type")
    if block_type == "document" and isinstance(source := block.get("source"), dict):
        return _expand_document(source, [block.get("title"), block.get("context")])
    if block_type == "search_result":
        return _wrap_with_heading("Search result", [block.get("title"), block.get("source")], block)
    if block_type == "tool_reference":
        return [text_joining.to_text_part(attachments.format_tool_reference(block))]
    return [text_joining.to_text_part(attachments.to_json_text(block))]


def _expand_document(source: Block, labels: list[object]) -> list[Any]:
    if source.get("type") == "text":
        return _wrap_with_heading("Document", labels, {"content": source.get("data")})
    if source.get("type") == "content":
        return _wrap_with_heading("Document", labels, source)
    url, data = source.get("url"), source.get("data")
    if attachments.is_data_url(url):
        url, data = None, url
    name = " | ".join(str(label) for label in (*labels, url) if label)
    media_type = "application/pdf" if source.get("type") == "url" else source.get("media_type")
    return [text_joining.to_text_part(attachments.format_file(name, media_type, data))]


def _wrap_with_heading(kind: str, labels: list[object], container: Block) -> list[Any]:
    """Return the content of `container` between a heading block and an end block."""
    content = container.get("content")
    content_blocks = content if isinstance(content, list) else [content or ""]
    heading, end = attachments.add_heading(kind, labels, "").rstrip(), f"[End of {kind.lower()}]"
    return [text_joining.to_text_part(heading), *content_blocks, text_joining.to_text_part(end)]
