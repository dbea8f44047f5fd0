"""Load a TOML patch that adds whole files, or replaces files that match a pinned hash."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kpatch.api.patch import Patch
from kpatch.api.tree import Tree
from kpatch.diffs.repository_layout import (
    SOURCE_ROOTS,
    is_build_path,
    is_ignorable_path,
    is_vllm_directory,
)
from kpatch.discovery.directory_scan import PatchSource
from kpatch.discovery.tomlfile import build_toml_error, get_strings, read_toml, reject_unknown_keys
from kpatch.errors import Drift, KpatchError, Upstream
from kpatch.paths import compute_sha256, is_patchable, split_path

_EXAMPLES = {
    "replace": 'Give each [[replace]] path = "vllm/...", with = "FILE" and sha256 = ["..."].',
    "add": 'Give each [[add]] path = "vllm/..." and with = "FILE".',
}


class _ReplacementFile(NamedTuple):
    path: str
    content: bytes
    original_hashes: tuple[str, ...]
    """The SHA-256 hashes of the files that it may replace. Empty for an added file."""
    upstream_hashes: tuple[str, ...]


def load_replacement(source: PatchSource) -> Patch:
    """Parse and validate the TOML file of `source`, and return its patch."""
    document = read_toml(source.path)
    reject_unknown_keys(source.path, document, ("why", "upstream", "remove-when", *_EXAMPLES))
    files = [
        _parse_table(source.path, table_name, table)
        for table_name in _EXAMPLES
        for table in _get_tables(source.path, document, table_name)
    ]
    if not files:
        hint = " ".join(_EXAMPLES.values())
        raise build_toml_error(
            source.path, "replace", "expected a [[replace]] or [[add]] table, found none.", hint
        )
    paths = Counter(file.path for file in files)
    for path, count in paths.items():
        if count > 1:
            raise build_toml_error(
                source.path,
                path,
                f"{path} is replaced or added twice.",
                "Remove one of the tables.",
            )
    return Patch(
        source.id,
        source.path,
        partial(_apply_replacements, source.path, files),
        why=str(document.get("why", "")).strip(),
        edits=", ".join(paths),
        upstream=str(document.get("upstream", "")),
        remove_when=str(document.get("remove-when", "")),
    )


def _get_tables(manifest: Path, document: dict[str, Any], table_name: str) -> list[dict[str, Any]]:
    value = document.get(table_name, [])
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise build_toml_error(
            manifest,
            table_name,
            f"`{table_name}` must be a table or an array of tables.",
            _EXAMPLES[table_name],
        )
    return tables


def _parse_table(manifest: Path, table_name: str, table: dict[str, Any]) -> _ReplacementFile:
    hash_keys = ("sha256",) if table_name == "replace" else ()
    reject_unknown_keys(manifest, table, ("path", "with", *hash_keys, "upstream-sha256"))
    path, file, example = table.get("path"), table.get("with"), _EXAMPLES[table_name]
    if not isinstance(path, str) or not isinstance(file, str):
        raise build_toml_error(manifest, f"{table_name}]", "`path` or `with` is missing.", example)
    package, relative_path = split_path(path)
    is_repository_path = (
        is_ignorable_path([path]) or is_build_path([path]) or package in SOURCE_ROOTS
    )
    if not package.isidentifier() or is_repository_path or not is_patchable(relative_path):
        raise _build_outside_error(manifest, path)
    if not os.path.isfile(manifest.parent / file):
        raise build_toml_error(
            manifest, file, f"there is no file {manifest.parent / file}.", example
        )
    original_hashes = _get_hashes(manifest, table, "sha256")
    if hash_keys and not original_hashes:
        raise build_toml_error(
            manifest,
            path,
            f"the replacement of {path} is not pinned to an original.",
            f'Add sha256 = ["..."], from `sha256sum {path}` on an unpatched install. '
            "For a new file, write [[add]] instead of [[replace]].",
        )
    content = (manifest.parent / file).read_bytes()
    return _ReplacementFile(
        path, content, original_hashes, _get_hashes(manifest, table, "upstream-sha256")
    )


def _build_outside_error(manifest: Path, path: str) -> KpatchError:
    return build_toml_error(
        manifest,
        path,
        f"{path!r} is not a file inside vllm/ or another package.",
        "Start the path with the package's name, as in vllm/envs.py.",
    )


def _get_hashes(manifest: Path, table: dict[str, Any], key: str) -> tuple[str, ...]:
    values = get_strings(manifest, table, key)
    for value in values:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
            raise build_toml_error(
                manifest, value, f"{value!r} is not a SHA-256 hash.", "Use `sha256sum`."
            )
    return tuple(value.lower() for value in values)


def _apply_replacements(manifest: Path, files: list[_ReplacementFile], tree: Tree) -> None:
    for file in files:
        package, _ = split_path(file.path)
        if is_vllm_directory(package) and not tree.find_package(package):
            raise _build_outside_error(manifest, file.path)
        tree.package(package)  # A missing package makes the whole patch inapplicable.
    writes, mismatches = [], []
    for file in files:
        package, relative_path = split_path(file.path)
        package_tree = tree.package(package)
        actual_hash = (
            compute_sha256(package_tree.read_bytes(relative_path))
            if package_tree.exists(relative_path)
            else None
        )
        if actual_hash in (compute_sha256(file.content), *file.upstream_hashes):
            continue
        if actual_hash in (file.original_hashes or [None]):
            writes.append((package_tree, relative_path, file.content))
        else:
            mismatches.append(_describe_mismatch(manifest, file, actual_hash))
    if mismatches:
        raise Drift("; ".join(mismatches))
    if not writes:
        raise Upstream("the files already contain this change")
    for package_tree, relative_path, content in writes:
        package_tree.write(relative_path, content)


def _describe_mismatch(manifest: Path, file: _ReplacementFile, actual_hash: str | None) -> str:
    if actual_hash is None:
        return f"expected the source file {file.path}, found none"
    if not file.original_hashes:
        return (
            f"expected to add {file.path}, found another file there, with sha256 {actual_hash}; "
            "compare the files, then set that hash as upstream-sha256 or pin it in a [[replace]]"
        )
    return (
        f"{file.path} matches no hash that {manifest.name} pins: found sha256 "
        f"{actual_hash}; compare the files, then pin that hash or update the replacement"
    )
