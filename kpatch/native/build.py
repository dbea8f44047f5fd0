"""Build the library that replaces the ops which a change to vLLM's native sources affects."""

import base64
import mmap
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

from kpatch.api.host import Host
from kpatch.errors import format_truncated_list
from kpatch.native.analysis import plan_rebuild
from kpatch.native.bindings import REBUILT_ROOT, parse_statements
from kpatch.native.cache import get_or_build
from kpatch.native.compile_commands import BuildDescription, ExtensionLibrary, get_compile_commands
from kpatch.native.includes import SourceTree
from kpatch.native.linker import build_driver_stub, link_library
from kpatch.native.markers import insert_markers
from kpatch.native.objects import ObjectCompiler, ObjectFile
from kpatch.native.resolver import UnitResolver, create_refusal
from kpatch.native.symbols import read_dynamic_symbols
from kpatch.native.target.loader import append_manifest
from kpatch.paths import VLLM, compute_sha256


def build_library(
    source_directory: Path,
    changes: Mapping[str, bytes | None],
    host: Host,
    path_groups: Iterable[Collection[str]] = (),
) -> bytes:
    """Return the library for `host.architectures`, or raise KpatchError.

    `source_directory` and `changes` are as for `plan_rebuild`. Each of `path_groups` has the paths
    of one diff, of which at least one must take effect. By default, all changes form one group.
    """
    plan = plan_rebuild(source_directory, changes)
    for path, reason in plan.refusals.items():
        raise create_refusal(path, reason)
    description = get_compile_commands(
        source_directory, host.architectures.names, host.python, host.cache
    )
    groups = [sorted(set(group).intersection(plan.sources)) for group in path_groups]
    groups = [group for group in groups if group] or [sorted(plan.sources or changes)]
    installed = {
        path.name.partition(".")[0]: path for path in sorted((host.root / VLLM).glob("*.so"))
    }
    sizes = [(name, path.stat().st_size) for name, path in installed.items()]
    key = compute_sha256(repr((plan.recipe, description.fingerprint, groups, sizes)).encode())
    source_changes = {path: changes[path] for path in plan.sources}
    build = partial(_build_uncached, description, source_changes, groups, installed, host)
    return get_or_build(host.cache / "libraries", key, build)


def _build_uncached(
    description: BuildDescription,
    changes: Mapping[str, bytes | None],
    groups: list[list[str]],
    installed: Mapping[str, Path],
    host: Host,
) -> bytes:
    tree = SourceTree(description.files, changes, _find_forced_includes(description))
    architectures = ", ".join(host.architectures.names)
    libraries = [
        library for library in description.libraries if tree.find_includers(library.units, changes)
    ]
    for group in groups:
        if not any(tree.find_includers(library.units, group) for library in libraries):
            reason = f"vLLM does not compile it for {architectures}, so it would have no effect"
            raise create_refusal(format_truncated_list(group), reason)
    for library in libraries:
        path = tree.find_includers(library.units, changes)[0]
        if library.module_name not in installed:
            raise create_refusal(path, f"the installed vLLM has no library {library.module_name}")
        for unit in library.units.keys() - tree.contents.keys():
            raise create_refusal(path, f"its library has the unit {unit}, which cannot be analyzed")

    original = SourceTree(description.files, {})
    marked_files = {
        path: insert_markers(path, original[path], tree[path]) for path in changes if path in tree
    }
    with tempfile.TemporaryDirectory(prefix="kpatch-") as temporary_path:
        directory = Path(temporary_path)
        compiler = ObjectCompiler(description, host, directory)
        objects_by_module = {}
        for library in libraries:
            resolver = UnitResolver(library, tree, original, marked_files, compiler)
            objects = resolver.resolve_objects()
            _check_installed_ops(tree, library, objects, installed[library.module_name])
            objects_by_module[library.module_name] = objects
        all_objects = [
            entry for objects in objects_by_module.values() for entry in objects.values()
        ]
        markers = {marker for entry in all_objects for marker in entry.markers}
        active_paths = {path for path, file in marked_files.items() if markers & {*file.markers}}
        ops = sorted({op for entry in all_objects for op in entry.ops})
        for group in groups:
            if active_paths.isdisjoint(group) or not ops:
                reason = f"the changed code is in no op for {architectures}, so it has no effect"
                raise create_refusal(format_truncated_list(group), reason)

        host.progress(f"Linking {format_truncated_list(op.name for op in ops)}")
        imports = {
            name
            for module_name in objects_by_module
            for name in read_dynamic_symbols(installed[module_name], defined=False)
        }
        link_directory = Path(tempfile.mkdtemp(dir=directory))
        library_path = link_library(description, objects_by_module, imports, link_directory)
        driver_stub = None
        if description.toolchain.language == "CUDA":
            imports |= read_dynamic_symbols(library_path, defined=False)
            driver_stub = base64.b64encode(build_driver_stub(description, imports, link_directory))
        uses_cpp_api = any(
            symbol.binding == "undefined"
            and symbol.components[:1] in (("c10",), ("at",), ("torch",))
            for entry in all_objects
            for symbol in entry.symbols
        )
        manifest = {
            "architectures": host.architectures.names,
            "driver_stub": driver_stub and driver_stub.decode(),
            "modules": [f"{VLLM}.{module_name}" for module_name in objects_by_module],
            "ops": ops,
            "source_root": REBUILT_ROOT,
            # Only torch's C API is stable across versions.
            "torch": description.toolchain.torch_version if uses_cpp_api else None,
            "units": sorted({unit for objects in objects_by_module.values() for unit in objects}),
        }
        return append_manifest(library_path.read_bytes(), manifest)


def _find_forced_includes(description: BuildDescription) -> dict[str, set[str]]:
    """Return, by unit, the files of vLLM that its arguments name, as `-include FILE` does."""
    forced_includes: dict[str, set[str]] = {}
    for library in description.libraries:
        for unit in library.units.values():
            paths = map(os.path.normpath, re.findall(r"csrc/[\w./-]+", " ".join(unit.arguments)))
            forced_includes.setdefault(unit.source, set()).update(description.files.keys() & paths)
    return forced_includes


def _check_installed_ops(
    tree: SourceTree, library: ExtensionLibrary, objects: Mapping[str, ObjectFile], path: Path
) -> None:
    """Refuse an op whose schema is not in the installed library at `path`."""
    schemas: dict[str, list[str]] = {}
    for unit in library.units:
        for statement in parse_statements(tree[unit]):
            if statement.schema:
                schemas.setdefault(statement.op, []).append(statement.schema)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for unit, object_file in objects.items():
            for op in sorted(object_file.ops):
                name = op.name.partition("::")[2]
                # torch infers the schema of an op that is defined with only a name.
                strings = (f"{text}\0".encode("latin-1") for text in schemas.get(name, [name]))
                if all(content.find(string) < 0 for string in strings):
                    reason = f"the installed {path.name} has no op {op.name} with the same schema"
                    raise create_refusal(unit, reason)
