"""Distinguish a patch module from a script that edits files, without executing the file."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_WRITING_METHODS = {
    "write_text",
    "write_bytes",
    "unlink",
    "rmtree",
    "copyfile",
    "copy2",
    "copytree",
}
_WRITING_FUNCTIONS = {
    *("os.system", "os.remove", "os.rename", "os.replace", "shutil.copy", "shutil.move"),
    *("subprocess.run", "subprocess.call", "subprocess.check_call", "fileinput.input"),
}


def detect_script(module: ast.Module) -> tuple[int, str] | None:
    """Return a line number and a reason if `module` must not run as a patch, or else None."""
    import_time_nodes = list(_iter_executed_nodes(module.body))
    functions = {node.name: node for node in import_time_nodes if isinstance(node, ast.FunctionDef)}
    if not any(map(_is_edit_binding, import_time_nodes)) or not _has_tree_parameter(
        functions.get("edit")
    ):
        return 1, "a patch module must define `edit(tree)` or `HOOKS`"
    for call in (node for node in import_time_nodes if isinstance(node, ast.Call)):
        if _is_writing_call(call, functions, set()):
            return call.lineno, "the module writes files or runs a command at import time"
    return None


def _iter_executed_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes that run with the block, except definition bodies and `__main__` blocks."""
    unvisited = list(nodes)[::-1]
    while unvisited:
        node = unvisited.pop()
        yield node
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            unvisited += node.orelse[::-1]
        elif not isinstance(node, _DEFINITIONS):
            unvisited += list(ast.iter_child_nodes(node))[::-1]


def _is_edit_binding(node: ast.AST) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in ("edit", "HOOKS", "*")
    if isinstance(node, ast.Name):
        return node.id in ("edit", "HOOKS") and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.FunctionDef) and node.name == "edit"


def _has_tree_parameter(edit: ast.FunctionDef | None) -> bool:
    """Return whether `edit` may accept one argument. Scripts often have an unrelated `edit`."""
    if edit is None or edit.decorator_list:
        return True
    positional = len(edit.args.posonlyargs) + len(edit.args.args)
    return positional - len(edit.args.defaults) <= 1 and bool(positional or edit.args.vararg)


def _is_writing_call(
    call: ast.Call, functions: dict[str, ast.FunctionDef], visited: set[str]
) -> bool:
    """Return whether `call` writes a file or runs a command, directly or through `functions`."""
    callee = ast.unparse(call.func)
    name = callee.rpartition(".")[2]
    if callee in functions and callee not in visited:
        visited.add(callee)
        body_nodes = _iter_executed_nodes(functions[callee].body)
        return any(
            isinstance(node, ast.Call) and _is_writing_call(node, functions, visited)
            for node in body_nodes
        )
    if name == "open":
        arguments = [
            *call.args[:2],
            *(argument.value for argument in call.keywords if argument.arg == "mode"),
        ]
        modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
        return any(
            isinstance(mode, str) and set(mode) <= set("rwaxbt+") and not set(mode) <= set("rbt")
            for mode in modes
        )
    return name in _WRITING_METHODS or callee in _WRITING_FUNCTIONS
