"""Declarations that apply only to past releases.

The `Until` markers distinguish a past release from a new release that has renamed something.
"""

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for


@stands_for("entrypoints.openai.responses.context:StreamingHarmonyContext", former=True)
class Until024(Protocol): ...


@stands_for("entrypoints.openai.responses.serving:OpenAIServingResponses", former=True)
class Until031(Protocol):
    _create_stream_response_logprobs: Any


@stands_for("v1.engine:EngineCoreOutput", former=True)
class Until035(Protocol):
    new_logprobs: Any


@stands_for("v1.engine.detokenizer:SlowIncrementalDetokenizer", former=Until031)
class TokenWindow(Protocol):
    tokens: list[str]
    prefix_offset: int
    """The tokens from this index to `read_offset` are decoded again, as context for the next."""
    read_offset: int
    """The tokens from this index on have not produced text yet."""
