"""Find syntax nodes by pattern or by name, and build the drift message for a failed query."""

import difflib
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import libcst as cst

from kpatch.api import formatting
from kpatch.api.cst_matching import is_node_subclass, matches_pattern, unwrap_statement
from kpatch.api.parsed_module import ParsedModule
from kpatch.api.text_edits import find_occurrences
from kpatch.errors import Drift

_Node = TypeVar("_Node", bound=cst.CSTNode)


class SearchResult(Generic[_Node]):
    """The nodes that match a query, before their count is checked."""

    def __init__(self, search: "NodeSearch", nodes: list[_Node], query: "_Query") -> None:
        self.nodes = nodes
        self._search = search
        self._query = query

    def filter_containing(self, pattern: str) -> "SearchResult[_Node]":
        """Keep the matches that contain `pattern`. Of nested matches, keep the innermost."""
        if not pattern or not self.nodes:
            return self
        document = self._search.document
        matches = [node for node in self.nodes if NodeSearch(document, node).has_match(pattern)]
        ancestors = {ancestor for node in matches for ancestor in document.iter_ancestors(node)}
        description = f"{self._query.description} containing `{_shorten_code(pattern)}`"
        query = _Query(self._query.article, description, "", ())
        return SearchResult(
            self._search, [node for node in matches if node not in ancestors], query
        )

    def require_any(self) -> list[_Node]:
        """Return the matches. If there are none, raise Drift and suggest similar code."""
        if self.nodes:
            return self.nodes
        raise self._search.build_drift_error(self._describe_missing_match)

    def _describe_missing_match(self) -> str:
        article, description, expected, candidates = self._query
        nearest = difflib.get_close_matches(expected, set(candidates), n=2)
        hint = (
            "; closest match: " + ", ".join(f"`{candidate}`" for candidate in nearest)
            if nearest
            else ""
        )
        return f"expected {article}{description}, found none{hint}"

    def require_one(self) -> _Node:
        """Return the only match. Raise Drift if there are none or several."""
        if len(self.require_any()) > 1:
            lines = ", ".join(map(str, self._search.document.get_line_numbers(self.nodes)))
            raise self._search.build_drift_error(
                f"expected one {self._query.description}, found {len(self.nodes)} (lines {lines})"
            )
        return self.nodes[0]


class _Query(NamedTuple):
    article: str
    description: str
    expected: str
    candidates: Iterable[str]
    """The code to suggest. It is lazy, because serializing it is slower than the search."""


