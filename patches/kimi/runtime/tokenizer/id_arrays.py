"""Faster equivalents of two passes that vLLM makes over all the token ids of a prompt."""

import contextlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import settings


def _discard_packed_ids(method: Callable[..., Any]) -> Any:
    def modify_list(self: "PackedIds", *args: Any, **kwargs: Any) -> Any:
        self.packed = None
        return method(self, *args, **kwargs)

    return modify_list


class PackedIds(list[int]):
    """A list of token ids that also has the result of `pack_ids`, until it is modified."""

    packed: bytes | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[tuple[Sequence[int], bytes]]) -> "PackedIds":
        """Return the concatenation of `parts`, which are pairs of ids and their packed form."""
        ids = cls()
        for part, _ in parts:
            list.extend(ids, part)
        ids.packed = b"".join(packed for _, packed in parts)
        return ids

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


for _name in (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "append", "clear", "extend"),
    *("insert", "pop", "remove", "reverse", "sort"),
):
    setattr(PackedIds, _name, _discard_packed_ids(getattr(list, _name)))


def get_id_range(token_ids: Any) -> tuple[int, int]:
    """Return `min(token_ids)` and `max(token_ids)`."""
    if (ids := _to_unsigned_array(token_ids)) is None:
        return min(token_ids), max(token_ids)
    return int(ids.min()), int(ids.max())


def pack_ids(token_ids: list[int]) -> Any:
    """Return a buffer with the same bytes as `array("i", token_ids)`."""
    ids = _to_unsigned_array(token_ids)
    return array("i", token_ids) if ids is None or ids.max() > np.iinfo(np.intc).max else ids


def _to_unsigned_array(token_ids: object) -> Any:
    """Return a non-empty list of unsigned integers as a NumPy array, or else None."""
    if isinstance(token_ids, PackedIds) and token_ids.packed:
        return np.frombuffer(token_ids.packed, dtype=np.uintc)
    if isinstance(token_ids, list) and token_ids and settings.is_enabled():
        ids = array("I")  # CPython converts to this type more than twice as fast as to "i"
        with contextlib.suppress(OverflowError, TypeError):
            ids.fromlist(token_ids)
            return np.frombuffer(ids, dtype=np.uintc)
    return None
