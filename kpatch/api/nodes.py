"""The syntax nodes that a patch queries and edits.

A pattern is Python source code, which is compared by syntax tree. In a pattern, `...` matches any
expression or any sequence of statements, and a call may have more arguments than its pattern.

A singular query raises Drift unless it finds exactly one match. A plural query raises Drift if it
finds none. The `find_` forms accept zero matches. `containing` keeps only the matches that contain
a second pattern.
"""

from __future__ import annotations

import textwrap
from typing import Any, Generic, TypeVar

import libcst as cst

from kpatch.api import formatting, imports, insertion_points
from kpatch.api.cst_matching import is_equivalent, matches_pattern
from kpatch.api.edits import InsertionOrder
from kpatch.api.parsed_module import ParsedModule
from kpatch.api.search import NodeSearch, matches_statement, parse_statement_pattern
from kpatch.errors import Drift

_Syntax = TypeVar("_Syntax", bound=cst.CSTNode, covariant=True)
_PLACEHOLDER = "__kpatch_placeholder__"
# Expressions in these nodes are not evaluated when the enclosing statement starts.
_DEFERRED_CONTEXTS = {
    cst.Lambda: "a lambda",
    cst.ExceptHandler: "an `except` clause",
    cst.ExceptStarHandler: "an `except*` clause",
    cst.MatchCase: "a `case` clause",
}


class Scope(Generic[_Syntax]):
    """The base class of all nodes. Its queries search the descendants of the node."""

    def __init__(self, document: ParsedModule, node: _Syntax) -> None:
        self.document = document
        self.node = node
        """The underlying libcst node, for information that the queries do not provide."""
        self._search = NodeSearch(document, node)
        self._edits = document.edits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and other.node is self.node

    def __hash__(self) -> int:
        return hash(self.node)

    @property
    def code(self) -> str:
        return self.document.get_code(self.node)

    def drift(self, text: str) -> Drift:
        """Return a Drift to raise, with the message `text` and the location of this node."""
        return self.document.build_drift_error(self.node, text)

    def find_cls(self, name: str, *, containing: str = "") -> Class | None:
        result = self._search.find_definitions(cst.ClassDef, name).filter_containing(containing)
        return Class(self.document, result.require_one()) if result.nodes else None

    def cls(self, name: str, *, containing: str = "") -> Class:
        result = self._search.find_definitions(cst.ClassDef, name).filter_containing(containing)
        return Class(self.document, result.require_one())

    def find_function(self, name: str, *, containing: str = "") -> Function | None:
        """Find a function in this scope, or `Class.method`. `@overload` stubs are ignored."""
        result = self._search.find_definitions(cst.FunctionDef, name).filter_containing(containing)
        return Function(self.document, result.require_one()) if result.nodes else None

    def function(self, name: str, *, containing: str = "") -> Function:
        result = self._search.find_definitions(cst.FunctionDef, name).filter_containing(containing)
        return Function(self.document, result.require_one())

    def find_calls(self, pattern: str, *, containing: str = "") -> Calls:
        """Find calls that match `pattern`, which is a call or a callee such as `torch.empty`."""
        nodes = self._search.find_calls(pattern).filter_containing(containing).nodes
        return Calls(Call(self.document, node) for node in nodes)

    def calls(self, pattern: str, *, containing: str = "") -> Calls:
        nodes = self._search.find_calls(pattern).filter_containing(containing).require_any()
        return Calls(Call(self.document, node) for node in nodes)

    def call(self, pattern: str, *, containing: str = "") -> Call:
        return Call(
            self.document,
            self._search.find_calls(pattern).filter_containing(containing).require_one(),
        )

    def find_statements(self, pattern: str, *, containing: str = "") -> list[Statement[Any]]:
        nodes = self._search.find_statements(pattern).filter_containing(containing).nodes
        return [Statement(self.document, node) for node in nodes]

    def statements(self, pattern: str, *, containing: str = "") -> list[Statement[Any]]:
        nodes = self._search.find_statements(pattern).filter_containing(containing).require_any()
        return [Statement(self.document, node) for node in nodes]

    def statement(self, pattern: str, *, containing: str = "") -> Statement[Any]:
        node = self._search.find_statements(pattern).filter_containing(containing).require_one()
        return Statement(self.document, node)

    def find_expressions(self, pattern: str, *, containing: str = "") -> list[Expression]:
        nodes = self._search.find_expressions(pattern).filter_containing(containing).nodes
        return [_wrap_expression(self.document, node) for node in nodes]

    def expressions(self, pattern: str, *, containing: str = "") -> list[Expression]:
        nodes = self._search.find_expressions(pattern).filter_containing(containing).require_any()
        return [_wrap_expression(self.document, node) for node in nodes]

    def expression(self, pattern: str, *, containing: str = "") -> Expression:
        node = self._search.find_expressions(pattern).filter_containing(containing).require_one()
        return _wrap_expression(self.document, node)

    def contains(self, pattern: str) -> bool:
        """Return whether this node contains an expression or statement that matches `pattern`."""
        return self._search.has_match(pattern)

    @property
    def enclosing_statement(self) -> Statement[Any]:
        deferred_context = ""
        for node in self.document.iter_ancestors(self.node):
            deferred_context = deferred_context or _DEFERRED_CONTEXTS.get(type(node), "")
            if isinstance(node, cst.BaseStatement) or self.document.is_inline_statement(node):
                if isinstance(self, Expression):
                    return Statement(self.document, node, deferred_context=deferred_context)
                if not isinstance(node, cst.SimpleStatementLine):
                    return Statement(self.document, node)
        raise self.drift("expected an enclosing statement, found the top level of the file")

    @property
    def enclosing_function(self) -> Function:
        for node in self.document.iter_ancestors(self.node):
            if isinstance(node, cst.FunctionDef):
                return Function(self.document, node)
        raise self.drift("expected an enclosing function, found none")

    def replace_text(self, old: str, new: str) -> None:
        """Replace the only occurrence of `old` in this node. Indentation must match exactly."""
        if not old:
            raise ValueError("replace_text: `old` is empty; pass the text to replace")
        old, new = self.document.convert_newlines(old), self.document.convert_newlines(new)
        start = self._search.find_text(old, new)
        if start is None:
            self.document.has_existing_edit = True
        else:
            self._edits.require_node(self.node)
            self.document.text_edits.add_replacement(self.document.root.code, start, old, new)

    def _should_add(self, target: str, code: str, existing: cst.CSTNode | None) -> bool:
        """Return whether an `ensure_*` method must add `code` as `target`.

        `existing` is the node that already provides the result, or None.
        """
        if existing is None:
            return self._edits.claim_edit(self.node, target, code)
        self.document.has_existing_edit = True
        self._edits.require_node(existing)
        return False

    def _insert_statements(
        self,
        position: insertion_points.InsertionPoint,
        new: list[cst.BaseStatement],
        order: InsertionOrder,
    ) -> None:
        self._edits.insert_in_gap(position[0], new, order, after=position[1])


