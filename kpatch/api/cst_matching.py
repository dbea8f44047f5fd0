"""Traverse and compare libcst nodes, ignoring whitespace, comments and punctuation.

libcst's visitors and matchers are ten times slower, because they rebuild every visited node.
"""

import dataclasses
from collections.abc import Sequence
from functools import cache

import libcst as cst

_FORMATTING_FIELDS = frozenset(
    {"lpar", "rpar", "lbracket", "rbracket", "lbrace", "rbrace", "start", "end"}
    | {"comma", "semicolon", "dot", "equal", "colon", "first_colon", "second_colon"}
    | {"leading_lines", "lines_after_decorators", "header", "footer", "indent"}
)
_LITERALS = (cst.SimpleString, cst.ConcatenatedString, cst.Integer, cst.Float)
# If a pattern omits one of these clauses, it matches nodes with or without the clause.
_OPTIONAL_CLAUSES = frozenset({"orelse", "finalbody", "decorators", "returns"})


@cache
def get_semantic_fields(node_type: type[cst.CSTNode]) -> tuple[str, ...]:
    """Return the names of the fields of `node_type`, except those that only store formatting."""
    names = (field.name for field in dataclasses.fields(node_type))
    return tuple(
        name for name in names if name not in _FORMATTING_FIELDS and "whitespace" not in name
    )


@cache
def is_node_subclass(node_type: type[cst.CSTNode], base: type[cst.CSTNode]) -> bool:
    """Return `issubclass(node_type, base)`, from a cache.

    libcst's node types are abstract base classes, so `isinstance` would dominate a traversal.
    """
    return issubclass(node_type, base)


def get_children(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the direct children of `node`, except whitespace, comments and punctuation."""
    children: list[cst.CSTNode] = []
    for name in get_semantic_fields(type(node)):
        value = getattr(node, name)
        if isinstance(value, (tuple, list)):
            children += value
        elif value is not None and not isinstance(value, (str, bool, cst.MaybeSentinel)):
            children.append(value)
    return children


def unwrap_statement(statement: cst.CSTNode) -> cst.CSTNode:
    """Return the statement inside a one-statement line, or any other node unchanged."""
    if isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1:
        return statement.body[0]
    return statement


def is_equivalent(left: cst.CSTNode, right: cst.CSTNode) -> bool:
    """Return whether two nodes differ only in formatting.

    Both directions are matched, because the pattern `f()` also matches `f(1)`.
    """
    return matches_pattern(left, right) and matches_pattern(right, left)


def matches_pattern(pattern: object, node: object) -> bool:
    """Return whether `node` has the structure of `pattern`, in which `...` is a wildcard."""
    if isinstance(pattern, cst.Ellipsis):
        return node is not None
    if isinstance(pattern, cst.Name):
        return isinstance(node, cst.Name) and pattern.value == node.value
    if isinstance(pattern, _LITERALS) and isinstance(node, _LITERALS):
        value = pattern.evaluated_value
        # The value is None for a concatenation with an f-string, which is compared part by part.
        if value is not None:
            return type(value) is type(node.evaluated_value) and value == node.evaluated_value
    if isinstance(pattern, cst.BaseSuite) and isinstance(node, cst.BaseSuite):
        return _matches_block(_flatten_statements(pattern), _flatten_statements(node))
    if isinstance(pattern, cst.Assign) and isinstance(node, cst.AnnAssign):
        targets = [target.target for target in pattern.targets]
        return matches_pattern(targets, [node.target]) and matches_pattern(
            pattern.value, node.value
        )
    if isinstance(pattern, (tuple, list)) and isinstance(node, (tuple, list)):
        return len(pattern) == len(node) and all(map(matches_pattern, pattern, node))
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, cst.Call) and isinstance(node, cst.Call):
        return matches_pattern(pattern.func, node.func) and _matches_arguments(
            pattern.args, node.args
        )
    if not isinstance(pattern, cst.CSTNode):
        return pattern == node
    return all(
        matches_pattern(getattr(pattern, name), getattr(node, name))
        for name in get_semantic_fields(type(pattern))
        if name not in _OPTIONAL_CLAUSES or getattr(pattern, name)
    )


def _matches_arguments(pattern_args: Sequence[cst.Arg], call_args: Sequence[cst.Arg]) -> bool:
    """Return whether `call_args` match. Keywords may be in any order, and extras are allowed."""
    leading = [argument for argument in pattern_args if not argument.keyword]
    if leading and isinstance(leading[-1].value, cst.Ellipsis):
        leading.pop()
    positional = [argument for argument in call_args if not argument.keyword]
    return matches_pattern(leading, positional[: len(leading)]) and all(
        any(matches_pattern(keyword, argument) for argument in call_args)
        for keyword in pattern_args
        if keyword.keyword
    )


def _flatten_statements(block: cst.BaseSuite) -> list[cst.CSTNode]:
    statements: list[cst.CSTNode] = []
    for statement in block.body:
        statements += (
            statement.body if isinstance(statement, cst.SimpleStatementLine) else [statement]
        )
    return statements


def _matches_block(patterns: list[cst.CSTNode], statements: list[cst.CSTNode]) -> bool:
    if not patterns:
        return not statements
    first, *rest = patterns
    if isinstance(first, cst.Expr) and isinstance(first.value, cst.Ellipsis):
        return any(_matches_block(rest, statements[start:]) for start in range(len(statements) + 1))
    return (
        bool(statements)
        and matches_pattern(first, statements[0])
        and _matches_block(rest, statements[1:])
    )
