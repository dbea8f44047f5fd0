"""Find, without compiling them, the units that may use or define a name."""

import re
from collections.abc import Collection, Iterable, Iterator

from kpatch.native.bindings import Statement, parse_statements
from kpatch.native.cpp import CppFile
from kpatch.native.includes import SourceTree

_ALLOCATION = re.compile(r"(?:new\s+|make_unique<|make_shared<)(?:\w+::)*(\w+)")
_PASTED_PREFIX = re.compile(r"\b(\w{4,})\s*##")


class ReferenceIndex:
    """Searches the translation units `units` of `tree`, each with the files that it includes."""

    def __init__(self, tree: SourceTree, units: Iterable[str]) -> None:
        self.tree = tree
        self.units = sorted(units)
        self._paths = sorted({path for unit in self.units for path in tree.get_closure(unit)})
        self.statements: dict[str, list[Statement]] = {
            path: statements for path in self._paths if (statements := parse_statements(tree[path]))
        }
        self._pasted_prefixes = {
            path: tuple(_PASTED_PREFIX.findall(tree[path].text))
            for path in self._paths
            if "##" in tree[path].text
        }

    def get_files(self, unit: str) -> list[CppFile]:
        return [self.tree[path] for path in sorted(self.tree.get_closure(unit))]

    def get_definitions(self, unit: str) -> set[str]:
        return {name for file in self.get_files(unit) for name in file.outline.definitions}

    def find_users(
        self, name: str, definer: str, *, is_weak: bool, namespaces: Collection[str] = ()
    ) -> set[str]:
        """Return the units that may link to the definition of `name` in the unit `definer`.

        `is_weak` says that it may be inline or a template, which other units can define too.
        `namespaces` are those that enclose the definition.
        """
        outlines = {path: self.tree[path].outline for path in self._find_files(name)}
        pasting = {path for path, stems in self._pasted_prefixes.items() if name.startswith(stems)}
        using = pasting | {path for path in outlines if name in outlines[path].uses}
        declaring = pasting | {path for path in outlines if name in outlines[path].declarations}
        defining = {path for path in outlines if name in outlines[path].definitions}
        defining &= self.tree.get_closure(definer)
        users = set()
        for unit in self.tree.find_includers(self.units, using):
            closure = self.tree.get_closure(unit)
            has_own_copy = (
                is_weak
                and bool(defining)
                and defining <= closure
                and not any("extern template" in self.tree[path].text for path in closure)
            )
            if unit == definer or has_own_copy or declaring.isdisjoint(closure):
                continue
            opened = {name for path in closure for name in self.tree[path].outline.namespaces}
            # A macro, such as MARLIN_NAMESPACE_NAME, may open any namespace.
            if opened.issuperset(namespaces) or any(map(str.isupper, opened)):
                users.add(unit)
        return users

    def find_includers_using(self, name: str, unit: str) -> list[str]:
        """Return the units that include the same definition of `name` as `unit`, and may use it."""
        outlines = {path: self.tree[path].outline for path in self._find_files(name)}
        closure = self.tree.get_closure(unit)
        defining = [
            path for path in closure & outlines.keys() if name in outlines[path].definitions
        ]
        using = [path for path in outlines if name in outlines[path].uses]
        return self.tree.find_includers(self.tree.find_includers(self.units, defining), using)

    def find_definers(self, name: str) -> tuple[list[str], list[str]]:
        """Return the units that contain a definition of `name`, and those where a macro may."""
        outlines = {path: self.tree[path].outline for path in self._find_files(name)}
        defining = [path for path in outlines if name in outlines[path].definitions]
        using = [path for path in outlines if name in outlines[path].uses]
        using += [path for path, stems in self._pasted_prefixes.items() if name.startswith(stems)]
        return (
            self.tree.find_includers(self.units, defining),
            self.tree.find_includers(self.units, using),
        )

    def iter_shared_handles(self, rebuilt: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """Yield a class, a unit in `rebuilt` and another unit that exchange pointers to it.

        An op returns such a pointer as an integer, which another op casts back.
        """
        class_names = {
            name
            for path in self._paths
            if "new " in self.tree[path].text or "make_" in self.tree[path].text
            for name in _ALLOCATION.findall(self.tree[path].text)
        }
        visible_classes = {
            name
            for unit in rebuilt
            for file in self.get_files(unit)
            for name in file.outline.classes
        }
        for name in sorted(class_names & visible_classes):
            cast = re.compile(rf"(?:_cast<|\()\s*(?:const\s+)?(?:\w+::)*{name}\b[^;()=]*\*\s*[>)]")
            files = {path: self.tree[path].code for path in self._find_files(name)}
            casting = [path for path, code in files.items() if cast.search(code)]
            creating = [path for path, code in files.items() if name in _ALLOCATION.findall(code)]
            units = self.tree.find_includers(self.units, [*casting, *creating])
            inside = [unit for unit in units if unit in rebuilt]
            outside = [unit for unit in units if unit not in rebuilt]
            if casting and creating and inside and outside:
                yield name, inside[0], outside[0]

    def _find_files(self, name: str) -> list[str]:
        return [path for path in self._paths if name in self.tree[path].text]


def describe_shared_state(state: str, other_unit: str) -> str:
    return (
        f"{state} is shared with {other_unit}, which is not rebuilt. To rebuild both, make the "
        "diff change that file too"
    )