class Module(Scope[cst.Module]):
    """A Python file."""

    def __init__(self, document: ParsedModule) -> None:
        super().__init__(document, document.root)

    @property
    def is_edited(self) -> bool:
        """Whether the current patch has queued an edit to this module."""
        return self.document.is_edited

    def ensure_import(self, code: str) -> None:
        """Add an import to the leading imports, unless its names are already imported."""
        new = self.document.parse_statement(code)
        requested = imports.get_imported_names(new)
        if not requested:
            raise ValueError(f"{code!r} is not an import")
        body = self.document.get_body(self.node)
        existing = {
            name: statement for statement in body for name in imports.get_imported_names(statement)
        }
        missing = [
            name
            for name in requested
            if self._should_add(f"import `{name.bound_name}`", name.code, existing.get(name))
        ]
        if not missing:
            return
        order = (
            InsertionOrder.FUTURE_IMPORT
            if requested[0].from_module == "__future__"
            else InsertionOrder.IMPORT
        )
        if not body:
            self._edits.insert_in_empty_module(self.node, [new], order)
            return
        anchor, after = imports.find_import_position(
            requested[0], body
        ) or insertion_points.find_top_position(body)
        added = [new]
        if not after and imports.get_imported_names(anchor):
            added = Statement(self.document, anchor)._transfer_blank_lines(added)
        self._insert_statements((anchor, after), added, order)

    def append(self, code: str) -> None:
        """Add the statements in `code` at the end of the file."""
        new = self.document.parse_statements(code)
        self._edits.rewrite_node(
            self.node,
            lambda node: node.with_changes(
                body=[*node.body, *formatting.set_leading_blank_lines(new, 2 if node.body else 0)]
            ),
        )


