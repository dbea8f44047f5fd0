"""Remove the keywords that a grammar does not use. This module does not import vLLM."""

from typing import Any

_ANNOTATIONS = frozenset({"description", "title", "$comment", "default", "examples", "example"})
_BOUNDS = frozenset(
    {"pattern", "format", "multipleOf", "uniqueItems", "exclusiveMinimum", "exclusiveMaximum"}
    | {
        prefix + suffix
        for prefix in ("min", "max")
        for suffix in ("imum", "Length", "Items", "Properties")
    }
)
_VALUE_KEYWORDS = frozenset({"enum", "const"})
_MAPPING_KEYWORDS = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "schemas"}
)


def prune_schema(schema: Any, *, keep_bounds: bool, keep_integers: bool = True) -> Any:
    """Return `schema` without annotations, so that a changed description is not recompiled.

    Without `keep_bounds`, bounds, lengths, patterns and formats are removed too. Without
    `keep_integers`, the type `integer` becomes `number`.
    """
    removed_keywords = _ANNOTATIONS if keep_bounds else _ANNOTATIONS | _BOUNDS

    def copy_node(node: Any, keyword: str = "") -> Any:
        """Copy `node`, which is the value of `keyword`, or a schema if `keyword` is empty."""
        if not isinstance(node, (dict, list)):
            is_widened = keyword == "type" and node == "integer" and not keep_integers
            return "number" if is_widened else node
        child_keyword = keyword if keyword in _VALUE_KEYWORDS else ""
        if isinstance(node, list):
            return [
                copy_node(item, keyword if keyword == "type" else child_keyword) for item in node
            ]
        if child_keyword or keyword in _MAPPING_KEYWORDS:
            return {key: copy_node(item, child_keyword) for key, item in node.items()}
        return {
            key: copy_node(item, key) for key, item in node.items() if key not in removed_keywords
        }

    return copy_node(schema)
