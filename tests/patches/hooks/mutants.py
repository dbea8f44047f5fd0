"""Mutations of a vLLM release, each of which renames one name that a hook depends on."""

import ast
import contextlib
import difflib
import importlib
import re
from collections import Counter
from typing import NamedTuple

from kpatch.api.hooks.declared import DECLARATIONS
from kpatch.api.hooks.interface_check import get_declared_members, get_named_parameters
from kpatch.api.hooks.symbol_lookup import (
    find_definition,
    find_member,
    get_member_names,
    iter_base_classes,
)
from kpatch.api.tree import History
from tests.support import replace_file

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


class ReleaseTree(NamedTuple):
    """The subset of the `Tree` interface that `find_definition` needs, for a release directory."""

    root: object

    def exists(self, path):
        return (self.root / "vllm" / path).is_file()

    def read(self, path):
        return (self.root / "vllm" / path).read_text()

    def history(self, path):
        return History((self.root / "vllm" / path).read_bytes(), authors=())


class Mutant(NamedTuple):
    name: str
    spans: frozenset
    """The (path, first line, last line) ranges in which the name is replaced."""

    def __str__(self):
        return f"`{self.name}` in " + ", ".join("{}:{}-{}".format(*span) for span in self.spans)

    @contextlib.contextmanager
    def apply_temporarily(self, root):
        release_tree = ReleaseTree(root)
        originals = {path: release_tree.read(path) for path, _, _ in self.spans}
        for path, first_line, last_line in self.spans:
            lines = release_tree.read(path).split("\n")
            name_pattern = re.compile(rf"\b{self.name}\b")
            lines[first_line - 1 : last_line] = [
                name_pattern.sub("renamed", line) for line in lines[first_line - 1 : last_line]
            ]
            replace_file(root / "vllm" / path, "\n".join(lines))
        try:
            yield
        finally:
            for path, text in originals.items():
                replace_file(root / "vllm" / path, text)


def create_node_mutant(node, path, name):
    return Mutant(name, frozenset({(path, node.lineno, node.end_lineno)}))


def create_attribute_mutant(release_tree, qualified_name, name):
    """Return a mutant that renames member `name` in the class `qualified_name` and its bases.

    Return None if vLLM does not define the member.
    """
    owner = find_definition(release_tree, qualified_name)
    spans = frozenset(iter_defining_spans(release_tree, owner, name) if owner else ())
    return Mutant(name, spans) if spans and not name.startswith("__") else None


def iter_defining_spans(release_tree, owner, name):
    if name in get_member_names(owner):
        yield owner.path, owner.node.lineno, owner.node.end_lineno
    for base in iter_base_classes(release_tree, owner):
        yield from iter_defining_spans(release_tree, base, name)


def iter_declaration_mutants(release_tree, surface, qualified_names):
    """Yield a mutant for each class, function, member and parameter that `surface` declares.

    Declarations that do not apply to this release are skipped.
    """
    for declaration in DECLARATIONS[importlib.import_module(f"kpatch.patches.{surface}").__name__]:
        stub = declaration.stub
        if (qualified_name := qualified_names[stub.__name__]) is None:
            continue
        owner = find_definition(release_tree, qualified_name)
        yield create_node_mutant(owner.node, owner.path, owner.name)
        if not isinstance(stub, type):
            yield from (
                create_node_mutant(owner.node, owner.path, parameter)
                for parameter in get_named_parameters(stub)
            )
            continue
        for name, method in get_declared_members(stub).items():
            yield create_attribute_mutant(release_tree, qualified_name, name)
            member = find_member(release_tree, owner, name)
            for parameter in get_named_parameters(method) if method else ():
                is_field = member is None
                yield (
                    create_attribute_mutant(release_tree, qualified_name, parameter)
                    if is_field
                    else create_node_mutant(member.node, member.path, parameter)
                )


def iter_edit_mutants(path, original_source, patched_source, annotated_parameters):
    """Yield a mutant for each local, parameter and `self` attribute that the added lines use.

    `annotated_parameters` are excluded, because test_next_releases.py renames them and checks the
    server's responses.
    """
    old_lines, new_lines = original_source.splitlines(), patched_source.splitlines()
    tree, patched_tree = ast.parse(original_source), ast.parse(patched_source)
    scopes = [node for node in ast.walk(tree) if isinstance(node, (ast.ClassDef, *FUNCTION_NODES))]
    old_uses, new_uses = list_name_uses(tree), list_name_uses(patched_tree)
    opcodes = difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        enclosing_scopes = [node for node in scopes if node.lineno <= old_start <= node.end_lineno]
        function = next(
            (node for node in enclosing_scopes if isinstance(node, FUNCTION_NODES)), None
        )
        if tag == "equal" or function is None:
            continue
        added_names = Counter(name for line, name in new_uses if new_start < line <= new_end)
        added_names -= Counter(name for line, name in old_uses if old_start < line <= old_end)
        for name in (
            added_names.keys() & get_local_names(function) - annotated_parameters[function.name]
        ):
            yield create_node_mutant(function, path, name)
        for name in added_names.keys() & {
            name for _, name in list_name_uses(enclosing_scopes[0]) if "." in name
        }:
            yield create_node_mutant(enclosing_scopes[0], path, name.removeprefix("self."))


def get_local_names(function):
    nodes = list(ast.walk(function))
    assigned_names = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    return assigned_names | {node.arg for node in nodes if isinstance(node, ast.arg)}


def list_name_uses(scope):
    """Return (line number, name) for each variable and each `self.name` in `scope`."""
    return [
        (node.lineno, ast.unparse(node))
        for node in ast.walk(scope)
        if isinstance(node, ast.Name)
        or (isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self")
    ]
