"""The code that kimi-strict-tools needs only in past releases."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import is_a

from ..surface.apis import ChatTool
from ..surface.tools import MessagesTool, ToolManager

NO_LEVEL = 0
"""The value of vLLM's `auto` level, for releases that use that level for an absent flag."""


class BitmaskAllocator(NamedTuple):
    """Allocates the bitmask instead of vLLM's backend, which tool grammars do not create."""

    manager: ToolManager

    def allocate_token_bitmask(self, row_count: int) -> Any:
        import torch

        config = self.manager.vllm_config
        vocab_size = config.model_config.get_vocab_size()
        if config.structured_outputs_config.backend == "guidance":
            vocab_size = max(vocab_size, len(self.manager.tokenizer.get_vocab()))
        return torch.full((row_count, -(-vocab_size // 32)), -1, dtype=torch.int32)


def copy_strict_flags(messages_tools: Sequence[Any], chat_tools: Sequence[ChatTool]) -> None:
    """Copy `strict` from the tools of /v1/messages to chat tools. This patch adds the field."""
    names = {tool.name for tool in messages_tools if is_a(tool, MessagesTool) and _is_strict(tool)}
    for tool in chat_tools:
        if tool.function.name in names:
            setattr(tool.function, "strict", True)  # noqa: B010


def _is_strict(tool: MessagesTool) -> bool:
    return tool.model_dump(include={"strict"}).get("strict") is True
