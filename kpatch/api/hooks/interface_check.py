"""Check the stubs of a surface against vLLM's source."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kpatch.api.hooks.declared import Declaration, get_declaration
from kpatch.api.hooks.symbol_lookup import (
    Definition,
    FunctionNode,
    find_member,
    get_member_names,
    get_required_fields,
    locate_definition,
)
from kpatch.errors import Drift

if TYPE_CHECKING:
    from kpatch.api.tree import Tree


class ResolvedSurface(NamedTuple):
    qualified_names: dict[str, str | None]
    """Maps each stub's name to its definition in vLLM, or to None if this release lacks it."""
    mismatches: list[str]


def resolve_surface(tree: Tree, declarations: Sequence[Declaration]) -> ResolvedSurface:
    """Locate the definition of each declaration, and collect the mismatches that are drift."""
    resolved = ResolvedSurface({}, [])
    for declaration in declarations:
        qualified_name, mismatches = _resolve_declaration(tree, declaration)
        if (
            callable(version_marker := declaration.former)
            and _resolve_declaration(tree, get_declaration(version_marker))[1]
        ):
            qualified_name = None
        resolved.qualified_names[declaration.stub.__name__] = qualified_name
        if mismatches and not declaration.former:
            exemption_marker = declaration.unless
            if (
                exemption_marker is None
                or _resolve_declaration(tree, get_declaration(exemption_marker))[1]
            ):
                resolved.mismatches.extend(mismatches)
    return resolved


def get_declared_members(stub: type) -> dict[str, Callable[..., object] | None]:
    """Return the members declared in the Protocol `stub`. An attribute maps to None."""
    members: dict[str, Callable[..., object] | None]
    members = dict.fromkeys(inspect.get_annotations(stub))
    for name, value in vars(stub).items():
        if name.startswith("__annotate"):  # Python 3.14 keeps a class's annotations in a function.
            continue
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(value, property):
            members[name] = None
        elif inspect.isfunction(function) and function.__module__ == stub.__module__:
            members[name] = function
    return members


def get_named_parameters(function: Callable[..., object]) -> list[str]:
    """Return the names that `function` accepts as keywords, except `self` and `cls`."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [parameter.name for parameter in _get_parameters(function) if parameter.kind in kinds]


def _get_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("self", "cls")]


def _resolve_declaration(tree: Tree, declaration: Declaration) -> tuple[str | None, list[str]]:
    def list_mismatches(definition: Definition) -> list[str]:
        return list(_find_mismatches(tree, declaration.stub, definition))

    try:
        definition = locate_definition(
            tree,
            declaration.qualified_names,
            may_have_moved=not declaration.former,
            predicate=lambda definition: not list_mismatches(definition),
        )
    except Drift as drift:
        return None, [str(drift)]
    mismatches = list_mismatches(definition)
    return None if mismatches else definition.qualified_name, mismatches


def _find_mismatches(
    tree: Tree, stub: Callable[..., object], definition: Definition
) -> Iterator[str]:
    if not isinstance(stub, type):
        yield from _find_signature_mismatches(definition, stub)
        return
    for name, method in get_declared_members(stub).items():
        member = find_member(tree, definition, name)
        if member and method:
            yield from _find_signature_mismatches(member, method)
        elif name == "__init__" and method:
            yield from _find_constructor_mismatches(tree, definition, get_named_parameters(method))
        elif not member:
            yield _describe_missing_member(definition, name)


def _describe_missing_member(owner: Definition, name: str) -> str:
    nearest = difflib.get_close_matches(name, list(get_member_names(owner)), n=1)
    hint = "".join(f"; closest match: `{candidate}`" for candidate in nearest)
    return f"{owner}: expected `self.{name}`, found none{hint}"


def _find_constructor_mismatches(
    tree: Tree, model: Definition, field_names: list[str]
) -> Iterator[str]:
    """Yield the reasons why a dataclass or pydantic model cannot be built from `field_names`."""
    yield from (
        _describe_missing_member(model, name)
        for name in field_names
        if not find_member(tree, model, name)
    )
    for name in get_required_fields(tree, model):
        if name not in field_names:
            yield f"{model}: expected the field `{name}` to be optional, found that it is required"


def _find_signature_mismatches(
    definition: Definition, stub: Callable[..., object]
) -> Iterator[str]:
    """Yield the reason why `definition` cannot be called with the parameters of `stub`.

    If `stub` has `*args` or `**kwargs`, the run-time code only forwards a call that vLLM made, so
    `definition` may require other parameters.
    """
    if not isinstance(definition.node, FunctionNode):
        yield f"{definition}: expected a function, found another kind of definition"
        return
    vllm_args, stub_parameters = definition.node.args, _get_parameters(stub)
    positional = [parameter.arg for parameter in (*vllm_args.posonlyargs, *vllm_args.args)]
    required = positional[: len(positional) - len(vllm_args.defaults)]
    required += [
        arg.arg
        for arg, default in zip(vllm_args.kwonlyargs, vllm_args.kw_defaults, strict=True)
        if not default
    ]
    has_receiver = positional[:1] in (["self"], ["cls"])
    positional, required = positional[has_receiver:], required[has_receiver:]
    names = [*positional, *(parameter.arg for parameter in vllm_args.kwonlyargs)]
    signature = f"found ({', '.join(names)})"

    by_name = get_named_parameters(stub)
    for name in by_name:
        if name not in names:
            yield f"{definition}: expected the parameter `{name}`, {signature}"
            return
    by_position = [
        parameter.name
        for parameter in stub_parameters
        if parameter.kind is parameter.POSITIONAL_ONLY
    ]
    for index, name in enumerate(by_position):
        if name in names and name not in positional[index : index + 1]:
            yield f"{definition}: expected `{name}` as parameter {index + 1}, {signature}"
            return
    count = len(by_position)
    is_forwarding = any(
        parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in stub_parameters
    )
    missing = [name for name in required if name not in (*positional[:count], *by_name)]
    if count > len(positional) and not vllm_args.vararg:
        yield f"{definition}: expected {count} positional parameters, {signature}"
    elif missing and not is_forwarding:
        yield f"{definition}: expected to call it without `{missing[0]}`, {signature}"
