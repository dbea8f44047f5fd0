"""Helpers that import a vLLM class or function, even if a release moved it to another module.

Checks use them. They run in vLLM's interpreter.
"""

import importlib
import re
from pathlib import Path
from typing import Any
from unittest import SkipTest

import vllm

_VLLM_ROOT = Path(vllm.__file__).parent


def create_skip_error(reason: str) -> SkipTest:
    """Return the exception for a check whose harness is incompatible with the installed vLLM.

    The check is then reported as not run, because the error does not mean that a patch is broken.
    """
    return SkipTest(
        f"kpatch's own harness does not work on this vLLM, so the check did not run: {reason}"
    )


def import_defining_module(qualified_name: str, *, containing: str = "") -> Any:
    """Import and return the module that defines `qualified_name`, given as `module:Name`.

    If the named module has no such definition, exactly one other vLLM module must have it.
    `containing`
    is text that the file must also contain. It selects among definitions with the same name.
    """
    module, _, name = qualified_name.partition(":")
    definition_pattern = re.compile(rf"\n(?:class|def|async def) {name}\b".encode())

    def has_definition(path: Path) -> bool:
        source = b"\n" + path.read_bytes() if path.is_file() else b""
        return containing.encode() in source and definition_pattern.search(source) is not None

    expected_path = _VLLM_ROOT / module.replace(".", "/")
    paths = list(
        filter(has_definition, (expected_path.with_suffix(".py"), expected_path / "__init__.py"))
    )
    paths = paths or [
        path
        for path in _VLLM_ROOT.rglob("*.py")
        if "_kpatch" not in path.parts and has_definition(path)
    ]
    if len(paths) != 1:
        raise create_skip_error(f"expected one definition of `{name}`, found {len(paths)}")
    module_name = ".".join(paths[0].relative_to(_VLLM_ROOT.parent).with_suffix("").parts)
    return importlib.import_module(module_name.removesuffix(".__init__"))


def import_definition(qualified_name: str, *, containing: str = "") -> Any:
    """Return the class or function `qualified_name`, from the module that defines it."""
    return getattr(
        import_defining_module(qualified_name, containing=containing),
        qualified_name.partition(":")[2],
    )
