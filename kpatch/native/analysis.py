"""Decide, without a compiler, what a change to vLLM's native sources requires."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import translate
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import format_truncated_list
from kpatch.native.bindings import describe_bindings, describe_signatures
from kpatch.native.configure import read_build_inputs
from kpatch.native.includes import SOURCE_ROOT, UNIT_SUFFIXES, SourceTree
from kpatch.native.references import ReferenceIndex, describe_shared_state
from kpatch.paths import compute_optional_sha256, compute_sha256, list_files

_CMAKE_SUFFIXES = ("CMakeLists.txt", ".cmake")
_DOCUMENTATION_SUFFIXES = (".md", ".txt", ".gitignore", ".clang-format")


class RebuildPlan(NamedTuple):
    units: tuple[str, ...]
    """The translation units that are or include a changed file, on any platform."""
    ops: tuple[str, ...]
    """The ops that those units and their callers implement, without namespace or overload.

    The build registers only those that exist on its architectures.
    """
    sources: tuple[str, ...]
    """The changed paths except documentation. If there are none, there is nothing to build."""
    recipe: str
    """A digest of the changes, the sources that they affect, and kpatch's build code."""
    refusals: Mapping[str, str]
    """For each changed path that cannot be rebuilt exactly, the reason, which omits that path."""


def plan_rebuild(source_directory: Path, changes: Mapping[str, bytes | None]) -> RebuildPlan:
    """Plan the rebuild of `changes`, which maps repository paths to content, or None to delete.

    `source_directory` contains the unmodified sources of the installed version. The build can
    still refuse a plan without refusals, because only it knows the architectures and the symbols.
    """
    files = read_build_inputs(source_directory)
    original, tree = SourceTree(files, {}), SourceTree(files, changes)
    sources = sorted(path for path in changes if not _is_documentation(path))
    index = ReferenceIndex(tree, _list_gpu_units(original, tree))
    refusals = {
        path: reason
        for path in sources
        if (reason := next(_iter_refusals(path, original, index), ""))
    }
    units = tree.find_includers(index.units, sources)
    rebuilt_units = _add_callers(index, units)
    for class_name, unit, other_unit in index.iter_shared_handles(units):
        path = next((path for path in sources if path in tree.get_closure(unit)), sources[0])
        refusals.setdefault(path, describe_shared_state(f"a pointer to {class_name}", other_unit))
    defined_names = {name for unit in rebuilt_units for name in index.get_definitions(unit)}
    ops = {
        statement.op.partition(".")[0]
        for statements in index.statements.values()
        for statement in statements
        if statement.function_names & defined_names
    }
    recipe = _compute_recipe(tree, changes, rebuilt_units)
    return RebuildPlan(tuple(units), tuple(sorted(ops)), tuple(sources), recipe, refusals)


def _is_documentation(path: str) -> bool:
    return path.endswith(_DOCUMENTATION_SUFFIXES) and not path.endswith(_CMAKE_SUFFIXES)


def _list_gpu_units(original: SourceTree, tree: SourceTree) -> list[str]:
    """Return the existing units whose file names occur in the CMake files of GPU builds."""
    scripts = [path for path in original.contents if path.endswith(_CMAKE_SUFFIXES)]
    text = " ".join(original[path].text for path in scripts if "cpu" not in path)
    names = set(re.findall(r"[\s\"(]([\w/*${}.-]+\.(?:cu|cpp|cc|cxx|c|hip))(?=[\s\")])", text))
    patterns = {re.sub(r"\$\{\w+\}", "*", name).lstrip("*/") for name in names}
    pattern = re.compile("|".join(translate(f"*{name}") for name in patterns if name[0] != "."))
    return [
        path
        for path in original.contents.keys() & tree.contents.keys()
        if path.endswith(UNIT_SUFFIXES)
        and not path.startswith(f"{SOURCE_ROOT}cpu/")
        and pattern.match(path)
    ]


