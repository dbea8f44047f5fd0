"""Run checks in vLLM's interpreter, and print the vLLM attributes that kpatch's code accesses.

This finds the actual dependencies of the code, whether or not a surface declares them.
"""

import ast
import builtins
import importlib
import json
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "harness"))

import bootstrap  # noqa: F401

ACCESSED_ATTRIBUTES = set()


def record_access(value, name):
    ACCESSED_ATTRIBUTES.add((value if isinstance(value, type) else type(value), name))
    return value


class AccessInstrumenter(ast.NodeTransformer):
    def visit_Attribute(self, node):
        arguments = [self.visit(node.value), ast.Constant(node.attr)]
        node.value = ast.Call(ast.Name("__record_access__", ast.Load()), arguments, [])
        return node

    def visit_match_case(self, node):
        node.body = list(map(self.visit, node.body))
        return node


def get_code(loader, name, original_get_code=SourceFileLoader.get_code):
    if not name.startswith("vllm._kpatch"):
        return original_get_code(loader, name)
    instrumented_tree = AccessInstrumenter().visit(ast.parse(loader.get_data(loader.path)))
    return compile(
        ast.fix_missing_locations(instrumented_tree), loader.path, "exec", dont_inherit=True
    )


def get_vllm_class_name(cls):
    """Return `module:name` of the first class in the MRO of `cls` that vLLM defines, or None."""
    for base in cls.__mro__:
        is_vllm_class = base.__module__.startswith("vllm.") and "_kpatch" not in base.__module__
        if is_vllm_class and "<locals>" not in base.__qualname__:
            return f"{base.__module__.removeprefix('vllm.')}:{base.__qualname__}"
    return None


if __name__ == "__main__":
    builtins.__record_access__ = record_access
    SourceFileLoader.get_code = get_code
    for module in sys.argv[1:]:
        importlib.import_module(module).check()
    attributes = {
        (class_name, name)
        for cls, name in ACCESSED_ATTRIBUTES
        if (class_name := get_vllm_class_name(cls))
    }
    print("\n" + json.dumps(sorted(attributes)))
