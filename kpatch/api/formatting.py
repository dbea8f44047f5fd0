"""Format new code to match the surrounding code: indentation, blank lines and parentheses."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import TypeVar

import libcst as cst

from kpatch.api.cst_matching import get_children

_Item = TypeVar("_Item", bound=cst.CSTNode)
_Node = TypeVar("_Node", bound=cst.CSTNode)

_ATOMIC_EXPRESSIONS = (
    *(cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.BaseNumber, cst.BaseString),
    *(cst.BaseList, cst.BaseSet, cst.BaseDict, cst.Ellipsis),
)
_ALWAYS_PARENTHESIZED = (cst.Tuple, cst.GeneratorExp, cst.Yield, cst.NamedExpr)
_SINGLE_EXPRESSION_PARENTS = (
    *(cst.BaseStatement, cst.BaseSmallStatement, cst.Index, cst.Param, cst.Decorator),
    *(cst.Arg, cst.Element, cst.DictElement),
)
_BARE_TUPLE_PARENTS = (cst.Assign, cst.AugAssign, cst.Return, cst.Expr, cst.For, cst.Index)


def add_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    """Return `call` with the keyword argument `name=value` appended."""
    equal_sign = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    new = cst.Arg(
        parenthesize_if_needed(value, cst.Arg(value)), keyword=cst.Name(name), equal=equal_sign
    )
    args = [arg.with_changes(value=parenthesize_if_needed(arg.value, arg)) for arg in call.args]
    return call.with_changes(args=_append_item(args, new, call.whitespace_before_args))


def add_parameter(function: cst.FunctionDef, new: cst.Param) -> cst.FunctionDef:
    """Return `function` with `new` as its last parameter, before any `**kwargs`."""
    parameters, opening = function.params, function.whitespace_before_params
    group = "params" if isinstance(parameters.star_arg, cst.MaybeSentinel) else "kwonly_params"
    items: list[cst.Param] = list(getattr(parameters, group))
    if parameters.star_kwarg:
        items.append(
            new.with_changes(comma=cst.Comma(whitespace_after=_get_item_separator(items, opening)))
        )
    else:
        items = _append_item(items, new, opening)
    return function.with_changes(params=parameters.with_changes(**{group: items}))


def _append_item(
    items: Sequence[_Item], new: _Item, opening: cst.BaseParenthesizableWhitespace
) -> list[_Item]:
    """Append an argument or parameter, on a new line if the last item is on a separate line."""
    separator = _get_item_separator(items, opening)
    if not items:
        return [new]
    last = items[-1]
    whitespace_field = (
        "whitespace_after_arg" if isinstance(last, cst.Arg) else "whitespace_after_param"
    )
    closing = getattr(last, whitespace_field)
    comma = _get_comma(last)
    if comma and not comma.whitespace_after.empty:
        closing = comma.whitespace_after
    if isinstance(closing, cst.ParenthesizedWhitespace):
        if _has_comment(closing):  # Keep the comment on the line that it describes.
            indent_source = (
                separator if isinstance(separator, cst.ParenthesizedWhitespace) else opening
            )
            indent = getattr(indent_source, "last_line", closing.last_line)
            separator = closing.with_changes(last_line=indent)
        closing = _copy_line_break(closing)
    if comma:
        new = new.with_changes(comma=cst.Comma(whitespace_after=closing))
    else:
        new = new.with_changes(**{whitespace_field: closing})
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=separator), **{whitespace_field: cst.SimpleWhitespace("")}
    )
    return [*items[:-1], last, new]


def _get_item_separator(
    items: Sequence[_Item], opening: cst.BaseParenthesizableWhitespace
) -> cst.BaseParenthesizableWhitespace:
    before_last = opening
    if len(items) > 1 and (comma := _get_comma(items[-2])):
        before_last = comma.whitespace_after
    if isinstance(before_last, cst.ParenthesizedWhitespace):
        return _copy_line_break(before_last)
    return cst.SimpleWhitespace(" ")


def _get_comma(item: cst.CSTNode) -> cst.Comma | None:
    comma = getattr(item, "comma", None)
    return comma if isinstance(comma, cst.Comma) else None


def _copy_line_break(template: cst.ParenthesizedWhitespace) -> cst.ParenthesizedWhitespace:
    return cst.ParenthesizedWhitespace(indent=template.indent, last_line=template.last_line)


def _has_comment(separator: cst.ParenthesizedWhitespace) -> bool:
    return bool(separator.first_line.comment or separator.empty_lines)


def parenthesize_if_needed(
    expression: cst.BaseExpression, parent: cst.CSTNode
) -> cst.BaseExpression:
    """Parenthesize `expression` if operator precedence in `parent` would change its meaning."""
    if (
        expression.lpar
        or isinstance(expression, _ATOMIC_EXPRESSIONS)
        or (
            isinstance(parent, _SINGLE_EXPRESSION_PARENTS)
            and not isinstance(expression, _ALWAYS_PARENTHESIZED)
        )
        or (isinstance(parent, _BARE_TUPLE_PARENTS) and isinstance(expression, cst.Tuple))
        or (isinstance(parent, (cst.Assign, cst.Expr)) and isinstance(expression, cst.Yield))
    ):
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def get_line_indent(marker: str, code: str) -> str:
    """Return the indentation of the first line of `code` that contains `marker`."""
    line = code[: code.index(marker)].rpartition("\n")[2]
    return line[: len(line) - len(line.lstrip())]


def indent_expression(node: _Node, indent: str) -> _Node:
    """Add `indent` to each continuation line of the expression `node`."""

    class IndentTransformer(cst.CSTTransformer):
        def leave_ParenthesizedWhitespace(
            self,
            original_node: cst.ParenthesizedWhitespace,
            updated_node: cst.ParenthesizedWhitespace,
        ) -> cst.ParenthesizedWhitespace:
            shifted = cst.SimpleWhitespace(indent + updated_node.last_line.value)
            return updated_node.with_changes(last_line=shifted)

    return cst.ensure_type(node.visit(IndentTransformer()), type(node)) if indent else node


def strip_blank_line_indent(node: _Node) -> _Node:
    """Prevent the blank lines in `node` from inheriting the indentation of the enclosing block."""

    class BlankLineTransformer(cst.CSTTransformer):
        def leave_EmptyLine(
            self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
        ) -> cst.EmptyLine:
            return updated_node if updated_node.comment else cst.EmptyLine(indent=False)

    return cst.ensure_type(node.visit(BlankLineTransformer()), type(node))


def set_leading_blank_lines(
    statements: Sequence[cst.BaseStatement], blank_lines: int
) -> list[cst.BaseStatement]:
    """Return `statements` with exactly `blank_lines` blank lines before the first one."""
    first, *rest = statements
    comments = [line for line in get_leading_lines(first) if line.comment]
    empty_lines = [cst.EmptyLine(indent=False)] * blank_lines
    return [first.with_changes(leading_lines=[*empty_lines, *comments]), *rest]


def get_leading_lines(statement: cst.CSTNode) -> Sequence[cst.EmptyLine]:
    return getattr(statement, "leading_lines", ())


def remove_leading_lines(node: cst.CSTNode) -> cst.CSTNode:
    """Return `node` without the comments and blank lines before it."""
    return node.with_changes(leading_lines=()) if get_leading_lines(node) else node


def count_blank_lines(statement: cst.CSTNode) -> int:
    """Return the number of blank lines before `statement` and its leading comments."""
    return len(list(takewhile(lambda line: not line.comment, get_leading_lines(statement))))


def set_blank_lines(statement: _Node, count: int) -> _Node:
    """Return `statement` with `count` blank lines before it and its leading comments."""
    rest = get_leading_lines(statement)[count_blank_lines(statement) :]
    return statement.with_changes(leading_lines=[*[cst.EmptyLine(indent=False)] * count, *rest])


def remove_semicolon(node: _Node) -> _Node:
    if isinstance(node, cst.BaseSmallStatement):
        return node.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
    return node


def wrap_in_line(statement: cst.CSTNode) -> cst.CSTNode:
    """Wrap a small statement in a `SimpleStatementLine`. Return other nodes unchanged."""
    if isinstance(statement, cst.BaseSmallStatement):
        return cst.SimpleStatementLine([remove_semicolon(statement)])
    return statement


def format_moved_statements(statements: Sequence[cst.CSTNode]) -> list[cst.CSTNode]:
    """Remove the leading blank lines of moved statements, except before a class or function."""
    first, *rest = map(wrap_in_line, statements)
    is_definition = isinstance(first, (cst.ClassDef, cst.FunctionDef))
    return [first if is_definition else set_blank_lines(first, 0), *rest]


def join_replacements(
    results: Iterable[tuple[cst.CSTNode, Sequence[cst.CSTNode]]],
) -> list[cst.CSTNode]:
    """Concatenate the new nodes of each (old node, new nodes) pair in `results`.

    The blank lines before a removed node are transferred to the next node.
    """
    nodes: list[cst.CSTNode] = []
    pending_blank_lines = None
    for old, new in results:
        if not new:
            pending_blank_lines = (
                max(pending_blank_lines or 0, count_blank_lines(old)) if nodes else 0
            )
        elif pending_blank_lines is None:
            nodes += new
        else:
            blank_line_count = max(pending_blank_lines, count_blank_lines(new[0])) if nodes else 0
            nodes += [set_blank_lines(new[0], blank_line_count), *new[1:]]
            pending_blank_lines = None
    return nodes


def split_statement_line(
    line: cst.SimpleStatementLine | cst.SimpleStatementSuite, statements: Sequence[cst.CSTNode]
) -> list[cst.CSTNode]:
    """Return the nodes that replace `line`, with each of `statements` on a separate line."""
    lines = list(map(wrap_in_line, statements))
    small_indexes = [
        index
        for index, statement in enumerate(statements)
        if isinstance(statement, cst.BaseSmallStatement)
    ]
    for index in small_indexes[-1:]:
        lines[index] = lines[index].with_changes(trailing_whitespace=line.trailing_whitespace)
    if isinstance(line, cst.SimpleStatementSuite):
        return [
            cst.IndentedBlock(
                [cst.ensure_type(statement, cst.BaseStatement) for statement in lines]
            )
        ]
    for first in lines[:1]:
        lines[0] = first.with_changes(
            leading_lines=[*line.leading_lines, *get_leading_lines(first)]
        )
    return lines


def substitute_expression(
    old: cst.BaseExpression,
    transform: Callable[[cst.BaseExpression], cst.BaseExpression],
    parent: cst.CSTNode,
) -> cst.BaseExpression:
    """Return `transform(old)`, with the parentheses that `old` had or that `parent` requires."""
    if not old.lpar or isinstance(old, (cst.Tuple, cst.GeneratorExp)):
        return parenthesize_if_needed(transform(old), parent)
    new = transform(old.with_changes(lpar=(), rpar=()))
    return new.with_changes(lpar=[*old.lpar, *new.lpar], rpar=[*new.rpar, *old.rpar])


def replace_placeholder(
    template: cst.BaseExpression, placeholder: str, expression: cst.BaseExpression
) -> cst.BaseExpression | None:
    """Substitute `expression` for the name `placeholder` in `template`. Return None if absent."""
    if isinstance(template, cst.Name) and template.value == placeholder:
        return expression
    stack: list[cst.CSTNode] = [template]
    while stack:
        parent = stack.pop()
        for child in get_children(parent):
            if isinstance(child, cst.Name) and child.value == placeholder:
                replacement = (
                    expression.with_changes(lpar=child.lpar, rpar=child.rpar)
                    if child.lpar
                    else expression
                )
                return template.deep_replace(child, parenthesize_if_needed(replacement, parent))
            stack.append(child)
    return None
