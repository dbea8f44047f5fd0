"""Apply a patch's hooks to a tree. Every hook is tried, so that one run reports all drift."""

from __future__ import annotations

import ast
import builtins
import json
import textwrap
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from kpatch.api.hooks.edits import DeferredEdit, Has, Prepend
from kpatch.api.hooks.hook import Hook, Shape
from kpatch.api.hooks.parameters import find_renamed_parameters, rename_parameters
from kpatch.api.hooks.runtime_installer import Runtime, get_import_path
from kpatch.api.hooks.symbol_lookup import Definition, resolve_definition
from kpatch.errors import Drift, Inapplicable
from kpatch.paths import STORE

if TYPE_CHECKING:
    from kpatch.api.nodes import Scope
    from kpatch.api.tree import Tree


def apply_hooks(tree: Tree, patch_id: str, hooks: Sequence[Hook], runtime: Runtime) -> None:
    """Apply each hook that matches, and install its run-time code.

    A hook that does not match causes drift, unless it is `backport` or `speed_only`.
    """
    skipped, drift_reasons = [], []
    for hook in hooks:
        module, _, alias = hook.runtime.partition(" as ")
        try:
            edits, errors = _match_hook(tree, hook, module, alias), []
        except Drift as drift:
            if hook.backport:
                continue
            edits, errors = [], [str(drift)]
        if module and (edits or errors):
            errors += runtime.find_mismatches(tree, module)
        if errors and hook.speed_only:
            skipped.append(hook.name)
            tree.warn(
                f"{patch_id} skips the hook {hook.name}, "
                f"which only improves performance: {errors[0]}"
            )
            continue
        drift_reasons += errors
        if edits and not errors:
            for apply_edit in edits:
                apply_edit()
            if module:
                runtime.install(tree, module)
            for path, why in hook.bypasses(tree).items() if hook.bypasses else ():
                tree.bypass(path, why=why)
    for reason in drift_reasons:
        tree.add_drift(reason)
    if skipped and not drift_reasons:
        note = f"skipped performance hooks: {', '.join(skipped)}"
        if len(skipped) == len(hooks):
            raise Inapplicable(note)
        tree.note(note)
        tree.add(f"{STORE}/skipped/{patch_id}.json", json.dumps(skipped) + "\n")


def _match_hook(tree: Tree, hook: Hook, module: str, alias: str) -> list[DeferredEdit]:
    """Return the edits of the first shape of `hook` that matches.

    If no shape matches, raise the Drift of the first shape whose definitions exist in this release.
    """
    lookup_errors, match_errors = [], []
    for shape in hook.shapes:
        predicate = partial(_matches_shape, tree, shape, alias)
        try:
            definition = resolve_definition(
                tree, shape.place, may_have_moved=not hook.backport, predicate=predicate
            )
            for edit in shape.edits:
                if isinstance(edit, Has) and edit.at:
                    resolve_definition(tree, edit.at, may_have_moved=False)
        except Drift as drift:
            lookup_errors.append(drift)
            continue
        try:
            edits = _prepare_edits(tree, shape, definition, alias)
        except Drift as drift:
            match_errors.append(drift)
            continue
        if edits and alias:
            package, _, module_name = get_import_path(module).rpartition(".")
            line = f"from {package} import {module_name} as {alias}"
            edits.append(partial(tree.module(definition.path).ensure_import, line))
        return edits
    raise (match_errors or lookup_errors)[0]


def _matches_shape(tree: Tree, shape: Shape, alias: str, definition: Definition) -> bool:
    try:
        _prepare_edits(tree, shape, definition, alias)
    except Drift:
        return False
    return True


def _prepare_edits(
    tree: Tree, shape: Shape, definition: Definition, alias: str
) -> list[DeferredEdit]:
    """Return the edits of `shape` without applying them. Raise Drift if one does not match."""
    edits = []
    bound_names = {alias, *dir(builtins)}
    renamed = find_renamed_parameters(definition, shape.takes)
    for edit in (rename_parameters(original, renamed) for original in shape.edits):
        if isinstance(edit, Has):
            target = (
                resolve_definition(tree, edit.at, may_have_moved=False) if edit.at else definition
            )
            if edit.pattern:
                edit.prepare_edit(_get_scope(tree, target))
            continue
        scope = tree.module(definition.path) if shape.in_file else _get_scope(tree, definition)
        edits.append(edit.prepare_edit(scope))
        if (
            isinstance(definition.node, ast.FunctionDef | ast.AsyncFunctionDef)
            and not shape.in_file
        ):
            new_code = ast.parse(textwrap.dedent(edit.code))
            visible_node = definition.node.args if isinstance(edit, Prepend) else definition.node
            bound_names |= _collect_names(visible_node) | _collect_names(new_code, ast.Store)
            bound_names |= _collect_names(definition.node) - _collect_names(
                definition.node, ast.Store
            )
            if missing := sorted(_collect_names(new_code) - bound_names):
                raise scope.drift(f"expected the name `{missing[0]}`, found none")
    return edits


def _get_scope(tree: Tree, definition: Definition) -> Scope[Any]:
    module = tree.module(definition.path)
    is_class = isinstance(definition.node, ast.ClassDef)
    return module.cls(definition.name) if is_class else module.function(definition.name)


@lru_cache(maxsize=256)
def _collect_names(
    code: ast.AST, context_type: type[ast.expr_context] = ast.expr_context
) -> frozenset[str]:
    nodes = list(ast.walk(code))
    names = {
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and isinstance(node.ctx, context_type)
    }
    return frozenset(names).union(node.arg for node in nodes if isinstance(node, ast.arg))
