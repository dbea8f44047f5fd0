"""Pair each tool result in a list of chat messages with its tool call, for every model format."""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from .fields import get_function_name, get_list

_PUNCTUATION = re.compile(r"[\W_]")


class CallPosition(NamedTuple):
    turn_index: int
    """The index of the first of the consecutive assistant messages that include the call."""
    message_index: int
    call_index: int
    """The index in the message's `tool_calls`."""


def pair_results(messages: Sequence[Any], *, infers_unknown_ids: bool) -> dict[int, CallPosition]:
    """Return the call of each tool message, by the index of that message.

    A result without a call is omitted, and several results can have the same call. If
    `infers_unknown_ids` is true, a result whose id no call has can belong to the latest turn. That
    is required only if the prompt does not show ids to the model.
    """
    pairing = _Pairing(messages, infers_unknown_ids)
    result_indexes: list[int] = []
    previous_role = None
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if role == "tool":
            result_indexes.append(index)
        elif role == "assistant":
            if previous_role != "assistant":
                pairing.add_results(result_indexes)
                pairing.start_turn(index)
                result_indexes = []
            pairing.add_calls(index)
        previous_role = role
    pairing.add_results(result_indexes)
    return pairing.pairs


def get_call(messages: Sequence[Any], position: CallPosition) -> dict[str, Any]:
    call: dict[str, Any] = messages[position.message_index]["tool_calls"][position.call_index]
    return call


class _Pairing:
    def __init__(self, messages: Sequence[Any], infers_unknown_ids: bool) -> None:
        self.pairs: dict[int, CallPosition] = {}
        self._messages, self._infers_unknown_ids = messages, infers_unknown_ids
        self._turn_index = 0
        self._turn_calls: list[CallPosition] = []
        self._latest_calls: dict[str, CallPosition] = {}
        self._pending_calls: dict[str, list[CallPosition]] = defaultdict(list)
        """The calls that have no result yet, by id."""

    def start_turn(self, turn_index: int) -> None:
        self._turn_index, self._turn_calls = turn_index, []

    def add_calls(self, message_index: int) -> None:
        for call_index, call in enumerate(get_list(self._messages[message_index], "tool_calls")):
            if isinstance(call, dict):
                position = CallPosition(self._turn_index, message_index, call_index)
                call_id = _get_id(call, "id")
                self._turn_calls.append(position)
                self._pending_calls[call_id].append(position)
                self._latest_calls[call_id] = position

    def add_results(self, result_indexes: list[int]) -> None:
        """Pair all the results between the latest turn and the next one."""
        indexes_by_id = defaultdict(list)
        unmatched_indexes = []
        for index in result_indexes:
            call_id = _get_id(self._messages[index], "tool_call_id")
            if self._pending_calls.get(call_id) or (call_id and call_id in self._latest_calls):
                indexes_by_id[call_id].append(index)
            else:
                unmatched_indexes.append(index)
        for call_id, indexes in indexes_by_id.items():
            self._pair_by_id(call_id, indexes)
        if unmatched_indexes:
            paired_calls = {self.pairs.get(index) for index in result_indexes}
            calls = [call for call in self._turn_calls if call not in paired_calls]
            self._pair_with_turn(unmatched_indexes, calls)

    def _pair_by_id(self, call_id: str, indexes: list[int]) -> None:
        """Clients reuse ids, so take the latest turns that have enough calls, in call order."""
        pending = self._pending_calls[call_id]
        start = max(len(pending) - len(indexes), 0)
        if start:
            get_turn_index = attrgetter("turn_index")
            start = bisect.bisect_left(pending, pending[start].turn_index, key=get_turn_index)
        calls = pending[start : start + len(indexes)]
        del pending[start : start + len(indexes)]
        calls += [self._latest_calls[call_id]] * (len(indexes) - len(calls))
        self.pairs.update(zip(indexes, calls, strict=True))

    def _pair_with_turn(self, indexes: list[int], calls: list[CallPosition]) -> None:
        """Pair results that match no id with `calls`, the latest turn's calls without a result."""
        calls_by_key: dict[tuple[str, str], list[CallPosition]] = defaultdict(list)
        for position in reversed(calls):
            call = get_call(self._messages, position)
            name = get_function_name(call)
            # vLLM accepts `NAME:INDEX` as an id, and some clients replace an id's punctuation.
            for alias in ("", _get_id(call, "id"), f"{name}:{position.call_index}"):
                for key_name in ("", name):
                    calls_by_key[_PUNCTUATION.sub("", alias), key_name].append(position)
        unpaired_calls = set(calls)
        ids = {index: _get_id(self._messages[index], "tool_call_id") for index in indexes}

        def pair_result(index: int, alias: str) -> None:
            name = _get_id(self._messages[index], "name")
            if not (ids[index] or ("", name) in calls_by_key):
                name = ""  # Without an id, a name that no call has does not indicate another call.
            candidates = calls_by_key.get((alias, name))
            while candidates and index not in self.pairs:
                if (position := candidates.pop()) in unpaired_calls:
                    unpaired_calls.remove(position)
                    self.pairs[index] = position

        if self._infers_unknown_ids:
            for index, call_id in ids.items():
                if alias := _PUNCTUATION.sub("", call_id):
                    pair_result(index, alias)
        # Otherwise an unknown id is that of a call which the client has removed from the history.
        replaces_all_ids = len(indexes) == len(calls) == len(self._turn_calls)
        for index, call_id in ids.items():
            if not call_id or (self._infers_unknown_ids and replaces_all_ids):
                pair_result(index, "")
        for position in set(calls) - unpaired_calls:
            pending = self._pending_calls[_get_id(get_call(self._messages, position), "id")]
            del pending[bisect.bisect_left(pending, position)]


def _get_id(item: dict[str, Any], key: str) -> str:
    return "" if (value := item.get(key)) is None else str(value)
