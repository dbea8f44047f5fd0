"""Refactorings that turn the newest release into a synthetic one with the same behavior."""

import ast
import json
import re
import subprocess
from collections import defaultdict

from kpatch.discovery.catalog import Catalog
from kpatch.paths import PATCHES
from tests.support import replace_file

_SYMBOL_LOOKUP = re.compile(
    r'(?:import_definition|import_defining_module|module_of)\(\s*"([\w.]+):\w+"'
)


def list_required_modules(root):
    """Return the modules that are edited in `root`, named by surfaces, or looked up by checks."""
    store = root / "vllm/_kpatch"
    paths = json.loads((store / "record.json").read_text())["files"]
    edited_modules = (
        re.sub(r"^vllm/|(/__init__)?\.py$", "", path) for path in paths if "_kpatch" not in path
    )
    surfaces = (
        json.loads(path.read_text()) for path in store.rglob("*.json") if "surface" in str(path)
    )
    qualified_names = (name for surface in surfaces for name in surface.values() if name)
    imported_modules = (
        module
        for path in PATCHES.rglob("*.py")
        for module in _SYMBOL_LOOKUP.findall(path.read_text())
    )
    declared_modules = (name.partition(":")[0] for name in qualified_names)
    return sorted(
        {*(path.replace("/", ".") for path in edited_modules), *declared_modules, *imported_modules}
    )


def get_module_path(root, module):
    stem = root / "vllm" / module.replace(".", "/")
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def move_module(root, module):
    """Rename `module`, and return its old and new paths.

    For a package, the code of `__init__.py` moves to a submodule that the package re-exports.
    """
    old = get_module_path(root, module)
    is_package = old.name == "__init__.py"
    new = old.with_name("moved.py" if is_package else f"{old.stem}_moved.py")
    old.rename(new)
    if is_package:
        old.write_text("from .moved import *\n")
    return old, new


def move_modules_and_update_imports(root, modules):
    non_packages = {
        f"vllm.{module}"
        for module in modules
        if get_module_path(root, module).name != "__init__.py"
    }
    for module in modules:
        move_module(root, module)
    if not non_packages:
        return
    # Match complete names only. Packages are excluded, because their submodules keep their names.
    dotted_pattern = re.compile(rf"\b({'|'.join(map(re.escape, non_packages))})\b")
    lazy_import_pattern = re.compile(
        rf'"({"|".join(re.escape(name[4:]) for name in non_packages)}):'
    )
    stems = "|".join({name.rpartition(".")[2] for name in non_packages})
    for path in find_files_matching(root, rf"\b({stems})\b"):
        original_text = path.read_text()
        text = lazy_import_pattern.sub(
            r'"\1_moved:', dotted_pattern.sub(r"\1_moved", original_text)
        )
        package = ".".join(path.relative_to(root).parts[:-1])
        text = _rewrite_from_imports(text, package, non_packages)
        if path.name.startswith("registry"):  # A registry names modules in strings.
            for stem in (name.removeprefix(f"{package}.") for name in non_packages):
                text = text.replace(f'("{stem}", "', f'("{stem}_moved", "')
        if text != original_text:
            replace_file(path, text)


def _rewrite_from_imports(text, package, moved_modules):
    """Update `from package import module` and relative imports in `text` for `moved_modules`."""

    def rewrite_import(match):
        indent, dots, name, members = match.groups()
        base = package.rsplit(".", len(dots) - 1)[0] if dots else ""
        origin = ".".join(filter(None, (base, name)))
        if dots and origin in moved_modules:
            return f"{indent}from {origin}_moved import {members}"
        if not any(f"{origin}.{word}" in moved_modules for word in re.findall(r"\w+", members)):
            return match[0]
        (statement,) = ast.parse(match[0].strip()).body
        for alias in statement.names:
            if f"{origin}.{alias.name}" in moved_modules:
                alias.name, alias.asname = f"{alias.name}_moved", alias.asname or alias.name
        return indent + ast.unparse(statement)

    return re.sub(r"(?m)^( *)from (\.*)([\w.]*) import (\([^)]*\)|.*)", rewrite_import, text)


