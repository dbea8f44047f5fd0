"""The types and helpers that the transition tables of all formats share."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import TypeVar

_State = TypeVar("_State")
_Event = TypeVar("_Event")
_Transition = TypeVar("_Transition")


class TableEnum(Enum):
    """An enum whose members hash by identity, because `Enum.__hash__` is a slow Python call."""

    __hash__ = object.__hash__


class RelativeState(TableEnum):
    """A transition's target that depends on the parser's history."""

    SAME = auto()  # the current state
    ENCLOSING = auto()  # the state that encloses the current call


SAME, ENCLOSING = RelativeState.SAME, RelativeState.ENCLOSING


def expand_table(
    table: Mapping[_State, Mapping[_Event, _Transition]], events: Iterable[_Event], default: _Event
) -> dict[_State, dict[_Event, _Transition]]:
    """Return `table` with all `events` in each row. A missing one gets the entry of `default`."""
    return {state: dict.fromkeys(events, row[default]) | dict(row) for state, row in table.items()}
