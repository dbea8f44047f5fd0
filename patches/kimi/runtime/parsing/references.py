"""Resolves `$ref` within one JSON schema. External schemas are never fetched."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

_ROOT_URI = "file:///"  # any scheme that `urljoin` supports would work
_VALUE_KEYWORDS = ("enum", "const")


class ReferenceResolver:
    """Resolves the references within the schema `root`."""

    def __init__(self, root: object) -> None:
        self._root = root
        dialect = root.get("$schema") if isinstance(root, Mapping) else None
        dialect = dialect if isinstance(dialect, str) else ""
        self._is_draft_7_or_older = "/draft-0" in dialect
        self._id_keyword = "id" if "/draft-03" in dialect or "/draft-04" in dialect else "$id"

    def has_exclusive_ref(self, schema: Mapping[str, Any]) -> bool:
        """Return whether `schema` has a `$ref` that overrides its siblings, as up to draft 7."""
        return self._is_draft_7_or_older and "$ref" in schema

    def resolve_reference(self, schema: Mapping[str, Any]) -> object:
        """Return the target of the `$ref` in `schema`, or None if it is absent or unresolvable."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        uri, _, fragment = reference.partition("#")
        base_uris, schemas_by_uri = self._index
        # Schema generators embed a schema with an `$id` in another one, but still write its
        # references relative to the root. The root is therefore the fallback base.
        for base in (
            base_uris.get(id(schema), _ROOT_URI),
            base_uris.get(id(self._root), _ROOT_URI),
        ):
            anchor, *pointer_segments = unquote(fragment).split("/")
            target = _resolve_pointer(
                schemas_by_uri.get((_join_uri(base, uri), anchor)), pointer_segments
            )
            if target is not None:
                return target
        return None

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[tuple[str, str], object]]:
        """The base URI of each subschema by `id()`, and the subschemas by URI and anchor."""
        base_uris: dict[int, str] = {}
        schemas_by_uri: dict[tuple[str, str], object] = {(_ROOT_URI, ""): self._root}
        stack = [(self._root, _ROOT_URI)]
        while stack:
            node, base = stack.pop()
            if isinstance(node, list):
                stack += [(item, base) for item in node]
            elif isinstance(node, Mapping) and id(node) not in base_uris:
                if isinstance(
                    schema_id := node.get(self._id_keyword), str
                ) and not self.has_exclusive_ref(node):
                    uri, _, anchor = schema_id.partition("#")
                    base = _join_uri(base, uri)
                    schemas_by_uri.setdefault((base, anchor), node)
                for keyword in ("$anchor", "$dynamicAnchor"):
                    if isinstance(node.get(keyword), str):
                        schemas_by_uri.setdefault((base, node[keyword]), node)
                base_uris[id(node)] = base
                stack += [
                    (value, base) for key, value in node.items() if key not in _VALUE_KEYWORDS
                ]
        return base_uris, schemas_by_uri


def _join_uri(base: str, uri: str) -> str:
    with contextlib.suppress(ValueError):
        return urljoin(base, uri)
    return uri


def _resolve_pointer(node: object, pointer_segments: list[str]) -> object:
    for segment in pointer_segments:
        if isinstance(node, Mapping):
            node = node.get(segment.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and segment.isdecimal() and len(segment) < 10:
            node = node[int(segment)] if int(segment) < len(node) else None
        else:
            return None
    return node
