"""Validates a value against a client's JSON schema, with a timeout and without network access."""

import functools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_TIMEOUT_SECONDS = 0.5  # for all calls of a response
_GIL_RELEASE_INTERVAL_SECONDS = 0.0002
_MAX_UNIQUE_CONTAINERS = 300  # jsonschema compares each pair of them, without a timeout

_KeywordValidator = Callable[[Any, Any, Any, Any], Iterator[Any] | None]


class UndecidedError(Exception):
    """The schema is invalid, or cannot be evaluated within the time budget."""


class TimeBudget:
    """The CPU time that one response may still spend on validation.

    With `is_background`, validation releases the GIL often. Otherwise the event loop would wait
    for the interpreter's switch interval of 5 ms after each of its system calls.
    """

    def __init__(self, *, is_background: bool = False) -> None:
        self.remaining_seconds = _TIMEOUT_SECONDS
        self._is_background = is_background
        self._last_charge_time = self._next_release_time = 0.0

    def start_clock(self) -> None:
        self._last_charge_time = time.thread_time()
        self._next_release_time = self._last_charge_time + _GIL_RELEASE_INTERVAL_SECONDS

    def charge_elapsed_time(self) -> None:
        """Subtract this thread's CPU time since the previous call, or since `start_clock`."""
        now = time.thread_time()
        self.remaining_seconds -= now - self._last_charge_time
        self._last_charge_time = now
        if self._is_background and now > self._next_release_time:
            self._next_release_time = now + _GIL_RELEASE_INTERVAL_SECONDS
            time.sleep(0)


_CURRENT_BUDGET = ContextVar[TimeBudget]("kpatch_validation_budget")


def is_valid(value: object, schema: object, budget: TimeBudget) -> bool:
    """Return whether `value` is valid for `schema`. The result is False if that is undecided."""
    try:
        return find_violated_keyword(value, schema, budget) is None
    except UndecidedError:
        return False


def find_violated_keyword(value: object, schema: object, budget: TimeBudget) -> str | None:
    """Return the first keyword of `schema` that `value` violates, or None if it is valid.

    Subtract the CPU time used from `budget`. Raise `UndecidedError` if there is no result.
    """
    if budget.remaining_seconds <= 0:
        raise UndecidedError
    # vLLM depends on these packages. They are imported lazily, because few responses need them.
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    token = _CURRENT_BUDGET.set(budget)
    budget.start_clock()
    try:
        dialect = validators.validator_for(schema or {}, Draft202012Validator)
        validator = _create_validator_class(dialect)(
            _remove_dialect_keywords(schema or {}), registry=Registry()
        )
        violation = next(validator.iter_errors(value), None)
    except Exception as error:  # an invalid schema can raise almost any exception
        raise UndecidedError from error
    finally:
        budget.charge_elapsed_time()
        _CURRENT_BUDGET.reset(token)
    if violation is None:
        return None
    # If all alternatives of `anyOf` or `oneOf` violate the same keyword, that is more specific.
    keywords = {alternative.validator for alternative in violation.context}
    return str(keywords.pop() if len(keywords) == 1 else violation.validator)


@functools.cache
def _create_validator_class(dialect: Any) -> Any:
    """Return a variant of the class `dialect` that stops when `_CURRENT_BUDGET` is exhausted."""
    import regex
    from jsonschema import ValidationError, validators

    def validate_pattern(_: Any, expression: str, text: object, __: Any) -> Iterator[Any]:
        timeout = max(_CURRENT_BUDGET.get().remaining_seconds, 0)  # a negative value disables it
        if isinstance(text, str) and not regex.search(
            expression, text, timeout=timeout, concurrent=True
        ):
            yield ValidationError(expression)

    def add_deadline(keyword: _KeywordValidator) -> _KeywordValidator:
        def validate_keyword(
            validator: Any, keyword_value: Any, instance: Any, node: Any
        ) -> Iterator[Any] | None:
            budget = _CURRENT_BUDGET.get()
            budget.charge_elapsed_time()
            if budget.remaining_seconds <= 0 or _has_unbounded_cost(node, instance):
                raise TimeoutError
            return keyword(validator, keyword_value, instance, node)

        return validate_keyword

    keywords = {**dialect.VALIDATORS, "pattern": validate_pattern}
    return validators.extend(
        dialect, {name: add_deadline(keyword) for name, keyword in keywords.items()}
    )


def _has_unbounded_cost(node: Any, instance: object) -> bool:
    # jsonschema matches `patternProperties` with `re`, which has no timeout.
    return "patternProperties" in node or (
        bool(node.get("uniqueItems"))
        and isinstance(instance, list)
        and sum(isinstance(item, dict | list) for item in instance) > _MAX_UNIQUE_CONTAINERS
    )


def _remove_dialect_keywords(node: Any) -> Any:
    """Return a copy of `node` without `$schema` keywords.

    At each `$schema`, jsonschema would switch back to its own validators, which have no deadline.
    """
    if isinstance(node, list):
        return [_remove_dialect_keywords(item) for item in node]
    if not isinstance(node, dict):
        return node
    # A `$schema` that is not a string is the schema of an argument with that name.
    retained_keys = (key for key in node if key != "$schema" or not isinstance(node[key], str))
    return {key: _remove_dialect_keywords(node[key]) for key in retained_keys}
