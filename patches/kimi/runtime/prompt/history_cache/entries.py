"""The cache entry of a chunk: its key, its rendered form, and how it depends on other chunks."""

import hashlib
import itertools
import marshal
import pickle
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...server_config import TEMPLATE_FORMAT
from ...tokenizer.cache import TokenIds
from ...tokenizer.id_arrays import pack_ids
from ..history_ids import Calls
from ..message_merging import Message
from .separators import Section

_CALL_BYTES = 400  # a pair of empty strings, and the assigned id


class Summary(NamedTuple):
    """What the rendered form of other chunks can depend on."""

    calls: Calls
    has_answer: bool


class Context(NamedTuple):
    """What the rendered form of a chunk depends on, besides its key."""

    call_ids: tuple[str, ...]
    precedes_answer: bool


class RenderedChunk(NamedTuple):
    """An immutable `Section`."""

    pickled_messages: bytes
    token_ids: TokenIds
    packed_ids: bytes
    text: str

    @classmethod
    def from_section(cls, section: Section) -> "RenderedChunk":
        ids = section.token_ids
        return cls(pickle.dumps(section.messages), tuple(ids), bytes(pack_ids(ids)), section.text)

    def load_messages(self) -> list[Message]:
        messages: list[Message] = pickle.loads(self.pickled_messages)
        return messages


class Entry(NamedTuple):
    summary: Summary
    context: Context
    rendered: RenderedChunk

    def compute_size(self) -> int:
        """Return the size in bytes, without the integers, which the tokenizer shares."""
        call_sizes = (
            _CALL_BYTES + sys.getsizeof(call_id) + 2 * sys.getsizeof(name)
            for call_id, name in self.summary.calls
        )
        return sum(map(sys.getsizeof, (*self, *self.rendered))) + sum(call_sizes)


def iter_keys(scope: str, head: list[Message], chunks: list[list[Message]]) -> Iterator[bytes]:
    """Yield a digest of `scope` and of all messages up to the end of each of `chunks`.

    Raise ValueError if a message contains a type that JSON does not have. Unlike `==`, the digest
    distinguishes 1, 1.0 and True, and the order of a dict's keys.
    """
    # Later versions of the format also encode the identity of objects.
    digest = hashlib.sha256(marshal.dumps((scope, head), 2))
    for chunk in chunks:
        digest.update(marshal.dumps(chunk, 2))
        yield digest.digest()


def compute_contexts(summaries: list[Summary]) -> list[Context]:
    calls = itertools.chain.from_iterable(summary.calls for summary in summaries)
    ids = iter(TEMPLATE_FORMAT.assign_call_ids(calls))
    answer_indexes = (index for index, summary in enumerate(summaries) if summary.has_answer)
    last_answer_index = max(answer_indexes, default=0)
    return [
        Context(tuple(itertools.islice(ids, len(summary.calls))), index < last_answer_index)
        for index, summary in enumerate(summaries)
    ]
