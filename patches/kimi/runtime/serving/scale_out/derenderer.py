"""Run vLLM's derenderer without its parsers, as `chat/generator.py` runs the chat generators.

It still builds the logprobs, the usage, the role and the echo. The caller adds the parsed parts.
"""

import asyncio
import copy
from functools import partial

from ...surface.scale_out import Derenderer
from ..chat.generator import ReasoningCountParser


def copy_without_parsers(original: Derenderer) -> Derenderer:
    derenderer = copy.copy(original)
    derenderer.parser = ReasoningCountParser
    # The copied `_async` attributes would call the methods of `original`.
    derenderer._derender_chat_async = partial(asyncio.to_thread, derenderer._derender_chat)
    derenderer._derender_chat_stream_parsed_async = partial(
        asyncio.to_thread, derenderer._derender_chat_stream_parsed
    )
    derenderer._derender_text_choices_async = partial(
        asyncio.to_thread, derenderer._derender_text_choices
    )
    return derenderer
