"""Copy the statistics of a request, which vLLM does for each output."""

import copy
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any


def copy_stats(stats: object) -> Any:
    """Return a shallow copy of the dataclass `stats`, without the pickle protocol of `copy`."""
    stats_class: type = type(stats)
    return _build_copier(stats_class)(stats)


@cache
def _build_copier(stats_class: type) -> Callable[[Any], Any]:
    """Return a function that calls the constructor, if its parameters are exactly the slots."""
    members = vars(stats_class)
    names = members.get("__slots__", ())
    if len(names) < 2 or names != members.get("__match_args__") or "__post_init__" in members:
        return copy.copy
    get_values = attrgetter(*names)
    return lambda stats: stats_class(*get_values(stats))
