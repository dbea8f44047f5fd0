"""The import rules of the Kimi run-time code."""

import ast
import importlib.util

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.quick

RUNTIME = REPOSITORY / "patches/kimi/runtime"
# From the top down. A directory or module may import only itself and later layers.
LAYERS = [
    {"activity", "backports", "serving"},
    {"grammar", "incidents"},
    {"prompt"},
    {"tokenizer"},
    {"request_context"},
    {"server_config"},
    {"parsing"},
    {"surface"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def iter_imports():
    """Yield the path parts of each module, and those of each name that it imports."""
    for path in sorted(RUNTIME.rglob("*.py")):
        module = path.relative_to(RUNTIME.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                relative_name = "." * node.level + (node.module or "")
                prefix = importlib.util.resolve_name(relative_name, ".".join(module[:-1])) + "."
            elif isinstance(node, ast.Import):
                prefix = ""
            else:
                continue
            for alias in node.names:
                yield module, tuple((prefix + alias.name).split("."))


def find_imports(predicate):
    return [
        f"{'.'.join(module)} imports {'.'.join(target)}"
        for module, target in iter_imports()
        if predicate(module, target)
    ]


def test_every_module_has_layer():
    names = {path.relative_to(RUNTIME).parts[0] for path in RUNTIME.rglob("*.py")}
    assert {name.removesuffix(".py") for name in names} == {*DEPTHS, "__init__"}


def test_imports_only_lower_layers():
    def is_violation(module, target):
        is_other_directory = target[0] == "runtime" and target[1] != module[1]
        return is_other_directory and DEPTHS[target[1]] <= DEPTHS[module[1]]

    assert find_imports(is_violation) == []


def test_formats_are_private_to_parsing():
    def is_format(target):
        return target[:3] in (("runtime", "parsing", "k2"), ("runtime", "parsing", "k3"))

    importers = {module[1] for module, target in iter_imports() if is_format(target)}
    assert importers == {"parsing", "server_config"}


def test_parsing_is_independent_of_vllm():
    def is_violation(module, target):
        is_vllm = target[0] in ("vllm", "kpatch") or target[:2] == ("runtime", "surface")
        return module[1] == "parsing" and is_vllm

    assert find_imports(is_violation) == []
