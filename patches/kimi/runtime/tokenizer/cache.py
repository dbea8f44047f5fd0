"""An LRU cache of the results for segments of a conversation, bounded in bytes."""

import functools
import sys
import threading
from collections.abc import Hashable, Iterable, Mapping
from operator import itemgetter
from typing import Any, TypeVar

from cachetools import LRUCache

from . import settings

TokenIds = tuple[int, ...]
Key = TypeVar("Key", bound=str | bytes)

# The size of an entry without its segment and result: two pairs, a size, a scope that may
# belong to this entry alone, and its share of three hash tables that have just grown.
_ENTRY_BYTES = 700


class SegmentCache:
    """A thread-safe cache of at most `max_bytes`. A segment is found only in its own scope.

    Segments and results are immutable.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries = LRUCache(max_bytes, getsizeof=itemgetter(1))  # values: (result, size)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """The size of all entries, in bytes."""
        return int(self._entries.currsize)

    def get_segments(self, scope: Hashable, segments: Iterable[Key]) -> dict[Key, Any]:
        """Return the results of those `segments` that are cached in `scope`."""
        with self._lock:
            entries = self._entries
            return {
                segment: entries[key][0]
                for segment in segments
                if (key := (scope, segment)) in entries
            }

    def add_segments(self, scope: Hashable, segments: Mapping[str, TokenIds]) -> None:
        """Cache `segments`. The integers in a tuple are not counted, so they must be shared."""
        for segment, ids in segments.items():
            self.set_result(scope, segment, ids, sys.getsizeof(ids))

    def set_result(self, scope: Hashable, segment: Key, result: object, result_bytes: int) -> None:
        size = sys.getsizeof(segment) + result_bytes + _ENTRY_BYTES
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[scope, segment] = result, size


@functools.cache
def get_process_cache() -> SegmentCache:
    """Return the process-wide cache, so that the size limit applies to all tokenizers together."""
    return SegmentCache(settings.get_cache_bytes())
