"""A parsed file that one patch is editing, with the parents and positions of its nodes."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

import libcst as cst

from kpatch.api import formatting
from kpatch.api.cst_matching import get_children, is_node_subclass
from kpatch.api.edits import EditQueue
from kpatch.api.file_content import FileContent, find_syntax_error
from kpatch.api.text_edits import TextEdits
from kpatch.errors import Drift

if TYPE_CHECKING:
    from collections.abc import Mapping

    from libcst.metadata import CodeRange


class _LazyDrift(Drift):
    """A Drift whose message is built on first use. Most are caught, to try another shape."""

    def __init__(self, build_message: Callable[[], str]) -> None:
        super().__init__()
        self._build_message = cache(build_message)

    def __str__(self) -> str:
        return self._build_message()


class ParsedModule:
    """A syntax tree with its queued edits. Parent links are recorded as nodes are visited."""

    def __init__(self, path: str, root: cst.Module) -> None:
        self.path = path
        self.root = root
        self.has_existing_edit = False
        """Whether an edit was skipped because the file already contained its result."""
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self._descendants: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self.edits = EditQueue(self._parents, self._describe_node)
        self.text_edits = TextEdits(path)

    @property
    def is_edited(self) -> bool:
        return bool(self.edits or self.text_edits)

    def apply_edits(self) -> cst.Module:
        """Return the tree after applying the queued node edits, and then the text replacements."""
        root = self.edits.apply_edits(self.root) if self.edits else self.root
        if not self.text_edits:
            return root
        code = self.text_edits.apply_replacements(root.code, is_reordered=self.edits.has_moves)
        data = code.encode(root.encoding)
        try:
            return FileContent(self.path, data).syntax
        except Drift:
            syntax_error = find_syntax_error(self.path, data)
            raise Drift(
                f"the replaced text would leave {self.path} broken ({syntax_error})"
            ) from None

    def get_children(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the children of `node`, and record `node` as their parent."""
        children = get_children(node)
        for child in children:
            self._parents[child] = node
        return children

    def get_descendants(self, scope: cst.CSTNode) -> list[cst.CSTNode]:
        if scope not in self._descendants:
            self._descendants[scope] = self._walk_nodes(scope, with_expressions=True)
        return self._descendants[scope]

    def get_statement_nodes(self, scope: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the descendants of `scope`, except expressions.

        Expressions are the majority of all nodes, and cannot contain a statement.
        """
        return self._walk_nodes(scope, with_expressions=False)

    def _walk_nodes(self, scope: cst.CSTNode, *, with_expressions: bool) -> list[cst.CSTNode]:
        nodes = []
        stack = self.get_children(scope)[::-1]
        while stack:
            node = stack.pop()
            if with_expressions or not is_node_subclass(type(node), cst.BaseExpression):
                nodes.append(node)
                stack += self.get_children(node)[::-1]
        return nodes

    def iter_definitions(self, scope: cst.CSTNode) -> Iterator[cst.ClassDef | cst.FunctionDef]:
        """Yield the classes and functions defined directly in `scope`, or under `if` or `try`."""
        for child in self.get_children(scope):
            if isinstance(child, (cst.ClassDef, cst.FunctionDef)):
                yield child
            elif not isinstance(child, (cst.SimpleStatementLine, cst.BaseExpression)):
                yield from self.iter_definitions(child)

    def get_body(self, owner: cst.Module | cst.ClassDef | cst.FunctionDef) -> list[cst.CSTNode]:
        """Return the statements of `owner`. A line `a; b` gives the two statements `a` and `b`."""
        self.get_children(owner)
        statements = []
        for statement in self.get_children(owner if isinstance(owner, cst.Module) else owner.body):
            is_shared = isinstance(statement, cst.SimpleStatementLine) and len(statement.body) > 1
            statements += self.get_children(statement) if is_shared else [statement]
        return statements

    def iter_ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def get_parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def is_inline_statement(self, node: cst.CSTNode) -> bool:
        """Return whether `node` shares its line, as `b` does in `a; b` or `if a: b`."""
        if not is_node_subclass(type(node), cst.BaseSmallStatement):
            return False
        line = self._parents[node]
        return not (isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1)

    def get_code(self, node: cst.CSTNode) -> str:
        return self.root.code_for_node(formatting.remove_semicolon(node)).replace("\r\n", "\n")

    def get_line_numbers(self, nodes: Sequence[cst.CSTNode]) -> list[int]:
        return [self.positions[node].start.line for node in nodes]

    @cached_property
    def positions(self) -> "Mapping[cst.CSTNode, CodeRange]":
        """The source range of each node. It is slow to compute, so successful queries avoid it."""
        from libcst.metadata import MetadataWrapper, PositionProvider

        return MetadataWrapper(self.root, unsafe_skip_copy=True).resolve(PositionProvider)

    def build_drift_error(self, node: cst.CSTNode, text: str | Callable[[], str]) -> Drift:
        """Return a Drift with `text` or its result, after the file, line and scope of `node`."""
        return _LazyDrift(
            lambda: f"{self._format_location(node)}: {text() if callable(text) else text}"
        )

    def _format_location(self, node: cst.CSTNode) -> str:
        location = (
            self.path if node is self.root else f"{self.path}:{self.get_line_numbers([node])[0]}"
        )
        names = [
            ancestor.name.value
            for ancestor in (node, *self.iter_ancestors(node))
            if isinstance(ancestor, (cst.ClassDef, cst.FunctionDef))
        ]
        scope = f", in {'.'.join(names[::-1])}" if names else ""
        return location + scope

    def parse_statements(self, code: str) -> list[cst.BaseStatement]:
        """Parse `code` for this file's indentation and line endings. Keep leading blank lines."""
        if code.startswith("\n") and code.lstrip("\n").startswith(" "):
            code = code[1:]  # Remove the newline that starts an indented triple-quoted string.
        parsed = cst.parse_module(self._prepare_code(textwrap.dedent(code).rstrip() + "\n"))
        if not parsed.body:
            raise ValueError(f"{code!r} contains no statement")
        first, *rest = parsed.body
        first = first.with_changes(leading_lines=parsed.header)
        return [formatting.strip_blank_line_indent(statement) for statement in (first, *rest)]

    def parse_statement(self, code: str) -> cst.BaseStatement:
        first, *rest = self.parse_statements(code)
        if rest or (isinstance(first, cst.SimpleStatementLine) and len(first.body) > 1):
            raise ValueError(f"{code!r} contains several statements; pass one statement per call")
        return first

    def parse_expression(self, code: str) -> cst.BaseExpression:
        return cst.parse_expression(
            self._prepare_code(textwrap.dedent(code).strip()), self.root.config_for_parsing
        )

    def convert_newlines(self, code: str) -> str:
        return code.replace("\n", self.root.default_newline)

    def _prepare_code(self, code: str) -> str:
        """Convert the newlines of `code`. Reject deep nesting, which would crash libcst."""
        syntax_error = find_syntax_error(self.path, code.encode())
        if "nested too deeply" in syntax_error or "nested parentheses" in syntax_error:
            raise ValueError(f"{code[:40]!r} ... cannot be added: {syntax_error}")
        return self.convert_newlines(code)

    def _describe_node(self, node: cst.CSTNode) -> str:
        if node is self.root:
            return self.path
        first_line = self.get_code(formatting.remove_leading_lines(node)).strip().partition("\n")[0]
        return f"`{first_line[:60]}` ({self.path}:{self.get_line_numbers([node])[0]})"
