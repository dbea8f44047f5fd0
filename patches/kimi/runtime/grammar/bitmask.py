"""Read and write vLLM's bitmask, which has one row per position and one bit per token id."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy

BitmaskRow = Any  # a numpy array of 32-bit words


class BitmaskRows:
    """Caches a numpy view of the bitmask, because indexing the tensor would dominate a step."""

    def __init__(self) -> None:
        self._tensor = self._words = None

    def get_row(self, bitmask: Any, index: int) -> BitmaskRow:
        if bitmask is not self._tensor:
            self._tensor, self._words = bitmask, bitmask.numpy().view(numpy.uint32)
        return self._words[index]  # type: ignore[index]


def is_allowed(row: BitmaskRow, token: int) -> bool:
    return bool(int(row[token >> 5]) >> (token & 31) & 1)


def set_allowed(row: BitmaskRow, tokens: Iterable[int], *, allowed: bool = True) -> None:
    """Set the bit of each token id in `tokens` to `allowed`."""
    for token in tokens:
        word, bit = int(row[token >> 5]), 1 << (token & 31)
        row[token >> 5] = word | bit if allowed else word & ~bit


@functools.lru_cache(maxsize=32)
def build_row_excluding(tokens: frozenset[int], size: int) -> BitmaskRow:
    """Return a row of `size` words that allows every token except `tokens`."""
    row = numpy.full(size, 0xFFFFFFFF, numpy.uint32)
    set_allowed(row, (token for token in tokens if token >> 5 < size), allowed=False)
    return row