class NodeSearch(NamedTuple):
    """Runs queries on the descendants of the node `scope`."""

    document: ParsedModule
    scope: cst.CSTNode

    def build_drift_error(self, text: str | Callable[[], str]) -> Drift:
        return self.document.build_drift_error(self.scope, text)

    def find_definitions(self, node_type: type[_Node], name: str) -> SearchResult[_Node]:
        """Find the classes or functions called `name`, which may be a dotted name."""
        name_parts = name.split(".")
        scopes: Sequence[cst.CSTNode] = [self.scope]
        candidates: list[str] = []
        for depth, name_part in enumerate(name_parts, 1):
            definitions = [
                node
                for scope in scopes
                for node in self.document.iter_definitions(scope)
                if not _is_overload(node)
                and (depth < len(name_parts) or isinstance(node, node_type))
            ]
            for node in definitions:
                candidates.append(
                    ".".join([*name_parts[: depth - 1], node.name.value, *name_parts[depth:]])
                )
            scopes = [node for node in definitions if node.name.value == name_part]
        nodes = [node for node in scopes if isinstance(node, node_type)]
        description = f"{'class' if node_type is cst.ClassDef else 'function'} {name}"
        return SearchResult(self, nodes, _Query("", description, name, set(candidates) - {name}))

    def find_calls(self, pattern: str) -> SearchResult[cst.Call]:
        pattern_node = self.document.parse_expression(pattern)
        call = pattern_node if isinstance(pattern_node, cst.Call) else cst.Call(pattern_node)
        calls = self._get_nodes_by_type(cst.Call)
        candidates = calls if "(" in pattern else [node.func for node in calls]
        return self._build_result(
            [n for n in calls if matches_pattern(call, n)], "a call", pattern, candidates
        )

    def find_statements(self, pattern: str) -> SearchResult[cst.CSTNode]:
        pattern_node = parse_statement_pattern(pattern)
        nodes = [
            node
            for node in self.document.get_statement_nodes(self.scope)
            if type(node) is type(pattern_node) or self.document.is_inline_statement(node)
        ]
        matches = [node for node in nodes if matches_statement(pattern_node, node)]
        return self._build_result(matches, "a statement", pattern, nodes)

    def find_expressions(self, pattern: str) -> SearchResult[cst.BaseExpression]:
        pattern_node = self.document.parse_expression(pattern)
        node_type = (
            cst.BaseString if isinstance(pattern_node, cst.BaseString) else type(pattern_node)
        )
        nodes = self._get_nodes_by_type(node_type)
        matches = [
            node
            for node in nodes
            if matches_pattern(pattern_node, node) and not self._is_identifier_field(node)
        ]
        return self._build_result(matches, "an expression", pattern, nodes)

    def has_match(self, pattern: str) -> bool:
        """Return whether the scope contains an expression or statement that matches `pattern`."""
        pattern_node = unwrap_statement(parse_statement_pattern(pattern))
        query = (
            self.find_expressions if isinstance(pattern_node, cst.Expr) else self.find_statements
        )
        return bool(query(pattern).nodes)

    def find_text(self, old: str, new: str) -> int | None:
        """Return the file offset of the only `old`, or None if `new` has already replaced it."""
        code = self.document.root.code
        start, end = self._get_span(code)
        old_offsets, new_offsets = (
            find_occurrences(text, code[start:end]) if text else [] for text in (old, new)
        )
        # If `new` is a substring of `old`, its presence does not prove that `old` was replaced.
        is_conclusive = len(new_offsets) == 1 and new.strip() and (new not in old or new == old)
        if is_conclusive and all(
            0 <= offset - new_offsets[0] <= len(new) - len(old) for offset in old_offsets
        ):
            return None
        if len(old_offsets) == 1:
            return start + old_offsets[0]
        quoted_text = repr(old if len(old) < 100 else f"{old[:100]} ...")
        if old_offsets:
            lines = ", ".join(
                str(code.count("\n", 0, start + offset) + 1) for offset in old_offsets[:10]
            )
            raise self.build_drift_error(
                f"expected the text {quoted_text} once, found {len(old_offsets)} (lines {lines})"
            )
        source_lines = [line.strip() for line in code[start:end].splitlines()]
        missing_lines = (
            line.strip() for line in old.splitlines() if line.strip() not in code[start:end]
        )
        nearest = difflib.get_close_matches(
            next(missing_lines, ""), filter(None, source_lines), n=1
        )
        hint = f"; closest line: {nearest[0]!r}" if nearest else ""
        raise self.build_drift_error(f"expected the text {quoted_text}, found none{hint}")

    def _get_span(self, code: str) -> tuple[int, int]:
        """Return the start and end offsets of the scope in `code`, the text of the whole file."""
        if self.scope is self.document.root:
            return 0, len(code)
        positions = self.document.positions
        first = self.scope
        if isinstance(first, (cst.ClassDef, cst.FunctionDef)) and first.decorators:
            first = first.decorators[0]
        start, end = positions[first].start, positions[self.scope].end
        starts = [0, *(offset + 1 for offset in find_occurrences("\n", code)), len(code)]
        # Include the indentation, the trailing comment and the newline.
        if isinstance(self.scope, cst.BaseStatement):
            return starts[start.line - 1], starts[end.line]
        return starts[start.line - 1] + start.column, starts[end.line - 1] + end.column

    def _get_nodes_by_type(self, node_type: type[_Node]) -> list[_Node]:
        nodes = self.document.get_descendants(self.scope)
        return [cast(_Node, node) for node in nodes if is_node_subclass(type(node), node_type)]

    def _build_result(
        self,
        nodes: list[_Node],
        description: str,
        pattern: str,
        candidate_nodes: Sequence[cst.CSTNode],
    ) -> SearchResult[_Node]:
        article, noun = description.split()
        expected = _shorten_code(pattern)
        candidates = (
            _shorten_code(self.document.get_code(formatting.remove_leading_lines(node)))
            for node in candidate_nodes
        )
        return SearchResult(
            self, nodes, _Query(f"{article} ", f"{noun} `{expected}`", expected, candidates)
        )

    def _is_identifier_field(self, node: cst.CSTNode) -> bool:
        """Return whether `node` only names an attribute, keyword, parameter or definition."""
        parent = self.document.get_parent(node)
        return any(getattr(parent, field, None) is node for field in ("attr", "keyword", "name"))


def parse_statement_pattern(pattern: str) -> cst.BaseStatement:
    return cst.parse_statement(textwrap.dedent(pattern).strip() + "\n")


def matches_statement(pattern: cst.BaseStatement, node: cst.CSTNode) -> bool:
    if isinstance(node, cst.BaseSmallStatement):
        return matches_pattern(unwrap_statement(pattern), node)
    return matches_pattern(pattern, node)


def _is_overload(node: cst.ClassDef | cst.FunctionDef) -> bool:
    names = (decorator.decorator for decorator in node.decorators)
    last = (name.attr if isinstance(name, cst.Attribute) else name for name in names)
    return any(isinstance(name, cst.Name) and name.value == "overload" for name in last)


def _shorten_code(code: str) -> str:
    return textwrap.shorten(code, 100, placeholder=" ...")
