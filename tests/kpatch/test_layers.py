"""Tests for the layers of the engine: imports, printing and writes. See docs/architecture.md."""

import ast
import graphlib

import pytest

from kpatch.paths import ENGINE, list_files

pytestmark = pytest.mark.quick
LAYERS = [
    {"env_flags", "errors", "fingerprint", "paths", "result"},
    {"environment"},
    {"api"},
    {"native"},
    {"diffs"},
    {"discovery"},
    {"store"},
    {"planning"},
    {"checks"},
    {"operations"},
    {"cli", "testing"},
    {"__init__", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = {
    name.removesuffix(".py").replace("/", "."): ast.parse((ENGINE / name).read_bytes())
    for name in list_files(ENGINE, excluded=("patches", "kernels", "native/target"))
    if name.endswith(".py")
}
WRITE_FUNCTIONS = {
    *("write_bytes", "write_text", "unlink", "rmdir", "mkdir", "touch", "rename", "chmod"),
    *("symlink_to", "hardlink_to", "extractall", "rmtree", "copytree", "copyfile", "copy2"),
    *("os.replace", "os.remove", "os.chown", "os.makedirs", "os.link", "os.truncate"),
    *("shutil.copy", "shutil.move"),
}
# The modules other than the writer that write files, and their destinations outside the install.
OTHER_WRITING_MODULES = {
    "environment.wheels": "the cache",
    "native.sources": "the cache",
    "store.snapshot": "its directory, next to the packages",
    "operations.atomic_files": "the user's patch directories",
    "operations.rebase.saved_state": "the user's patch directories",
    "operations.rebase.conflicts": "the user's patch directories",
    "native.cache": "the cache",
    "planning.plan_cache": "the cache",
    "native.compile_commands": "a temporary directory",
    "native.configure": "a temporary directory",
    "native.linker": "a temporary directory",
    "native.objects": "a temporary directory",
    "native.torch_stub": "a temporary directory",
    "diffs.merge": "a temporary directory",
    "operations.replay.run": "a temporary directory",
    "checks.subprocess_runner": "a temporary directory",
    "checks.subprocess_main": "a temporary directory",
    "cli.shared.junit": "the report that the user named",
    "testing": "the directory that a test named",
}
# These run in the target's interpreter, and print their results.
TARGET_SCRIPTS = {"checks.subprocess_main", "native.torch_probe"}


def get_imports(module):
    """Return the names that `module` imports, including local and type-checking imports."""
    names = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return names


def get_engine_imports(module):
    module_names = {
        name.removeprefix("kpatch.") for name in get_imports(module) if name[:7] == "kpatch."
    }
    return module_names.intersection(SOURCES)


def find_calls(module):
    return [node for node in ast.walk(SOURCES[module]) if isinstance(node, ast.Call)]


def is_write_call(call):
    callee = ast.unparse(call.func)
    name = callee.rpartition(".")[2]
    if name == "open":
        modes = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        mode_strings = [mode.value for mode in modes if isinstance(mode, ast.Constant)]
        return any(
            mode_string in ("w", "wb", "a", "ab", "x", "xb", "r+", "r+b")
            for mode_string in mode_strings
        )
    return callee in WRITE_FUNCTIONS or name in WRITE_FUNCTIONS


@pytest.mark.parametrize("module", SOURCES)
def test_imports_no_higher_layer(module):
    rank = RANK[module.partition(".")[0]]
    assert [
        name for name in get_engine_imports(module) if RANK[name.partition(".")[0]] > rank
    ] == []
    assert not any(
        name.startswith(("kpatch.patches", "vllm", "torch")) for name in get_imports(module)
    )


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: get_engine_imports(module) for module in SOURCES})
    assert set(order.static_order()) == set(SOURCES)


def test_only_cli_prints():
    printers = ("print", "sys.stdout.write", "sys.stderr.write")
    printing = {
        module
        for module in SOURCES
        if "click" in get_imports(module)
        or any(ast.unparse(call.func) in printers for call in find_calls(module))
    }
    assert {module for module in printing if not module.startswith("cli.")} == TARGET_SCRIPTS


def test_only_terminal_module_prints():
    printers = ("print", "click.echo", "click.secho", "sys.stdout.write", "sys.stderr.write")
    for module in SOURCES.keys() - {"cli.shared.terminal", *TARGET_SCRIPTS}:
        assert not any(ast.unparse(call.func) in printers for call in find_calls(module)), module


def test_only_writer_modifies_install():
    writing = {module for module in SOURCES if any(map(is_write_call, find_calls(module)))}
    assert writing == {"store.writer", *OTHER_WRITING_MODULES}


def test_only_operations_import_writer():
    users = {module for module in SOURCES if "store.writer" in get_engine_imports(module)}
    assert {module.partition(".")[0] for module in users} <= {"operations", "store"}
