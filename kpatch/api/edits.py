"""The queue of one patch's edits to one file, and the code that applies it to the syntax tree.

No edit is silently dropped. An edit that conflicts with an earlier one raises ValueError
immediately, so that the error message points to its line in the patch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any

import libcst as cst

from kpatch.api import formatting
from kpatch.api.cst_matching import get_semantic_fields

Rewrite = Callable[[Any], cst.CSTNode]
Replacement = Callable[[Any], Sequence[cst.CSTNode]]
_SINGLE_LINE_NODES = (cst.SimpleStatementLine, cst.SimpleStatementSuite)


class InsertionOrder(IntEnum):
    """The order of insertions between the same two statements. Ties keep their call order."""

    FUTURE_IMPORT = 0
    IMPORT = 1
    REQUIRED_FIELD = 2
    OPTIONAL_FIELD = 3
    STATEMENT = 4
    METHOD = 5


class EditQueue:
    """Collects edits to the nodes of one module, rejects conflicts, and applies the edits."""

    def __init__(
        self, parents: Mapping[cst.CSTNode, cst.CSTNode], describe: Callable[[cst.CSTNode], str]
    ) -> None:
        self._parents = parents
        self._describe_node = describe
        self._modified_nodes: set[cst.CSTNode] = set()
        self._required_nodes: set[cst.CSTNode] = set()
        self._claims: dict[tuple[cst.CSTNode, str], str] = {}
        self._rewrites: dict[cst.CSTNode, list[Rewrite]] = defaultdict(list)
        self._replacements: dict[cst.CSTNode, Replacement] = {}
        self._wrappers: dict[cst.CSTNode, list[Rewrite]] = defaultdict(list)
        self._anchors: dict[cst.CSTNode, cst.CSTNode] = {}
        """Maps each moved statement to the statement that it is inserted before or after."""
        # Both dictionaries are keyed by (anchor, is_after). If the anchor is moved, adjacent
        # insertions move with it, and gap insertions stay at the original position.
        self._adjacent_insertions: dict[tuple[cst.CSTNode, bool], list[cst.CSTNode]] = defaultdict(
            list
        )
        self._gap_insertions: dict[
            tuple[cst.CSTNode, bool], list[tuple[InsertionOrder, cst.CSTNode]]
        ]
        self._gap_insertions = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._modified_nodes)

    @property
    def has_moves(self) -> bool:
        return bool(self._anchors)

    def claim_edit(self, node: cst.CSTNode, target: str, code: str = "") -> bool:
        """Register an edit of `target` in `node`, and return whether it is the first one.

        Raise ValueError if the same `target` was already registered with different `code`.
        """
        is_new = (node, target) not in self._claims
        first_code = self._claims.setdefault((node, target), code)
        if first_code.split() != code.split():
            raise ValueError(
                f"two edits set different values for the {target} of {self._describe_node(node)}: "
                f"{first_code.strip()!r} and {code.strip()!r}"
            )
        return is_new

    def require_node(self, node: cst.CSTNode) -> None:
        """Forbid the replacement of `node` and its ancestors, because an edit depends on it."""
        for ancestor in self._iter_with_ancestors(node):
            if ancestor in self._replacements:
                raise self._build_conflict_error(ancestor)
            self._required_nodes.add(ancestor)

    def rewrite_node(self, node: cst.CSTNode, rewrite: Rewrite) -> None:
        """Queue `rewrite`, which maps `node`, with its children edited, to the same node type."""
        self.require_node(node)
        self.reformat_node(node, rewrite)

    def reformat_node(self, node: cst.CSTNode, rewrite: Rewrite) -> None:
        """Queue a formatting change. Unlike `rewrite_node`, it allows `node` to be replaced."""
        self._modified_nodes.update(self._iter_with_ancestors(node))
        self._rewrites[node].append(rewrite)

    def replace_node(self, node: cst.CSTNode, code: str, replacement: Replacement) -> None:
        """Queue the replacement of `node`. If `code` is empty, the node is deleted."""
        if node in self._required_nodes or (not code and node in self._anchors):
            raise self._build_conflict_error(node)
        if self.claim_edit(node, "replacement", code):
            self._mark_modified(node)
            self._replacements[node] = replacement

    def wrap_node(self, node: cst.CSTNode, wrapper: Rewrite) -> None:
        """Queue `wrapper`, which receives `node` after all other edits, in any call order."""
        self._mark_modified(node)
        self._wrappers[node].append(wrapper)

    def insert_adjacent(
        self, anchor: cst.CSTNode, new: Sequence[cst.CSTNode], *, after: bool
    ) -> None:
        """Insert `new` before or after `anchor`. If `anchor` is moved, `new` moves with it."""
        self._mark_modified(anchor)
        self._adjacent_insertions[anchor, after] += new

    def insert_in_gap(
        self, anchor: cst.CSTNode, new: Sequence[cst.CSTNode], order: InsertionOrder, *, after: bool
    ) -> None:
        """Insert `new` before or after the position of `anchor`, even if `anchor` is moved."""
        self._mark_modified(anchor)
        self._gap_insertions[anchor, after] += [(order, statement) for statement in new]

    def insert_in_empty_module(
        self, module: cst.Module, new: Sequence[cst.CSTNode], order: InsertionOrder
    ) -> None:
        """Insert `new` into a module that has no statement to use as an anchor."""
        self._modified_nodes.add(module)
        self._gap_insertions[module, False] += [(order, statement) for statement in new]

    def move_node(self, node: cst.CSTNode, anchor: cst.CSTNode, *, after: bool) -> None:
        """Queue a move of `node` to before or after `anchor`. Reject repeated or cyclic moves."""
        if self._claims.get((node, "replacement")) == "":
            raise self._build_conflict_error(node)
        if node in self._anchors:
            raise ValueError(f"{self._describe_node(node)} is moved twice; remove one of the moves")
        current: cst.CSTNode | None = anchor
        while current is not None:
            if current is node:
                raise ValueError(
                    f"{self._describe_node(node)} cannot be moved next to or into itself"
                )
            current = self._anchors.get(current) or self._parents.get(current)
        self._mark_modified(node)
        self.insert_adjacent(anchor, [node], after=after)
        self._anchors[node] = anchor

    def apply_edits(self, root: cst.Module) -> cst.Module:
        """Return a copy of `root` with all queued edits applied."""
        (module,) = self._rebuild_node(root)
        module = cst.ensure_type(module, cst.Module)
        if root.body:
            return module
        body = [*self._get_gap_insertions(root, after=False), *module.body]
        return module.with_changes(body=body, has_trailing_newline=True)

    def _iter_with_ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        yield node
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _mark_modified(self, node: cst.CSTNode) -> None:
        self.require_node(self._parents[node])
        self._modified_nodes.update(self._iter_with_ancestors(node))

    def _build_conflict_error(self, node: cst.CSTNode) -> ValueError:
        return ValueError(
            f"{self._describe_node(node)} is edited, but also replaced or deleted, so one edit "
            "would be lost; put all changes into the replacement"
        )

    def _get_gap_insertions(self, anchor: cst.CSTNode, *, after: bool) -> list[cst.CSTNode]:
        return [
            new
            for _, new in sorted(self._gap_insertions.get((anchor, after), ()), key=itemgetter(0))
        ]

    def _expand_node(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the nodes that occupy the position of `node` after all edits."""
        if node not in self._modified_nodes:
            return [node]
        unmoved_nodes = [] if node in self._anchors else self._rebuild_with_insertions(node)
        return [
            *self._get_gap_insertions(node, after=False),
            *unmoved_nodes,
            *self._get_gap_insertions(node, after=True),
        ]

    def _rebuild_with_insertions(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        def iter_insertions(after: bool) -> Iterator[cst.CSTNode]:
            for new in self._adjacent_insertions.get((node, after), ()):
                if new in self._anchors:
                    yield from formatting.format_moved_statements(
                        self._rebuild_with_insertions(new)
                    )
                else:
                    yield new

        return [*iter_insertions(False), *self._rebuild_node(node), *iter_insertions(True)]

    def _rebuild_node(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        if isinstance(node, _SINGLE_LINE_NODES) and any(map(self._should_split_line, node.body)):
            rebuilt = self._split_line(node)
        else:
            rebuilt = [self._rebuild_children(node)]
        for rewrite in self._rewrites.get(node, ()):
            rebuilt[:1] = map(rewrite, rebuilt[:1])
        if node in self._replacements:
            rebuilt = list(self._replacements[node](rebuilt[0]))
        for wrapper in self._wrappers.get(node, ()):
            rebuilt = [wrapper(rebuilt[0])]
        return rebuilt

    def _rebuild_children(self, node: cst.CSTNode) -> cst.CSTNode:
        changes: dict[str, object] = {}
        for name in get_semantic_fields(type(node)):
            value = getattr(node, name)
            if isinstance(value, (tuple, list)):
                changes[name] = formatting.join_replacements(
                    [(old, self._expand_node(old)) for old in value]
                )
            elif value in self._modified_nodes:
                (changes[name],) = self._rebuild_node(value)
        return node.with_changes(**changes)

    def _should_split_line(self, node: cst.CSTNode) -> bool:
        gaps = ((node, False), (node, True))
        is_anchor = any(
            gap in self._adjacent_insertions or gap in self._gap_insertions for gap in gaps
        )
        return is_anchor or node in self._replacements or node in self._anchors

    def _split_line(
        self, line: cst.SimpleStatementLine | cst.SimpleStatementSuite
    ) -> list[cst.CSTNode]:
        """Put each statement of `a; b` or `if x: a` on a separate line, to allow insertions."""
        return formatting.split_statement_line(
            line, [new for old in line.body for new in self._expand_node(old)]
        )
