"""Declare the parts of vLLM that run-time code depends on.

A surface is a module named `surface`, or a module in a package of that name. It contains typed
stubs for vLLM's classes and functions. Planning looks up each stub in vLLM's source, so that a
rename is reported as drift, and saves the results in a JSON file next to the module. Run-time code
reads that file, and never inspects an object to detect a feature.

kpatch also imports each surface, so a surface may import vLLM or torch only under TYPE_CHECKING.
"""

import importlib
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")


class Declaration(NamedTuple):
    """A stub, with the arguments of its `stands_for` decorator."""

    stub: Any
    qualified_names: tuple[str, ...]
    former: Any
    unless: Any


DECLARATIONS: dict[str, list[Declaration]] = defaultdict(list)
"""The declarations, keyed by the name of the module that contains them."""


def stands_for(
    *qualified_names: str, former: Any = False, unless: Any = None
) -> Callable[[_Value], _Value]:
    """Declare a Protocol or a function as the stub of a definition in vLLM.

    Each of `qualified_names` has the form `module:Name`, with the module relative to `vllm`. A
    Protocol matches if vLLM's class has the attributes and methods that the Protocol itself
    declares. A function matches if it accepts the arguments that its stub lists. A mismatch is
    drift, with two exceptions:

    - `former=True` means that only past releases have the definition. If `former` is another
      `former` stub, the definition is needed only on the releases that match that stub.
    - `unless` is a `former` stub. Releases that match it are too old to have the definition.
    """

    def register_stub(stub: _Value) -> _Value:
        declarations = DECLARATIONS[stub.__module__]
        declarations.append(Declaration(stub, qualified_names, former, unless))
        return stub

    return register_stub


def get_declaration(stub: Any) -> Declaration:
    return next(entry for entry in DECLARATIONS[stub.__module__] if entry.stub is stub)


def skipped_hooks() -> dict[str, list[str]]:
    """Return the names of the `speed_only` hooks that did not match this vLLM, by patch id."""
    directory = Path(__file__).with_name("skipped")
    return {
        path.relative_to(directory).as_posix().removesuffix(".json"): json.loads(path.read_bytes())
        for path in sorted(directory.rglob("*.json"))
    }


def exists(stand_in: Any) -> bool:
    """Return whether this vLLM release has the definition that the stub `stand_in` declares."""
    return _load_resolved_names(stand_in.__module__)[stand_in.__name__] is not None


def offers(value: object, stand_in: type[_Value]) -> TypeGuard[_Value]:
    """Return `exists(stand_in)`, and narrow the type of `value` for the type checker."""
    return exists(stand_in)


def is_a(value: object, stand_in: type[_Value]) -> TypeGuard[_Value]:
    """Return whether `value` is an instance of the vLLM class that `stand_in` declares."""
    return isinstance(value, real(stand_in))


def real(stand_in: Any) -> Any:
    """Return the vLLM class or function that `stand_in` declares, from its resolved module."""
    return getattr(*_import_owner_module(stand_in))


class AttachedAttribute(Generic[_Value]):
    """A typed attribute that kpatch stores on a vLLM object, under a prefixed name."""

    def __init__(self, name: str) -> None:
        self._key = f"_kpatch_{name}"

    def set(self, instance: object, value: _Value) -> None:
        instance.__dict__[self._key] = value

    def get(self, instance: object, default: _Default) -> _Value | _Default:
        value: _Value | _Default = instance.__dict__.get(self._key, default)
        return value


class Call:
    """One call of a decorated function. Calling this object runs the function with `arguments`."""

    def __init__(
        self, function: Any, bound: inspect.BoundArguments, renamed: Mapping[str, str]
    ) -> None:
        bound.apply_defaults()
        self.arguments = bound.arguments
        self._function, self._bound_arguments, self._renamed_parameters = function, bound, renamed

    def __getitem__(self, name: str) -> Any:
        """Return the argument for `self`, or for a parameter in the shape's `takes`."""
        return self.arguments[self._renamed_parameters.get(name, name)]

    def __call__(self, /, **overrides: object) -> Any:
        return self._call_function(self.arguments, overrides)

    def with_defaults(self, /, **overrides: object) -> Any:
        """Run the function with only its required arguments and `overrides`."""
        parameters = self._bound_arguments.signature.parameters.values()
        required = [
            parameter.name for parameter in parameters if parameter.default is parameter.empty
        ]
        return self._call_function({name: self.arguments[name] for name in required}, overrides)

    def _call_function(self, arguments: dict[str, Any], overrides: Mapping[str, object]) -> Any:
        changed = {
            self._renamed_parameters.get(name, name): value for name, value in overrides.items()
        }
        bound = inspect.BoundArguments(self._bound_arguments.signature, arguments | changed)
        return self._function(*bound.args, **bound.kwargs)


def around(hook: Callable[[Call], Any]) -> Callable[..., Any]:
    """Return a decorator that passes each call to `hook` as a `Call`.

    The decorator keeps working when vLLM adds or reorders parameters.
    """

    def decorate_function(function: Any = None, /, **renamed: str) -> Any:
        if function is None:
            return partial(decorate_function, **renamed)
        bind = inspect.signature(function).bind

        def call_hook(*args: Any, **kwargs: Any) -> Any:
            return hook(Call(function, bind(*args, **kwargs), renamed))

        async def call_hook_async(*args: Any, **kwargs: Any) -> Any:
            return await call_hook(*args, **kwargs)

        return wraps(function)(
            call_hook_async if inspect.iscoroutinefunction(function) else call_hook
        )

    return decorate_function


@cache
def _import_owner_module(stub: Any) -> tuple[object, str]:
    module, _, name = f"vllm.{_load_resolved_names(stub.__module__)[stub.__name__]}".partition(":")
    return importlib.import_module(module), name


@cache
def _load_resolved_names(module: str) -> dict[str, str | None]:
    qualified_names: dict[str, str | None] = json.loads(
        Path(sys.modules[module].__file__ or "").with_suffix(".json").read_bytes()
    )
    return qualified_names
