"""Choose the position of new code in a body: at the top, or among the fields or methods."""

from collections.abc import Sequence
from itertools import takewhile

import libcst as cst

from kpatch.api.cst_matching import matches_pattern, unwrap_statement

InsertionPoint = tuple[cst.CSTNode, bool]
"""An anchor statement, and whether to insert after it (True) or before it (False)."""


def find_top_position(body: Sequence[cst.CSTNode]) -> InsertionPoint:
    """Return the position at the top of `body`, after its docstring."""
    return body[0], _is_docstring(body[0])


def find_field_position(new: cst.AnnAssign, body: Sequence[cst.CSTNode]) -> InsertionPoint:
    """Return the position after the last field of `body`.

    If `new` has no default, it goes before the first field with a default, as dataclasses require.
    """
    fields = [
        (index, field) for index, statement in enumerate(body) if (field := get_field(statement))
    ]
    if new.value is None:
        fields = list(takewhile(lambda entry: entry[1].value is None, fields))
    if not fields:
        return find_top_position(body)
    last_index = fields[-1][0]
    is_documented = any(map(_is_docstring, body[last_index + 1 : last_index + 2]))
    return body[last_index + is_documented], True


def find_method_position(new: cst.FunctionDef, body: Sequence[cst.CSTNode]) -> InsertionPoint:
    """Return the position after the last method with the same decorators, or at the end."""
    methods = [node for node in body if isinstance(node, cst.FunctionDef)]
    same_decorators = [node for node in methods if matches_pattern(new.decorators, node.decorators)]
    return (same_decorators or body)[-1], True


def get_field(statement: cst.CSTNode) -> cst.AnnAssign | None:
    """Return the annotated assignment in `statement`, or None for any other statement."""
    node = unwrap_statement(statement)
    return node if isinstance(node, cst.AnnAssign) else None


def _is_docstring(statement: cst.CSTNode) -> bool:
    node = unwrap_statement(statement)
    return isinstance(node, cst.Expr) and isinstance(node.value, cst.BaseString)
