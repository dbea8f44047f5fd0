"""Normalize the JSON of a /v1/messages request, so that vLLM's converter drops nothing."""

import contextlib
import re
from typing import Any

from kpatch.api.hooks.declared import real

from ...prompt import k3_results, text_joining
from ...prompt.fields import filter_dicts, get_nested
from ...request_context import RequestContext
from ...server_config import ENCODER_FORMAT
from ...surface.requests import AnthropicMessage
from .. import attachments
from ..errors import InvalidRequestError
from . import content_blocks

# Claude Code's attribution, which differs in each request. vLLM drops the whole block with it.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")


def normalize_request(body: dict[str, Any], http_request: object, context: RequestContext) -> None:
    """Normalize `body` in place. Malformed values are left for vLLM to reject."""
    thread = body.get("thread")
    if isinstance(thread, dict) and thread.get("type") == "continue":
        raise InvalidRequestError(
            "This server does not store threads, so `thread` cannot continue one. Send the full "
            "conversation in `messages`, without `thread`.",
            parameter="thread",
            code="thread_unsupported_request",
        )
    if (system := _parse_system_content(body.get("system"))) and not system[1]:
        body["system"] = system[0]
    if isinstance(body.get("messages"), list):
        body["messages"] = [
            converted for message in body["messages"] for converted in _convert_message(message)
        ]
        if context.options.server.mode.model_format is ENCODER_FORMAT:
            body["messages"] = [
                part for message in body["messages"] for part in _split_image_results(message)
            ]
    context.update_options(has_text_arguments=False, continues_last_message=_has_prefill(body))


def _has_prefill(body: dict[str, Any]) -> bool:
    """Return whether the last turn is an assistant turn with text to continue and no tool call."""
    messages = body.get("messages")
    blocks: list[Any] = []
    for message in reversed(messages) if isinstance(messages, list) else ():
        if not (isinstance(message, dict) and message.get("role") == "assistant"):
            break
        content = message.get("content")
        blocks += content if isinstance(content, list) else [{"type": "text", "text": content}]
    dict_blocks = [block for block in blocks if isinstance(block, dict)]
    has_text = any(str(block.get("text") or "").strip() for block in dict_blocks)
    return has_text and not any(block.get("type") == "tool_use" for block in dict_blocks)


def _convert_message(message: Any) -> list[Any]:
    if not isinstance(message, dict):
        return [message]
    content = message.get("content")
    if message.get("role") not in ("system", "developer"):
        return (
            list(content_blocks.normalize_message(message)) if type(content) is list else [message]
        )
    if (instructions := _parse_system_content(content)) is None:
        return [message]
    text, tool_changes = instructions
    # vLLM rejects "system" here, or moves it to the start, which changes the prompt's prefix.
    # Any other role keeps its position, and `message_merging` renders this one as "system".
    text_messages = (
        [real(AnthropicMessage).model_construct(role="developer", content=text)] if text else []
    )
    return (
        [*text_messages, {"role": "system", "content": tool_changes}]
        if tool_changes
        else text_messages
    )


def _split_image_results(message: Any) -> list[Any]:
    """Move the content of each tool result with images to a message that directly follows it.

    vLLM would move the images to a user message, where K3 cannot tell which call returned them.
    """
    blocks = get_nested(message, "content")
    if get_nested(message, "role") != "user" or not any(map(_has_image, filter_dicts(blocks))):
        return [message]
    messages, other_blocks = list[Any](), []
    for block in blocks:
        if get_nested(block, "type") != "tool_result":
            other_blocks.append(block)
            continue
        messages.append({**message, "content": [block]})
        if _has_image(block):
            with contextlib.suppress(ValueError):  # vLLM skips or rejects the malformed block
                content_message = real(AnthropicMessage)(role="user", content=block["content"])
                content_message.role = k3_results.RESULT_CONTENT_ROLE
                messages[-1:] = [
                    {**message, "content": [{**block, "content": ""}]},
                    content_message,
                ]
    return [*messages, {**message, "content": other_blocks}] if other_blocks else messages


def _has_image(block: dict[str, Any]) -> bool:
    """Return whether `block` is a tool result that contains an image."""
    parts = filter_dicts(block.get("content")) if block.get("type") == "tool_result" else ()
    return any(part.get("type") == "image" for part in parts)


def _parse_system_content(content: object) -> tuple[str, list[Any]] | None:
    """Return a system message's text and its tool change blocks, or None if it is malformed."""
    if isinstance(content, str):
        return _BILLING_LINE.sub("", content), []
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        return None
    blocks = [{"type": "text", **block} for block in content]
    texts = []
    for block in content_blocks.flatten_blocks(
        [block for block in blocks if block["type"] not in _TOOL_CHANGE_TYPES]
    ):
        is_image = block["type"] == "image"
        text = attachments.format_file("image", None, None) if is_image else block.get("text")
        if not isinstance(text, str):
            return None
        texts.append(_BILLING_LINE.sub("", text))
    return text_joining.join_texts(texts), [
        block for block in blocks if block["type"] in _TOOL_CHANGE_TYPES
    ]
