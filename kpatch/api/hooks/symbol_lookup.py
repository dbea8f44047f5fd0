"""Look up classes and functions in vLLM's source, in their expected module or else by name."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kpatch.api.file_content import decode_text
from kpatch.errors import Drift, format_truncated_list

if TYPE_CHECKING:
    from kpatch.api.nodes import Module
    from kpatch.api.tree import Tree

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")
_decode_text_cached = lru_cache(maxsize=256)(decode_text)


class Definition(NamedTuple):
    """The syntax node that binds a name, and the file that contains it."""

    path: str
    name: str
    """The defined name. For a class member, it is `Class.member`."""
    node: ast.AST

    @property
    def module(self) -> str:
        return self.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @property
    def qualified_name(self) -> str:
        return f"{self.module}:{self.name}"

    def __str__(self) -> str:
        return f"vllm/{self.path}, in {self.name}"


_Predicate = Callable[[Definition], bool]


class DefinitionNotFoundError(Drift):
    """No file in the tree defines the requested name."""


def module_of(tree: Tree, place: str) -> Module:
    """Return the editable module that defines `place` (`module:Name`), even if it has moved."""
    return tree.module(resolve_definition(tree, place).path)


def find_module_of(tree: Tree, place: str) -> Module | None:
    """Return `module_of(tree, place)`, or None if no file defines the name."""
    try:
        return module_of(tree, place)
    except DefinitionNotFoundError:
        return None


def resolve_definition(
    tree: Tree,
    qualified_name: str,
    *,
    may_have_moved: bool = True,
    predicate: _Predicate = lambda _: True,
) -> Definition:
    """Return the definition of `module:Name` or `module:Class.member`, or raise Drift."""
    module, colon, name = qualified_name.partition(":")
    if not (colon and name):
        raise ValueError(
            f"{qualified_name!r} is not a qualified name: write `module:Name` or "
            "`module:Class.method`"
        )
    name, _, member = name.partition(".")

    def find_target(owner: Definition) -> Definition | None:
        return find_member(tree, owner, member) if member else owner

    def matches_owner(owner: Definition) -> bool:
        return (definition := find_target(owner)) is not None and predicate(definition)

    owner = locate_definition(
        tree, [f"{module}:{name}"], may_have_moved=may_have_moved, predicate=matches_owner
    )
    if definition := find_target(owner):
        return definition
    raise Drift(f"{owner}: expected `{member}`, found none")


def locate_definition(
    tree: Tree, qualified_names: Sequence[str], *, may_have_moved: bool, predicate: _Predicate
) -> Definition:
    """Return the definition at one of `qualified_names`, or search the tree for its name.

    The search runs only if `may_have_moved`. If several files define the name, exactly one
    definition must satisfy `predicate`.
    """
    candidates = list(
        filter(None, (find_definition(tree, qualified_name) for qualified_name in qualified_names))
    )
    if candidates:
        return next(filter(predicate, candidates[:-1]), candidates[-1])
    module, _, name = qualified_names[0].partition(":")
    for path in tree.paths_defining(name) if may_have_moved else ():
        if isinstance(
            node := _get_top_level_names(path, read_source(tree, path)).get(name), ast.AST
        ):
            candidates.append(Definition(path, name, node))
    matches = candidates if len(candidates) < 2 else list(filter(predicate, candidates))
    if len(matches) == 1:
        return matches[0]
    expected_path = find_module_path(tree, module)
    expectation = f"expected `{name}` in vllm/{expected_path or module.replace('.', '/') + '.py'}"
    if not candidates:
        defined_names = (
            _get_top_level_names(expected_path, read_source(tree, expected_path))
            if expected_path and may_have_moved
            else {}
        )
        hint = "".join(
            f"; closest match: `{candidate}`"
            for candidate in get_close_matches(name, defined_names, 1)
        )
        raise DefinitionNotFoundError(f"{expectation}, found none{hint}")
    paths = format_truncated_list(f"vllm/{candidate.path}" for candidate in matches or candidates)
    raise Drift(f"{expectation} or in one other file, found {len(matches or candidates)}: {paths}")


def find_definition(tree: Tree, qualified_name: str, max_imports: int = 8) -> Definition | None:
    """Look up `module:Name` in that module only, following imports within vLLM."""
    module, _, name = qualified_name.partition(":")
    path = find_module_path(tree, module)
    if path is None or not max_imports or name not in (text := read_source(tree, path)):
        return None
    binding = _get_top_level_names(path, text).get(name)
    if isinstance(binding, str):
        return find_definition(tree, binding, max_imports - 1)
    return Definition(path, name, binding) if binding else None


def find_member(tree: Tree, owner: Definition, name: str) -> Definition | None:
    """Find a method, a field, or an attribute assigned to `self`, in `owner` or its bases."""
    if not isinstance(owner.node, ast.ClassDef):
        return None
    if node := _get_members(owner.node).get(name):
        return Definition(owner.path, f"{owner.name}.{name}", node)
    for base in iter_base_classes(tree, owner):
        if inherited := find_member(tree, base, name):
            # An annotation without a value in a base class does not create the attribute. If this
            # class has a constructor, that constructor must assign it.
            is_annotation_only = (
                isinstance(inherited.node, ast.AnnAssign) and not inherited.node.value
            )
            return (
                None if is_annotation_only and "__init__" in _get_members(owner.node) else inherited
            )
    return None


def iter_base_classes(tree: Tree, owner: Definition) -> Iterator[Definition]:
    for base in owner.node.bases if isinstance(owner.node, ast.ClassDef) else ():
        base = base.value if isinstance(base, ast.Subscript) else base
        definition = isinstance(base, ast.Name) and find_definition(
            tree, f"{owner.module}:{base.id}"
        )
        if definition and definition != owner:
            yield definition


def get_member_names(owner: Definition) -> Iterable[str]:
    """Return the member names of the class `owner`, without inherited members."""
    return _get_members(owner.node) if isinstance(owner.node, ast.ClassDef) else ()


def get_required_fields(tree: Tree, owner: Definition) -> list[str]:
    """Return the annotated fields without a default, in the class `owner` and its bases."""
    members = _get_members(owner.node) if isinstance(owner.node, ast.ClassDef) else {}
    inherited = (
        name for base in iter_base_classes(tree, owner) for name in get_required_fields(tree, base)
    )
    without_default = (
        name for name, node in members.items() if isinstance(node, ast.AnnAssign) and not node.value
    )
    return [*(name for name in inherited if name not in members), *without_default]


def find_module_path(tree: Tree, module: str) -> str | None:
    stem = module.replace(".", "/")
    paths = (f"{stem}.py", f"{stem}/__init__.py") if stem else ("__init__.py",)
    return next(filter(tree.exists, paths), None)


def read_source(tree: Tree, path: str) -> str:
    """Return the text of `path` without built-in hooks, to avoid parsing it after each hook."""
    original, authors = tree.history(path)
    if original is None or not all(is_built_in for _, is_built_in in authors):
        return tree.read(path)
    return _decode_text_cached(original, f"vllm/{path}")


@lru_cache(maxsize=256)
def _get_top_level_names(path: str, text: str) -> dict[str, ast.AST | str]:
    """Map each top-level name to its node, or to `module:Name` if it is imported from vLLM."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Drift(f"vllm/{path} does not parse ({error}); restore it or reinstall vLLM") from None
    names: dict[str, ast.AST | str] = {}
    for statement in _iter_statements(module):
        if isinstance(statement, ast.ImportFrom):
            package = ["vllm", *path.split("/")][: -statement.level] if statement.level else []
            top_package, *origin = [
                *package,
                *filter(None, (statement.module or "").split(".")),
            ] or [""]
            for alias in statement.names:
                qualified_name = f"{'.'.join(origin)}:{alias.name}"
                names[alias.asname or alias.name] = (
                    qualified_name if top_package == "vllm" else statement
                )
        else:
            names.update(dict.fromkeys(_get_bound_names(statement), statement))
    return names


@lru_cache(maxsize=256)
def _get_members(owner: ast.ClassDef) -> dict[str, ast.AST]:
    members: dict[str, ast.AST] = {}
    for statement in _iter_statements(owner):
        members.update(dict.fromkeys(_get_bound_names(statement), statement))
        if isinstance(statement, FunctionNode):
            for method_statement in _iter_statements(statement):
                for target in _get_assignment_targets(method_statement):
                    if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                        members.setdefault(target.attr, method_statement)
    return members


def _iter_statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements of `scope`, including nested blocks but not nested scopes."""
    for block, statements in ast.iter_fields(scope):
        for statement in statements if block in _BLOCK_FIELDS else ():
            yield statement
            if not isinstance(statement, FunctionNode | ast.ClassDef):
                yield from _iter_statements(statement)


def _get_bound_names(statement: ast.AST) -> list[str]:
    if isinstance(statement, FunctionNode | ast.ClassDef):
        return [statement.name]
    return [
        target.id for target in _get_assignment_targets(statement) if isinstance(target, ast.Name)
    ]


def _get_assignment_targets(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [
        item
        for target in targets
        for item in (target.elts if isinstance(target, ast.Tuple) else [target])
    ]
