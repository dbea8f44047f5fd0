"""Compile a chat template so that it treats tainted text as it treats the original text.

Concatenation, slicing and iteration preserve the taint. Each operation that reads characters (a
comparison, a key lookup, a string method, a filter) is evaluated on the original text, and the
taint is transferred to its result. Where the offsets are unknown, all of the result is tainted.
"""

import functools
from collections.abc import Callable, Iterator
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from .taint import Taint

_Function = Callable[..., Any]

_REMOVE_TAINT_FILTER = "kpatch_remove_taint"
# These read the strings inside a list or dict. The others only select or join its items.
_CONTAINER_FILTERS = frozenset(
    {"tojson", "pprint", "urlencode", "sort", "dictsort", "min", "max", "format"}
)
_INJECTED_ARGUMENT_TYPES = (jinja2.Environment, nodes.EvalContext, Context)


@functools.lru_cache(maxsize=16)
def compile_templates(environment: Any, source: str, taint: Taint) -> tuple[Any, Any]:
    """Return the unchanged template, and the one for variables that have `taint`."""
    overlay = environment.overlay()  # a copy, which keeps transformers' sandbox and extensions
    overlay.call = functools.partial(_call_function, taint, environment.call)
    overlay.getitem = lambda value, key: environment.getitem(value, _find_key(taint, value, key))
    overlay.filters = {
        name: _wrap_filter(taint, function, reads_containers=name in _CONTAINER_FILTERS)
        for name, function in environment.filters.items()
    }
    overlay.filters[_REMOVE_TAINT_FILTER] = taint.remove_from
    overlay.filters["replace"] = functools.partial(_apply_replace_filter, taint)
    overlay.tests = {
        name: _wrap_comparison_test(taint, test)
        if name == "in" or test.__module__ == "_operator"
        else test
        for name, test in environment.tests.items()
    }
    tree = overlay.parse(source)
    for comparison in list(tree.find_all(nodes.Compare)):
        for operand in (comparison, *comparison.ops):
            operand.expr = nodes.Filter(operand.expr, _REMOVE_TAINT_FILTER, [], [], None, None)
    tree.set_lineno(1).set_environment(overlay)
    return environment.from_string(source), overlay.from_string(tree)


def _wrap_comparison_test(taint: Taint, test: _Function) -> _Function:
    return lambda *operands: test(*taint.remove_from(operands))


def _wrap_filter(taint: Taint, function: _Function, *, reads_containers: bool) -> _Function:
    @functools.wraps(function)
    def apply_filter(*args: Any, **kwargs: Any) -> Any:
        value = args[1] if isinstance(args[0], _INJECTED_ARGUMENT_TYPES) else args[0]
        if not (reads_containers or isinstance(value, str)):
            return function(*args, **kwargs)
        args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
        return _evaluate_on_original(taint, function, *args, **kwargs)

    return apply_filter


def _apply_replace_filter(taint: Taint, s: Any, old: Any, new: Any, count: Any = None) -> Any:
    """Jinja's `replace`, with its parameter names."""
    limit = -1 if count is None else count
    return _call_string_method(taint, "replace", str(s), str(old), str(new), limit)


def _call_function(
    taint: Taint, call: _Function, context: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The sandbox's `call`, which receives every call in a template."""
    if isinstance(function, BuiltinMethodType):
        receiver, name = function.__self__, function.__name__
        if isinstance(receiver, str) and not name.startswith("format"):  # the sandbox checks those
            # Jinja passes the variables of the enclosing loop or block to every call.
            options = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
            args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
            return _call_string_method(taint, name, receiver, *args, **options)
        if name == "get" and args:
            args = (_find_key(taint, receiver, args[0]), *args[1:])
    return call(context, function, *args, **kwargs)


def _find_key(taint: Taint, mapping: Any, key: Any) -> Any:
    """Return the variant of `key`, tainted or not, that `mapping` contains."""
    if not (isinstance(mapping, dict) and isinstance(key, str)) or key in mapping:
        return key
    return tainted if (tainted := taint.add_to(key)) in mapping else taint.remove_from(key)


def _call_string_method(taint: Taint, name: str, text: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of `text`. Each substring of the result keeps the taint of its range."""

    def call_method(receiver: str, /, *arguments: Any, **options: Any) -> Any:
        return getattr(receiver, name)(*arguments, **options)

    if name == "replace" and args[0]:
        old, new, *count = args
        return new.join(_call_string_method(taint, "split", text, old, *count, *kwargs.values()))
    original = taint.remove_from(text)
    result = call_method(original, *taint.remove_from(args), **taint.remove_from(kwargs))
    separator = args[0] if args else kwargs.get("sep")
    if name in ("split", "rsplit") and separator:
        return _slice_by_lengths(text, result, gap=len(separator))
    if name in ("partition", "rpartition"):
        return tuple(_slice_by_lengths(text, result, gap=0))
    if name in ("strip", "lstrip", "removeprefix"):
        start = original.find(result) if name == "strip" else len(text) - len(result)
        return text[start : start + len(result)]
    if name in ("rstrip", "removesuffix"):
        return text[: len(result)]
    return _evaluate_on_original(taint, call_method, text, *args, **kwargs)


def _slice_by_lengths(text: str, substrings: list[str], *, gap: int) -> list[str]:
    """Slice `text` to the lengths of `substrings`, skipping `gap` characters after each."""
    slices, start = [], 0
    for substring in substrings:
        slices.append(text[start : start + len(substring)])
        start += len(substring) + gap
    return slices


def _evaluate_on_original(taint: Taint, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Return what `function` gives for the original arguments, with taint where it may belong."""
    original_args, original_kwargs = taint.remove_from((args, kwargs))
    if (original_args, original_kwargs) == (args, kwargs):
        return function(*args, **kwargs)
    expected = function(*original_args, **original_kwargs)
    if isinstance(expected, int | float):
        return expected
    actual = function(*args, **kwargs)
    is_comparable = isinstance(actual, str | list | tuple | dict)
    return (
        taint.add_to(expected)
        if is_comparable and taint.remove_from(actual) != expected
        else actual
    )
