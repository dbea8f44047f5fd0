"""Send requests from a bounded number of threads."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

MAX_CONCURRENT_REQUESTS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_concurrently(
    function: Callable[[_Item], _Result], items: Sequence[_Item]
) -> Iterator[_Result]:
    """Yield `function(item)` for each of `items`, in the order of completion.

    No further call starts after one raises, or after the caller stops iterating. Unlike those of
    `ThreadPoolExecutor`, the threads are daemons, so Ctrl-C does not wait for open requests.
    """
    completed = queue.SimpleQueue[tuple[_Result] | Exception]()

    def call_function(item: _Item) -> None:
        try:
            completed.put((function(item),))
        except Exception as error:
            completed.put(error)

    def start_calls(next_items: Sequence[_Item]) -> None:
        for item in next_items:
            threading.Thread(target=call_function, args=[item], daemon=True).start()

    start_calls(items[:MAX_CONCURRENT_REQUESTS])
    for next_index in range(MAX_CONCURRENT_REQUESTS, MAX_CONCURRENT_REQUESTS + len(items)):
        if isinstance(outcome := completed.get(), Exception):
            raise outcome
        yield outcome[0]
        start_calls(items[next_index : next_index + 1])
