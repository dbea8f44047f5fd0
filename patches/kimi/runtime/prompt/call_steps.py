"""Write a hook once for a renderer method and for its `_async` counterpart.

The hook is a generator. It yields the result of each call of vLLM's method, and is sent that
result back, awaited if the method is asynchronous. It returns the hook's own result.
"""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from kpatch.api.hooks.declared import Call, around

T = TypeVar("T")
Steps = Generator[Any, Any, T]


def make_sync_decorator(hook: Callable[[Call], Steps[Any]]) -> Callable[..., Any]:
    def run_steps(call: Call) -> Any:
        steps, result = hook(call), None
        while True:
            try:
                result = steps.send(result)
            except StopIteration as stop:
                return stop.value

    return around(run_steps)


def make_async_decorator(
    hook: Callable[[Call], Steps[Any]], before: Callable[[Call], Awaitable[None]] | None = None
) -> Callable[..., Any]:
    async def run_steps(call: Call) -> Any:
        if before:
            await before(call)
        steps, result = hook(call), None
        while True:
            try:
                awaitable = steps.send(result)
            except StopIteration as stop:
                return stop.value
            result = await awaitable

    return around(run_steps)
