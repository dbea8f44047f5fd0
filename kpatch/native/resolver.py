"""Select and compile the units of one of vLLM's libraries that a change requires.

The source text proposes candidates, and the symbols of their object files decide.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from kpatch.errors import KpatchError
from kpatch.native.bindings import find_unsupported_statement, rewrite_bindings
from kpatch.native.compile_commands import ExtensionLibrary
from kpatch.native.cpp import CppFile
from kpatch.native.includes import SourceTree
from kpatch.native.markers import MarkedFile, render_report
from kpatch.native.objects import CompileJob, ObjectCompiler, ObjectFile
from kpatch.native.references import ReferenceIndex, describe_shared_state
from kpatch.native.symbols import Symbol

_THIRD_PARTY_NAMESPACES = {
    *("std", "__gnu_cxx", "torch", "at", "c10", "caffe2"),
    *("cub", "cuda", "thrust", "nvtx3", "hipcub", "rocprim"),
}
# These variables and functions of vLLM only cache a device property or an environment variable,
# so a second copy has the same value.
_CACHES = {
    *("device_flags", "device_properties", "vectors_init_flag"),
    *("get_device_attribute", "get_warp_size", "vllm_is_batch_invariant"),
}


def create_refusal(path: str, reason: str) -> KpatchError:
    return KpatchError(
        f"Cannot rebuild {path}: {reason}.",
        hint="Build vLLM from source with the diff, or leave the diff out with --skip.",
    )


class _SourceName(NamedTuple):
    """The name at namespace scope under which vLLM's sources declare a symbol."""

    name: str
    namespaces: tuple[str, ...]