def find_files_matching(root, pattern):
    command = ["grep", "-rlE", "--include=*.py", pattern, root / "vllm"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return [root / line for line in output.splitlines()]


def replace_pattern(root, path, old, new):
    """Replace the regular expression `old`, which must match, with `new` in the file `path`."""
    file = root / "vllm" / path
    text, count = re.subn(old, new, file.read_text())
    assert count, f"{old} is not in {path}"
    replace_file(file, text)


def rename_everywhere(root, *names):
    pattern = rf"\b({'|'.join(names)})\b"
    for path in find_files_matching(root, pattern):
        replace_file(path, re.sub(pattern, r"\1_renamed", path.read_text()))


def rename_settings(root):
    """Rename every setting that a handler or the renderer stores, in all of their uses."""
    names = (
        "parser_cls|parser|enable_auto_tools|enable_log_outputs|enable_log_deltas|engine_client|"
        "exclude_tools_when_tool_choice_none|enable_force_include_usage|use_harmony|response_role"
    )
    handler = r"(self|self\.online_renderer|online_renderer)"
    for path in find_files_matching(root, r"class \w*(Serving|OnlineRenderer)"):
        replace_file(path, re.sub(rf"\b{handler}\.({names})\b", r"\1.renamed_\2", path.read_text()))


def get_annotated_parameters():
    """Return, by function name, the parameters that hooks can find by their annotations."""
    catalog, parameters_by_function = Catalog(), defaultdict(set)
    hooks = (hook for patch in map(catalog.load_patch, catalog.sources) for hook in patch.hooks)
    for shape in (shape for hook in hooks for shape in hook.shapes):
        for parameter in (parameter for parameter in shape.takes if ":" in parameter):
            parameters_by_function[re.split("[.:]", shape.place)[-1]].add(
                parameter.partition(":")[0]
            )
    return parameters_by_function


def change_parameters(root, parameters_by_function):
    """Rename the listed parameters of each function, add a new one, and update the callers."""
    for path in find_files_matching(root, rf"\b({'|'.join(parameters_by_function)})\("):
        module = ast.parse(path.read_text())
        for node in ast.walk(module):
            if (
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                and node.name in parameters_by_function
            ):
                parameter_names = {
                    child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)
                }
                for child in ast.walk(node):
                    key = {ast.arg: "arg", ast.Name: "id"}.get(type(child))
                    if (
                        key
                        and getattr(child, key)
                        in parameter_names & parameters_by_function[node.name]
                    ):
                        setattr(child, key, f"the_{getattr(child, key)}")
                node.args.kwonlyargs.append(ast.arg("new_parameter"))
                node.args.kw_defaults.append(ast.Constant(None))
            elif isinstance(node, ast.Call) and (
                names := parameters_by_function.get(_get_callee_name(node))
            ):
                for keyword in node.keywords:
                    keyword.arg = f"the_{keyword.arg}" if keyword.arg in names else keyword.arg
                node.keywords.append(ast.keyword("new_parameter", ast.Constant(None)))
        replace_file(path, ast.unparse(module))


def _get_callee_name(call):
    return ast.unparse(call.func).rpartition(".")[2]


def move_methods_to_base(root, path, class_name, *methods):
    """Move `methods` from the class `class_name` into a new base class."""
    file = root / "vllm" / path
    lines = file.read_text().splitlines(keepends=True)
    (node,) = (
        child
        for child in ast.parse("".join(lines)).body
        if getattr(child, "name", "") == class_name
    )
    method_lines = []
    for method in reversed([child for child in node.body if getattr(child, "name", "") in methods]):
        start = min(child.lineno for child in (method, *method.decorator_list)) - 1
        method_lines[:0] = lines[start : method.end_lineno]
        del lines[start : method.end_lineno]
    bases = ", ".join([f"{class_name}Base", *map(ast.unparse, node.bases)])
    lines[node.lineno - 1] = (
        f"class {class_name}Base:\n{''.join(method_lines)}\nclass {class_name}({bases}):\n"
    )
    replace_file(file, "".join(lines))


def move_module_with_shim(root, module):
    """Rename `module`, and re-export its contents under the old name."""
    old, new = move_module(root, module)
    old.write_text(f"from .{new.stem} import *\n")


def rename_package(root, old, new):
    (root / old.replace(".", "/")).rename(root / new.replace(".", "/"))
    for path in find_files_matching(root, re.escape(old)):
        replace_file(path, re.sub(rf"{re.escape(old)}\b", new, path.read_text()))
