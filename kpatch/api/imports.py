"""List the names that a statement imports, and choose the position of a new import."""

from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst
from libcst.helpers import get_full_name_for_node

from kpatch.api.cst_matching import unwrap_statement
from kpatch.api.insertion_points import InsertionPoint


class ImportedName(NamedTuple):
    """One name in an import statement."""

    from_module: str
    """The module after `from`, or "" for a plain `import`."""
    name: str
    alias: str | None

    @property
    def bound_name(self) -> str:
        return f"{self.from_module}.*" if self.name == "*" else self.alias or self.name

    @property
    def code(self) -> str:
        return (
            f"from {self.from_module} import {self.name}"
            if self.from_module
            else f"import {self.name}"
        )

    @property
    def package(self) -> str:
        return (self.from_module or self.name).partition(".")[0]


def get_imported_names(statement: cst.CSTNode) -> list[ImportedName]:
    """Return the names that `statement` imports, or an empty list if it is not an import."""
    node = unwrap_statement(statement)
    if not isinstance(node, (cst.Import, cst.ImportFrom)):
        return []
    from_module = ""
    if isinstance(node, cst.ImportFrom):
        name = get_full_name_for_node(node.module) if node.module else ""
        from_module = "." * len(node.relative) + (name or "")
    if isinstance(node.names, cst.ImportStar):
        return [ImportedName(from_module, "*", None)]
    return [
        ImportedName(from_module, alias.evaluated_name, alias.evaluated_alias)
        for alias in node.names
    ]


def find_import_position(new: ImportedName, body: Sequence[cst.CSTNode]) -> InsertionPoint | None:
    """Return the position for the import `new`, or None if it belongs at the top of `body`.

    It is sorted among the leading imports of the same package. If there are none, it follows the
    last leading import.
    """
    leading_imports: list[tuple[cst.CSTNode, ImportedName]] = []
    for statement in body:
        if imported_names := get_imported_names(statement):
            leading_imports.append((statement, imported_names[0]))
        elif leading_imports or isinstance(statement, (cst.ClassDef, cst.FunctionDef)):
            break
    same_package = [
        (statement, old) for statement, old in leading_imports if old.package == new.package
    ]
    earlier = [statement for statement, old in same_package if old[:2] <= new[:2]]
    if earlier:
        return earlier[-1], True
    if same_package:
        return same_package[0][0], False
    return (
        (leading_imports[-1][0], True)
        if leading_imports and new.from_module != "__future__"
        else None
    )