class UnitResolver:
    def __init__(
        self,
        library: ExtensionLibrary,
        tree: SourceTree,
        original: SourceTree,
        marked_files: Mapping[str, MarkedFile],
        compiler: ObjectCompiler,
    ) -> None:
        self._library = library
        self._tree = tree
        self._original = original
        self._marked_files = marked_files
        self._compiler = compiler
        self._index = ReferenceIndex(tree, library.units)
        self._objects: dict[str, ObjectFile] = {}
        self._changed = set(tree.find_includers(library.units, marked_files))
        """The units that contain a change or call one. Their original code must never run."""
        self._linked = set(self._changed)
        """The changed units and those that they need. All their ops are registered again."""
        self._candidates = dict.fromkeys(self._changed, "")
        """The units to compile, each with the reason if it contains no change."""

    def resolve_objects(self) -> dict[str, ObjectFile]:
        """Return the objects to link, by unit, or raise KpatchError if the rebuild is inexact."""
        previous_state = None
        while True:
            self._check_handles()
            is_exact = self._linked <= self._objects.keys()
            names = self._get_defined_names()
            binding_units = self._find_binding_units(names)
            state = (set(self._linked), set(self._changed), set(self._candidates), names, is_exact)
            if state == previous_state:
                break
            previous_state = state
            units = sorted({*self._candidates, *binding_units}, key=self._get_priority)
            jobs = {unit: self._create_job(unit, names) for unit in units}
            self._objects |= self._compiler.compile_units(jobs)
            # Until then, `names` came from the source text and may include too many.
            self._follow_symbols(binding_units if is_exact else set())
        self._check_variables()
        return {unit: self._objects[unit] for unit in sorted(self._linked | binding_units)}

    def _get_priority(self, unit: str) -> tuple[int, str]:
        return -len(self._tree.contents[unit]), unit

    def _get_defined_names(self) -> set[str]:
        names = set()
        for unit in self._linked:
            if unit in self._objects:
                exports = self._get_source_names(unit, ("strong", "weak"))
                names |= {source_name.name for source_name in exports.values()}
            else:
                files = self._index.get_files(unit)
                names |= {name for file in files for name in file.outline.external_functions}
        return names

    def _find_binding_units(self, names: set[str]) -> set[str]:
        return {
            unit
            for unit in self._index.units
            for statement in self._index.statements.get(unit, ())
            if statement.function_names & names
        }

    def _create_job(self, unit: str, names: set[str]) -> CompileJob:
        reason = self._candidates.get(unit, "it registers a rebuilt op")
        if header := self._tree.find_downloaded_header(unit):
            reason = f"{reason or 'it contains a change'}, but needs {header}"
            raise create_refusal(unit, f"{reason}, which is not in vLLM's sources")
        if re.search(r"\bPyInit_", self._tree[unit].code):
            reason = reason or "it includes a changed file"
            raise create_refusal(unit, f"{reason}, but is a Python extension module")
        closure = self._tree.get_closure(unit)
        for path in sorted(closure.intersection(self._index.statements)):
            line = find_unsupported_statement(self._tree[path])
            if line or path != unit:
                location = f"line {line}" if line else "an included file"
                raise create_refusal(path, f"{location} registers ops in an unsupported form")
        marked_files = {path: self._marked_files[path] for path in closure & {*self._marked_files}}
        changes = {path: file.content for path, file in marked_files.items()}
        content = changes.get(unit, self._tree.contents[unit])
        if unit in self._index.statements:
            if unit in self._candidates:
                names = names | self._index.get_definitions(unit)
            content = rewrite_bindings(unit, CppFile(content), names).encode("latin-1")
        markers = sorted(marker for file in marked_files.values() for marker in file.markers)
        changes[unit] = content + render_report(markers)
        return CompileJob(self._library.units[unit], changes)

    def _follow_symbols(self, binding_units: set[str]) -> None:
        """Link the compiled units that symbols connect to, and add the next candidates."""
        for unit in binding_units - self._linked:
            if self._tree[unit].outline.definitions:
                self._candidates.setdefault(unit, "it registers a rebuilt op")
                self._linked.add(unit)
        # A caller of a function that was removed, or whose signature changed, must fail to link.
        original_names = self._get_original_functions(self._marked_files)
        for unit in self._candidates:
            imports = self._get_source_names(unit, ("undefined",))
            if any(entry.name in original_names for entry in imports.values()):
                self._changed.add(unit)
                self._linked.add(unit)
        previous_count = -1
        while len(self._changed) + len(self._linked) > previous_count:
            previous_count = len(self._changed) + len(self._linked)
            changed_exports = self._get_exports(self._changed)
            missing = self._get_imports(self._linked | binding_units) - self._get_exports(
                self._linked
            )
            for unit in sorted(self._candidates):
                if self._get_imports([unit]) & changed_exports:
                    self._changed.add(unit)
                    self._linked.add(unit)
                elif exports := self._get_exports([unit]) & missing:
                    self._linked.add(unit)
                    missing -= exports

        compiled_candidates = set(self._candidates)
        for unit in sorted(self._changed):
            for user, name in self._iter_users(unit):
                self._candidates.setdefault(user, f"it uses {name} from {unit}")
        for unit in sorted(self._linked | binding_units):
            imports = self._get_source_names(unit, ("undefined",))
            for name in sorted(
                {entry.name for symbol, entry in imports.items() if symbol.name in missing}
            ):
                definers, macro_users = self._index.find_definers(name)
                for definer in set(definers) - compiled_candidates or macro_users:
                    self._candidates.setdefault(definer, f"{unit} needs its {name}")

    def _get_original_functions(self, paths: Collection[str]) -> set[str]:
        return {name for path in paths for name in self._original[path].outline.external_functions}

    def _get_exports(self, units: Collection[str]) -> set[str]:
        return self._get_symbol_names(units, ("strong", "weak"))

    def _get_imports(self, units: Collection[str]) -> set[str]:
        return self._get_symbol_names(units, ("undefined",))

    def _get_symbol_names(self, units: Collection[str], bindings: Collection[str]) -> set[str]:
        return {
            symbol.name
            for unit in units
            for symbol in self._objects[unit].symbols
            if symbol.binding in bindings
        }

    def _get_source_names(self, unit: str, bindings: Collection[str]) -> dict[Symbol, _SourceName]:
        """Return the symbols of `unit` that have one of `bindings` and belong to vLLM."""
        outlines = [file.outline for file in self._index.get_files(unit)]
        namespaces = {name for outline in outlines for name in outline.namespaces}
        declared = {
            name for entry in outlines for name in (*entry.definitions, *entry.declarations)
        }
        result = {}
        for symbol in self._objects[unit].symbols:
            parts = symbol.components
            if symbol.binding not in bindings or not parts:
                continue
            if parts[0] in _THIRD_PARTY_NAMESPACES and parts[0] not in namespaces:
                continue
            last = len(parts) - 1
            indexes = [
                index
                for index, part in enumerate(parts)
                if part in declared and (index == last or part not in namespaces)
            ]
            if indexes or symbol.binding == "strong":
                index = indexes[0] if indexes else last
                scopes = tuple(part for part in parts[:index] if part in namespaces)
                result[symbol] = _SourceName(parts[index], scopes)
        return result

    def _iter_users(self, unit: str) -> Iterator[tuple[str, str]]:
        """Yield each unit that may link to a symbol of `unit`, and the name that it uses."""
        exports = self._get_source_names(unit, ("strong", "weak"))
        queries = {(*entry, symbol.binding == "weak") for symbol, entry in exports.items()}
        changed_paths = self._tree.get_closure(unit).intersection(self._marked_files)
        removed_names = self._get_original_functions(changed_paths)
        removed_names -= self._index.get_definitions(unit)
        queries |= {(name, (), False) for name in removed_names}
        for name, namespaces, is_weak in sorted(queries):
            if is_weak and name == "operator":
                continue
            users = self._index.find_users(name, unit, is_weak=is_weak, namespaces=namespaces)
            yield from ((user, name) for user in sorted(users))

    def _check_handles(self) -> None:
        for class_name, unit, other_unit in self._index.iter_shared_handles(self._linked):
            raise create_refusal(
                unit, describe_shared_state(f"a pointer to {class_name}", other_unit)
            )

    def _check_variables(self) -> None:
        """Refuse if both a variable of the new library and its original would be in use."""
        variables = {}
        for unit in sorted(self._linked):
            symbols = self._get_source_names(unit, ("local", "weak", "strong"))
            for symbol, entry in symbols.items():
                if not self._is_mutable_variable(symbol, unit):
                    continue
                variable = variables[unit] = f"the variable {'::'.join(symbol.components)}"
                if symbol.binding == "weak":
                    for other_unit in self._index.find_includers_using(entry.name, unit):
                        if other_unit not in self._linked:
                            raise create_refusal(unit, describe_shared_state(variable, other_unit))
        # The original of an unchanged unit still runs for other callers, with all that it calls.
        pending = sorted(variables.keys() - self._changed)
        while pending:
            unit = pending.pop()
            exports = self._get_exports([unit])
            for user in sorted({user for user, _ in self._iter_users(unit)} - variables.keys()):
                if user in self._objects and not self._get_imports([user]) & exports:
                    continue
                if user not in self._linked:
                    raise create_refusal(unit, describe_shared_state(variables[unit], user))
                variables[user] = f"{variables[unit]} of {unit}"
                pending.append(user)

    def _is_mutable_variable(self, symbol: Symbol, unit: str) -> bool:
        if not symbol.is_variable or not _CACHES.isdisjoint(symbol.components):
            return False
        name = symbol.components[-1]
        codes = [file.code for file in self._index.get_files(unit) if name in file.text]
        specifiers = [
            re.split(r"[;{}()=]", code[max(0, match.start() - 200) : match.start()])[-1]
            for code in codes
            for match in re.finditer(rf"\b{name}\b\s*[=({{\[;]", code)
        ]
        static_specifiers = [text for text in specifiers if re.search(r"\b(static|inline)\b", text)]
        is_constant = bool(static_specifiers) and all(
            re.search(r"\bconst\b", text) and not re.search(r"[*&]|_ptr\b|\bauto\b", text)
            for text in static_specifiers
        )
        # The compiler adds variables of its own to kernels.
        return bool(codes) and not is_constant
