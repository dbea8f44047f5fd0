"""Cache the decoders of streams between the requests to /derender.

The state that the client sends has the token ids of all earlier chunks, so any process can rebuild
a decoder by replaying them. With this cache, a process replays each chunk at most once, however a
router distributes the chunks. A response never depends on the content of the cache.
"""

import contextlib
import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field

import cachetools

from ...prompt.tools import get_call_ids
from ...surface.scale_out import ChatRequest, DerenderState
from .choice_decoder import ChoiceDecoder

_CACHE_BYTES = 256 << 20
# Only one process receives the last chunk of a stream, so the others must expire their entries.
_EXPIRY_SECONDS = 60
# Estimates of the memory of an entry.
_BASE_BYTES, _BYTES_PER_TOKEN, _BYTES_PER_REQUEST_CHARACTER = 16 << 10, 200, 10


@dataclass(frozen=True)
class StreamKey:
    """Identifies a choice by all inputs of its decoder, because clients can reuse a request id."""

    identity: Hashable
    request_length: int

    @classmethod
    def from_request(
        cls, request_id: str, choice_index: int, request: ChatRequest, prompt_token_ids: list[int]
    ) -> "StreamKey":
        fields = request.model_dump(exclude={"messages"}, exclude_unset=True)
        text = repr((request_id, fields, get_call_ids(request.messages)))
        digest = hashlib.sha256(text.encode()).digest()
        return cls((digest, choice_index, hash(tuple(prompt_token_ids))), len(text))


@dataclass
class CachedDecoder:
    """A decoder, with the chunks that it has parsed."""

    key: StreamKey
    decoder: ChoiceDecoder
    token_ids: list[int] = field(default_factory=list)
    chunk_lengths: list[int] = field(default_factory=list)

    def add_chunk(self, token_ids: list[int]) -> None:
        if token_ids:
            self.token_ids += token_ids
            self.chunk_lengths.append(len(token_ids))

    def replay_missing_chunks(self, state: DerenderState) -> None:
        """Parse the chunks of `state` that the decoder lacks, with their original boundaries."""
        for length in state.output_chunk_lens[len(self.chunk_lengths) :]:
            offset = len(self.token_ids)
            token_ids = state.output_token_ids[offset : offset + length]
            self.decoder.replay_delta(token_ids)
            self.add_chunk(token_ids)

    def is_prefix_of(self, state: DerenderState) -> bool:
        return (
            state.output_token_ids[: len(self.token_ids)] == self.token_ids
            and state.output_chunk_lens[: len(self.chunk_lengths)] == self.chunk_lengths
        )

    def estimate_size(self) -> int:
        request_bytes = self.key.request_length * _BYTES_PER_REQUEST_CHARACTER
        return _BASE_BYTES + request_bytes + len(self.token_ids) * _BYTES_PER_TOKEN


class DecoderCache:
    """Call its methods only on the event loop. An entry is not in the cache while it is in use."""

    def __init__(self) -> None:
        self._entries: cachetools.TTLCache[StreamKey, CachedDecoder] = cachetools.TTLCache(
            _CACHE_BYTES, _EXPIRY_SECONDS, getsizeof=CachedDecoder.estimate_size
        )

    def pop_entry(self, key: StreamKey, state: DerenderState) -> CachedDecoder | None:
        """Remove and return the entry of `key`. Return None if it has chunks that `state` lacks."""
        entry = self._entries.pop(key, None)
        return entry if entry and entry.is_prefix_of(state) else None

    def add_entry(self, entry: CachedDecoder) -> None:
        with contextlib.suppress(ValueError):  # the entry is larger than the cache
            self._entries[entry.key] = entry
