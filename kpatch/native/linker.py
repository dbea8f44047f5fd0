"""Link rebuilt objects into one library that shares no symbol with vLLM's libraries."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from kpatch.errors import KpatchError, format_truncated_list
from kpatch.native.compile_commands import BuildDescription
from kpatch.native.objects import ObjectFile
from kpatch.native.symbols import BINUTILS_HINT, read_dynamic_symbols, read_symbols
from kpatch.native.toolchain import run_command

_DRIVER_FUNCTION = re.compile(r"cu[A-Z]\w*")
# The GPU driver and HIP's runtime may be absent at build time.
_RUNTIME_FUNCTION = re.compile(r"(?:cu|hip|__hip)[A-Z]\w*")
_CUDA_ERROR_NO_DEVICE = 100


def link_library(
    description: BuildDescription,
    objects_by_module: Mapping[str, Mapping[str, ObjectFile]],
    installed_imports: Collection[str],
    directory: Path,
) -> Path:
    """Link in the empty `directory`, and return the library's path.

    `installed_imports` are the symbols that vLLM's own libraries resolve at load time.
    """
    description.write_sources(directory, {}, [])
    object_paths: list[str] = []
    for module_name, objects in objects_by_module.items():
        paths = [str(object_file.path) for object_file in objects.values()]
        object_paths += [_merge_objects(module_name, paths, directory)] if object_paths else paths
    # With no exported symbol, the dynamic linker cannot bind an inline function, a template or a
    # GNU unique variable to the copy in vLLM's library, or the reverse.
    (directory / "exports.map").write_text("{ local: *; };\n")
    library_path = directory / "rebuilt.so"
    command = description.get_link_command(object_paths, library_path.name)
    command += ["-Wl,--version-script=exports.map", "-Wl,-Bsymbolic"]
    run_command(command, "link the rebuilt kernels", directory)
    if exports := read_dynamic_symbols(library_path, defined=True):
        raise KpatchError(
            f"The linker exported {format_truncated_list(sorted(exports))} from the library.",
            hint=BINUTILS_HINT,
        )
    unresolved = _find_unresolved_symbols(description, library_path, installed_imports)
    for objects in objects_by_module.values():
        for unit, object_file in objects.items():
            symbols = [symbol for symbol in object_file.symbols if symbol.name in unresolved]
            if names := ["::".join(symbol.components) for symbol in symbols]:
                raise KpatchError(
                    f"Cannot rebuild {unit}: it uses {format_truncated_list(names)}, which no unit "
                    "of its library defines with that signature.",
                    hint="Correct the diff, or leave it out with --skip.",
                )
    return library_path


def _merge_objects(module_name: str, paths: list[str], directory: Path) -> str:
    """Combine `paths` into one object, and rename its symbols so that no other module uses them."""
    merged_path = directory / f"{module_name}.o"
    command = ["ld", "--relocatable", "--force-group-allocation", "-o", str(merged_path), *paths]
    run_command(command, f"link the objects of {module_name}", hint=BINUTILS_HINT)
    names = [
        entry.name for entry in read_symbols(merged_path) if entry.binding in ("weak", "strong")
    ]
    renames_path = directory / f"{module_name}.txt"
    renames_path.write_text("".join(f"{name} {name}.{module_name}\n" for name in names))
    command = ["objcopy", f"--redefine-syms={renames_path}", str(merged_path)]
    run_command(command, f"rename the symbols of {module_name}", hint=BINUTILS_HINT)
    return str(merged_path)


def _find_unresolved_symbols(
    description: BuildDescription, library_path: Path, installed_imports: Collection[str]
) -> set[str]:
    known_names = {name.partition("@")[0] for name in installed_imports}
    # A symbol with a version was found by the linker.
    unresolved = {
        name
        for name in read_dynamic_symbols(library_path, defined=False) - known_names
        if "@" not in name and not _RUNTIME_FUNCTION.fullmatch(name)
    }
    tools = description.toolchain
    torch_libraries = [
        path
        for name in ("c10", "torch")
        for path in tools.torch_directory.glob(f"lib/lib{name}*.so")
    ]
    for path in (*tools.runtime_libraries, *sorted(torch_libraries)):
        if unresolved and not path.name.startswith("libtorch_python"):
            unresolved -= {name.split("@")[0] for name in read_dynamic_symbols(path, defined=True)}
    return unresolved


def build_driver_stub(
    description: BuildDescription, imports: Collection[str], directory: Path
) -> bytes:
    """Return a libcuda.so.1 that has the driver functions among `imports`, and no device."""
    source_path, stub_path = directory / "driver_stub.cpp", directory / "driver_stub.so"
    source_path.write_text(
        "".join(
            f'extern "C" int {name}() {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n'
            for name in sorted(filter(_DRIVER_FUNCTION.fullmatch, imports))
        )
    )
    command = [*description.toolchain.cxx.command, "-shared", "-fPIC", "-nostdlib", "-s"]
    command += ["-Wl,-soname,libcuda.so.1", source_path.name, "-o", stub_path.name]
    run_command(command, "build a stub of libcuda.so.1", directory)
    return stub_path.read_bytes()