def _iter_refusals(path: str, original: SourceTree, index: ReferenceIndex) -> Iterator[str]:
    """Yield the reasons why the change to `path` cannot be rebuilt, most specific first."""
    tree = index.tree
    if path.startswith("rust/") or path.endswith((".rs", "Cargo.toml", "Cargo.lock")):
        yield "Rust sources are not rebuilt"
    if not path.startswith(SOURCE_ROOT) or path.endswith(_CMAKE_SUFFIXES):
        yield "a change to the build configuration needs a build of vLLM from source"
    if path.endswith(".py"):
        yield "it generates sources when CMake runs, which needs a build of vLLM from source"
    if path.startswith(f"{SOURCE_ROOT}cpu/"):
        yield "it belongs to the CPU backend, and only the GPU libraries are rebuilt"

    units = tree.find_includers(index.units, [path])
    if path not in tree:
        if path.endswith(UNIT_SUFFIXES):
            yield "deleting a translation unit needs a change to CMake"
        if units:
            yield f"it is deleted, but {units[0]} still includes it"
        return
    if not units and path not in original and path.endswith(UNIT_SUFFIXES):
        yield "a new translation unit needs a change to CMake"
    if not units and not _find_generator(tree, path):
        yield "no GPU library of vLLM is built from it"
    for unit in units:
        if unit == path and re.search(r"\bPyInit_", tree[unit].code):
            yield "it is a Python extension module, and only torch ops can be replaced"

    if path in original:
        old_file, new_file = original[path], tree[path]
        if differences := set(describe_bindings(old_file)) ^ set(describe_bindings(new_file)):
            names = format_truncated_list(sorted(entry[0] for entry in differences if entry[0]))
            yield f"it changes the schema or the registration of {names or 'an op'}"
        for statements in index.statements.values():
            for statement in statements:
                for name in statement.function_names & old_file.outline.heads.keys():
                    signatures = describe_signatures(new_file, name)
                    if signatures and not describe_signatures(old_file, name) <= signatures:
                        yield (
                            f"it changes the signature of {name}, which must match the schema of "
                            f"the op {statement.op}"
                        )
    elif path in index.statements:
        yield "it adds op registrations"

    # A unit that needs such headers may not be built for the chosen architectures.
    if units and all(map(tree.find_downloaded_header, units)):
        subject = "it" if units[0] == path else f"it is included by {units[0]}, and that unit"
        header = tree.find_downloaded_header(units[0])
        yield f"{subject} needs {header}, which is not in vLLM's sources"


def _find_generator(tree: SourceTree, path: str) -> str | None:
    """Return a script that writes translation units which may include `path`."""
    for script in sorted(tree.contents):
        is_gpu_script = script.endswith(".py") and not script.startswith(f"{SOURCE_ROOT}cpu/")
        if is_gpu_script and path in tree.get_closure(script):
            return script
    return None


def _add_callers(index: ReferenceIndex, units: list[str]) -> set[str]:
    """Return `units` and the units that may call their functions, directly or indirectly."""
    result, pending = set(units), list(units)
    while pending:
        unit = pending.pop()
        for name in {
            name for file in index.get_files(unit) for name in file.outline.external_functions
        }:
            callers = index.find_users(name, unit, is_weak=True) - result
            result |= callers
            pending += callers
    return result


def _compute_recipe(tree: SourceTree, changes: Mapping[str, bytes | None], units: set[str]) -> str:
    package = Path(__file__).parent
    paths = {path for unit in units for path in tree.get_closure(unit)}
    inputs = (
        sorted((path, compute_optional_sha256(content)) for path, content in changes.items()),
        [(path, compute_optional_sha256(tree.contents.get(path))) for path in sorted(paths)],
        compute_sha256(tree["CMakeLists.txt"].text.encode()),
        [compute_sha256((package / name).read_bytes()) for name in list_files(package)],
    )
    return compute_sha256(repr(inputs).encode())
