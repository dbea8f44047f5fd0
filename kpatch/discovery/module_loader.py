"""Load a Python module as a patch."""

import ast
import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from kpatch.api.hooks import Hook, Runtime
from kpatch.api.hooks.apply import apply_hooks
from kpatch.api.patch import Check, Patch
from kpatch.api.tree import Tree
from kpatch.discovery.directory_scan import PatchSource
from kpatch.discovery.script_detection import detect_script
from kpatch.errors import KpatchError, find_line_number

_Item = TypeVar("_Item")


def load_module(source: PatchSource) -> Patch:
    """Import the module of `source`, and return a patch that runs its `edit` and `HOOKS`."""
    try:
        with redirect_stdout(sys.stderr):
            module = (
                importlib.import_module(source.module) if source.module else _execute_module(source)
            )
    except KpatchError:
        raise
    except (Exception, SystemExit) as error:
        raise _build_patch_error(source.id, source.path, error) from None
    module_edit, hooks = (
        getattr(module, "edit", None),
        _get_tuple_attribute(module, source, "HOOKS", Hook),
    )
    if not (callable(module_edit) or hooks):
        raise _build_script_error(source, 1, "a patch module must define `edit(tree)` or `HOOKS`")
    runtime = (
        Runtime() if source.built_in else Runtime(source.path.parent, module.__package__ or "")
    )

    def apply_patch(tree: Tree) -> None:
        if callable(module_edit):
            module_edit(tree)
        apply_hooks(tree, source.id, hooks, runtime)

    return Patch(
        id=source.id,
        path=source.path,
        edit=apply_patch,
        why=(module.__doc__ or "").strip(),
        edits=str(getattr(module, "EDITS", "")),
        upstream=str(getattr(module, "UPSTREAM", "")),
        remove_when=str(getattr(module, "REMOVE_WHEN", "")),
        requires=_get_tuple_attribute(module, source, "REQUIRES", str),
        after=_get_tuple_attribute(module, source, "AFTER", str),
        checks=_get_tuple_attribute(module, source, "CHECKS", Check),
        built_in=source.built_in,
        hooks=hooks,
        replay=getattr(module, "REPLAY", None),
        ask_server=getattr(module, "ask_server", None),
        validate_calls=getattr(module, "validate_calls", None),
        replaced_ops=_get_tuple_attribute(module, source, "REPLACED_OPS", str),
    )


@contextmanager
def attribute_errors_to(patch: Patch) -> Iterator[None]:
    """Report exceptions as errors in `patch`, and redirect its stdout to stderr.

    The redirection keeps the patch's `print` output out of JSON reports and diffs.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KpatchError:
        raise
    except (Exception, SystemExit) as error:
        if patch.built_in and isinstance(error, OSError):
            raise
        raise _build_patch_error(patch.id, patch.path, error) from None


def find_traceback_line(path: Path, error: BaseException) -> int | None:
    """Return the line number of the innermost traceback frame in `path`, or None."""
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno for frame in reversed(frames) if frame.filename == str(path)), None)


def _build_patch_error(patch_id: str, path: Path, error: BaseException) -> KpatchError:
    """Convert an exception from a patch to a KpatchError with the patch's file and line."""
    line = find_traceback_line(path, error)
    message = str(error).partition("\n\n")[0].replace("\n", " ")
    if isinstance(error, SyntaxError) and error.filename == str(path):
        line, message = error.lineno, error.msg
    return KpatchError(
        f"{path}:{line or 1}: {type(error).__name__}: {message}",
        hint=f"Fix the patch, or exclude it with --skip {patch_id}.",
    )


def _build_script_error(source: PatchSource, line: int, message: str) -> KpatchError:
    return KpatchError(
        f"{source.path}:{line}: {message}.",
        hint=(
            "If it is a script that edits vLLM, start its name with `_`, and convert it to a "
            "diff: `kpatch capture NAME --patches DIR --run 'python SCRIPT'`. Files whose names "
            f"start with `_` are ignored. You can also exclude this file with --skip {source.id}."
        ),
    )


def _execute_module(source: PatchSource) -> ModuleType:
    """Execute the file in a package for its directory, so that `from . import _helper` works."""
    path = source.path
    syntax = ast.parse(path.read_bytes(), str(path))
    if script := detect_script(syntax):
        raise _build_script_error(source, *script)
    package = f"_kpatch_patches_{abs(hash(path.parent)):x}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
    module = ModuleType(f"{package}.{path.stem}")
    module.__file__, module.__package__ = str(path), package
    sys.modules[module.__name__] = module
    exec(compile(syntax, str(path), "exec", dont_inherit=True), module.__dict__)
    return module


def _get_tuple_attribute(
    module: ModuleType, source: PatchSource, name: str, item_type: type[_Item]
) -> tuple[_Item, ...]:
    value = getattr(module, name, ())
    items = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(item, item_type) for item in items):
        raise KpatchError(
            f"{source.path}:{find_line_number(source.path, name)}: "
            f"{name} must be a tuple of {item_type.__name__}."
        )
    return items
