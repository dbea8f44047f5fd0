"""The edits that a hook can make.

`prepare_edit` finds the target and returns a function that makes the edit. A shape that matches
only partly therefore changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from kpatch.api.nodes import Class, Function, Scope

DeferredEdit = Callable[[], None]


@dataclass(frozen=True)
class Has:
    """Require `pattern` in the shape's definition, or in the definition `at`. Make no edit."""

    pattern: str = ""
    at: str = ""
    code = ""

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        if not scope.contains(self.pattern):
            raise scope.drift(f"expected `{self.pattern}`, found none")
        return lambda: None


@dataclass(frozen=True)
class Decorate:
    """Add a decorator below the existing decorators of the function."""

    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(cast("Function", scope).ensure_decorator, self.code)


@dataclass(frozen=True)
class Prepend:
    """Add statements at the top of the function. Code that patches share is added once."""

    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        if "\n" not in self.code and scope.find_statements(self.code):
            return lambda: None
        return partial(cast("Function", scope).prepend, self.code)


@dataclass(frozen=True)
class Field:
    """Add a field to the class, unless it has a field of that name."""

    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(cast("Class", scope).ensure_field, self.code)


@dataclass(frozen=True)
class Before:
    """Insert `code` before the only statement that matches `pattern`."""

    pattern: str
    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(scope.statement(self.pattern).insert_before, self.code)


@dataclass(frozen=True)
class After:
    """Insert `code` after the only statement that matches `pattern`."""

    pattern: str
    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(scope.statement(self.pattern).insert_after, self.code)


@dataclass(frozen=True)
class Replace:
    """Replace the only statement that matches `pattern` with `code`."""

    pattern: str
    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(scope.statement(self.pattern).replace, self.code)


@dataclass(frozen=True)
class Wrap:
    """Replace each expression that matches `pattern` with `code`, where `{}` is the original."""

    pattern: str
    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        expressions = scope.expressions(self.pattern)

        def apply_edit() -> None:
            for expression in expressions:
                (expression.wrap if "{}" in self.code else expression.replace)(self.code)

        return apply_edit


@dataclass(frozen=True)
class Keyword:
    """Add `name=code` to the only call that matches `pattern`, unless it already passes `name`."""

    pattern: str
    name: str
    code: str

    def prepare_edit(self, scope: Scope[Any]) -> DeferredEdit:
        return partial(scope.call(self.pattern).ensure_keyword, self.name, self.code)


Edit = Has | Decorate | Prepend | Field | Before | After | Replace | Wrap | Keyword
