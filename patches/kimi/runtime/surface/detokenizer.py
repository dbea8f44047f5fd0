"""The state that vLLM's slow detokenizer keeps for a response."""

from typing import Protocol

from kpatch.api.hooks.declared import stands_for

from .engine import BaseDetokenizer


@stands_for("v1.engine.detokenizer:SlowIncrementalDetokenizer")
class Detokenizer(BaseDetokenizer, Protocol):
    token_ids: list[int]

    def decode_next(self, next_token_id: int, /) -> str: ...