class Statement(Scope[_Syntax]):
    """A simple or compound statement."""

    def __init__(self, document: ParsedModule, node: _Syntax, deferred_context: str = "") -> None:
        super().__init__(document, node)
        self._deferred_context = deferred_context

    def matches(self, pattern: str) -> bool:
        return matches_statement(parse_statement_pattern(pattern), self.node)

    @property
    def condition(self) -> Expression:
        """The test expression of an `if` or `while` statement."""
        if not isinstance(self.node, (cst.If, cst.While)):
            raise self.drift("expected an `if` or a `while`, found another statement")
        self.document.get_children(self.node)
        return _wrap_expression(self.document, self.node.test)

    def insert_before(self, code: str) -> None:
        """Insert `code` before this statement and its comments, after any leading blank lines."""
        self._check_insertable()
        new = self._transfer_blank_lines(self.document.parse_statements(code))
        self._edits.insert_adjacent(self.node, new, after=False)

    def insert_after(self, code: str) -> None:
        self._check_insertable()
        self._edits.insert_adjacent(self.node, self.document.parse_statements(code), after=True)

    def replace(self, code: str) -> None:
        """Replace this statement with `code`, and keep the comments before it."""
        first, *rest = self.document.parse_statements(code)
        if self._is_elif and (rest or not isinstance(first, cst.If)):
            raise self.drift(
                "expected a statement, found an `elif`, which only an `if` can replace"
            )

        def build_replacement(old: cst.CSTNode) -> list[cst.CSTNode]:
            leading_lines = [
                *formatting.get_leading_lines(old),
                *formatting.get_leading_lines(first),
            ]
            return [first.with_changes(leading_lines=leading_lines), *rest]

        self._edits.replace_node(self.node, code, build_replacement)

    def delete(self) -> None:
        """Delete this statement and its comments. If its block becomes empty, insert `pass`."""
        self._reject_elif()
        self._edits.replace_node(self.node, "", lambda _: [])

    def move_before(self, other: Statement[Any]) -> None:
        """Move this statement before `other`, with its comments, edits and adjacent insertions."""
        self._move_statement(other, after=False)

    def move_after(self, other: Statement[Any]) -> None:
        """Move this statement after `other`, with its comments, edits and adjacent insertions."""
        self._move_statement(other, after=True)

    def _move_statement(self, other: Statement[Any], *, after: bool) -> None:
        if not isinstance(other, Statement) or other.document is not self.document:
            raise ValueError(
                "`other` must be a statement in the same file as the statement to move"
            )
        self._reject_elif()
        other._check_insertable()
        self._edits.move_node(self.node, other.node, after=after)
        if isinstance(self.node, (cst.ClassDef, cst.FunctionDef)):
            anchor_blank_lines = formatting.count_blank_lines(other.node)
            separator_lines = max(formatting.count_blank_lines(self.node), anchor_blank_lines, 1)
            self._set_blank_lines(separator_lines if after else anchor_blank_lines)
            if not after and not self.document.is_inline_statement(other.node):
                other._set_blank_lines(separator_lines)

    def _set_blank_lines(self, blank_lines: int) -> None:
        self._edits.reformat_node(
            self.node, lambda node: formatting.set_blank_lines(node, blank_lines)
        )

    @property
    def _is_elif(self) -> bool:
        return isinstance(self.document.get_parent(self.node), cst.If)

    def _reject_elif(self) -> None:
        if self._is_elif:
            raise self.drift(
                "expected a separate statement, found an `elif`; select its `if` statement"
            )

    def _check_insertable(self) -> None:
        self._reject_elif()
        if self._deferred_context:
            raise self.drift(
                f"cannot insert a statement next to an expression in {self._deferred_context}; "
                "wrap the expression, or find the statement by its pattern"
            )

    def _transfer_blank_lines(self, new: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        """Return `new`, which will precede this statement, with this statement's blank lines.

        A class or function also keeps its blank lines. Any other statement loses them.
        """
        blank_line_count = formatting.count_blank_lines(self.node)
        if isinstance(self.node, (cst.ClassDef, cst.FunctionDef)):
            return formatting.set_leading_blank_lines(new, blank_line_count)
        if blank_line_count and self._edits.claim_edit(self.node, "blank lines"):
            self._set_blank_lines(0)
            return formatting.set_leading_blank_lines(new, blank_line_count)
        return new


class Class(Statement[cst.ClassDef]):
    """A class definition."""

    def has_field(self, name: str) -> bool:
        return self._find_field(name) is not None

    def ensure_field(self, code: str) -> None:
        """Add `name: type` or `name: type = default`, at a position valid in a dataclass."""
        new = self.document.parse_statement(code)
        field = insertion_points.get_field(new)
        if field is None:
            raise ValueError(f"{code!r} is not an annotated field")
        name = self.document.get_code(field.target)
        if self._should_add(f"member `{name}`", code, self._find_field(name)):
            order = InsertionOrder.OPTIONAL_FIELD if field.value else InsertionOrder.REQUIRED_FIELD
            self._insert_statements(
                insertion_points.find_field_position(field, self.document.get_body(self.node)),
                [new],
                order,
            )

    def ensure_method(self, code: str) -> None:
        """Add a method after the last one with the same decorators, unless its name exists."""
        new = self.document.parse_statement(code)
        if not isinstance(new, cst.FunctionDef):
            raise ValueError(f"{code!r} is not a method definition")
        name = new.name.value
        existing = next(iter(self._search.find_definitions(cst.FunctionDef, name).nodes), None)
        if self._should_add(f"member `{name}`", code, existing):
            position = insertion_points.find_method_position(new, self.document.get_body(self.node))
            self._insert_statements(
                position, formatting.set_leading_blank_lines([new], 1), InsertionOrder.METHOD
            )

    def _find_field(self, name: str) -> cst.CSTNode | None:
        target = cst.parse_expression(name)
        for statement in self.document.get_body(self.node):
            if (field := insertion_points.get_field(statement)) and matches_pattern(
                target, field.target
            ):
                return statement
        return None


class Function(Statement[cst.FunctionDef]):
    """A function or method definition."""

    @property
    def name(self) -> str:
        return self.node.name.value

    @property
    def parameters(self) -> list[str]:
        """The parameter names in order, without `*` or `**`."""
        self.document.get_children(self.node)
        children = self.document.get_children(self.node.params)
        return [child.name.value for child in children if isinstance(child, cst.Param)]

    def has_decorator(self, pattern: str) -> bool:
        return self._find_decorator(pattern) is not None

    def prepend(self, code: str) -> None:
        """Insert `code` at the top of the body, after the docstring and earlier `prepend`s."""
        position = insertion_points.find_top_position(self.document.get_body(self.node))
        self._insert_statements(
            position, self.document.parse_statements(code), InsertionOrder.STATEMENT
        )

    def ensure_decorator(self, code: str) -> None:
        """Add `code` as the innermost decorator, so that it wraps the undecorated function."""
        code = code.strip().removeprefix("@")
        if self._should_add(f"decorator `{code}`", code, self._find_decorator(code)):
            new = cst.Decorator(self.document.parse_expression(code))
            self._edits.rewrite_node(
                self.node, lambda node: node.with_changes(decorators=[*node.decorators, new])
            )

    def ensure_parameter(self, code: str) -> None:
        """Append a parameter. Give it a default unless you also edit every caller."""
        stub = cst.ensure_type(cst.parse_statement(f"def f({code}): ..."), cst.FunctionDef)
        if len(stub.params.params) != 1 or len(self.document.get_children(stub.params)) != 1:
            raise ValueError(f"{code!r} must be exactly one parameter, without `*` or `/`")
        (new,) = stub.params.params
        existing = self.node if new.name.value in self.parameters else None
        if self._should_add(f"parameter `{new.name.value}`", code, existing):
            self._edits.rewrite_node(self.node, lambda node: formatting.add_parameter(node, new))

    def _find_decorator(self, pattern: str) -> cst.CSTNode | None:
        pattern_node = cst.parse_expression(pattern)
        self.document.get_children(self.node)
        for decorator in self.node.decorators:
            if matches_pattern(pattern_node, decorator.decorator):
                return self.document.get_children(decorator)[0]
        return None


class Expression(Scope[cst.BaseExpression]):
    """An expression."""

    def matches(self, pattern: str) -> bool:
        return matches_pattern(self.document.parse_expression(pattern), self.node)

    def replace(self, code: str) -> None:
        new, parent = self._parse_indented_expression(code), self.document.get_parent(self.node)
        self._edits.replace_node(
            self.node,
            code,
            lambda old: [formatting.substitute_expression(old, lambda _: new, parent)],
        )

    def wrap(self, template: str) -> None:
        """Replace this expression with `template`, in which `{}` is the edited expression."""
        if template.count("{}") != 1:
            raise ValueError(f"{template!r} must contain `{{}}` exactly once")
        code = textwrap.dedent(template).strip().replace("{}", _PLACEHOLDER)
        template_node, indent = (
            self._parse_indented_expression(code),
            formatting.get_line_indent(_PLACEHOLDER, code),
        )
        if formatting.replace_placeholder(template_node, _PLACEHOLDER, self.node) is None:
            raise ValueError(
                f"the `{{}}` of {template!r} must be in a position where an expression is valid"
            )
        parent = self.document.get_parent(self.node)

        def fill_template(expression: cst.BaseExpression) -> cst.BaseExpression:
            return (
                formatting.replace_placeholder(
                    template_node, _PLACEHOLDER, formatting.indent_expression(expression, indent)
                )
                or expression
            )

        self._edits.wrap_node(
            self.node, lambda old: formatting.substitute_expression(old, fill_template, parent)
        )

    def _parse_indented_expression(self, code: str) -> cst.BaseExpression:
        new = self.document.parse_expression(code)
        if "\n" not in code.strip():
            return new
        marked = self.enclosing_statement.node.deep_replace(self.node, cst.Name(_PLACEHOLDER))
        return formatting.indent_expression(
            new, formatting.get_line_indent(_PLACEHOLDER, self.document.get_code(marked))
        )


class Call(Expression):
    """A call expression."""

    node: cst.Call

    @property
    def callee(self) -> Expression:
        self.document.get_children(self.node)
        return _wrap_expression(self.document, self.node.func)

    @property
    def positional(self) -> list[Expression]:
        return [
            self._get_argument_value(arg)
            for arg in self.node.args
            if not arg.keyword and not arg.star
        ]

    def keyword(self, name: str) -> Expression | None:
        """Return the value of the keyword argument `name`, or None if the call omits it."""
        named = (arg for arg in self.node.args if arg.keyword and arg.keyword.value == name)
        return next(map(self._get_argument_value, named), None)

    def ensure_keyword(self, name: str, code: str) -> None:
        """Add the argument `name=code`, unless the call already passes any value for `name`."""
        if not self._should_add(
            f"keyword `{name}`", code, self.node if self.keyword(name) else None
        ):
            return
        if any(arg.star == "**" for arg in self.node.args):
            raise self.drift(
                f"expected to add `{name}=`, found a `**` argument that may contain it"
            )
        value = self.document.parse_expression(code)
        self._edits.rewrite_node(self.node, lambda node: formatting.add_keyword(node, name, value))

    def set_keyword(self, name: str, code: str) -> None:
        """Add the argument `name=code`, or replace the existing value of `name`."""
        value = self.keyword(name)
        if value is None:
            self.ensure_keyword(name, code)
        elif is_equivalent(self.document.parse_expression(code), value.node):
            self._should_add(f"keyword `{name}`", code, value.node)
        else:
            value.replace(code)

    def _get_argument_value(self, argument: cst.Arg) -> Expression:
        self.document.get_children(self.node)
        self.document.get_children(argument)
        return _wrap_expression(self.document, argument.value)


class Calls(list[Call]):
    """A list of calls whose methods edit every call in the list."""

    def ensure_keyword(self, name: str, code: str) -> None:
        for call in self:
            call.ensure_keyword(name, code)

    def set_keyword(self, name: str, code: str) -> None:
        for call in self:
            call.set_keyword(name, code)


def _wrap_expression(document: ParsedModule, node: cst.BaseExpression) -> Expression:
    return Call(document, node) if isinstance(node, cst.Call) else Expression(document, node)
