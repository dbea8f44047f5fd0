"""Load a unified diff as a patch."""

from dataclasses import replace
from functools import partial

from kpatch.api.patch import Patch
from kpatch.api.tree import Tree
from kpatch.diffs.apply import apply_changes
from kpatch.diffs.line_mapping import FileHistory
from kpatch.diffs.parser import Diff, read_diff
from kpatch.diffs.path_resolver import ResolvedDiff, get_display_name, resolve_paths
from kpatch.diffs.repository_layout import is_native_build_path
from kpatch.discovery.directory_scan import PatchSource
from kpatch.errors import Drift, KpatchError, Upstream, format_truncated_list
from kpatch.paths import CSRC, split_path


def load_diff(source: PatchSource, *, allow_partial: bool) -> Patch:
    return create_diff_patch(source.id, read_diff(source.path), allow_partial=allow_partial)


def create_diff_patch(patch_id: str, diff: Diff, *, allow_partial: bool) -> Patch:
    """Return a patch that applies `diff`, with the metadata from its header.

    With `allow_partial` or the header `Partial: yes`, parts that cannot take effect in an installed
    wheel are skipped.
    """
    header = diff.header
    allow_partial = allow_partial or header.is_partial
    reduced_edit = partial(_apply_diff, replace(diff, ignores_csrc=True), True)
    return Patch(
        patch_id,
        diff.path,
        partial(_apply_diff, diff, allow_partial),
        why=header.why,
        edits=", ".join(dict.fromkeys(map(get_display_name, diff.changes))),
        upstream=header.upstream,
        remove_when=header.remove_when,
        requires=header.requires,
        after=header.after,
        edit_without_csrc=reduced_edit if allow_partial else None,
    )


class _TreeFiles:
    """Gives the diff code access to the files of all packages, by full path."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def has_package(self, name: str) -> bool:
        return self._tree.find_package(name) is not None

    def read_file(self, path: str) -> bytes | None:
        tree, relative_path = self._split_path(path)
        return tree.read_bytes(relative_path) if tree.exists(relative_path) else None

    def find_files_by_name(self, package: str, name: str) -> list[str]:
        tree = self._tree.find_package(package)
        paths = (f"{package}/{path}" for path in tree.paths()) if tree else ()
        return [path for path in paths if path.endswith(f"/{name}")]

    def get_history(self, path: str) -> FileHistory:
        tree, relative_path = self._split_path(path)
        original, authors = tree.history(relative_path)
        built_in = frozenset(author for author, is_built_in in authors if is_built_in)
        user_patches = frozenset(author for author, is_built_in in authors if not is_built_in)
        return FileHistory(tree.version, original, built_in, user_patches)

    def write_file(self, path: str, data: bytes | None) -> None:
        tree, relative_path = self._split_path(path)
        if data is None:
            tree.delete(relative_path)
        else:
            tree.write(relative_path, data)

    def _split_path(self, path: str) -> tuple[Tree, str]:
        package, relative_path = split_path(path)
        return self._tree.package(package), relative_path


def _apply_diff(diff: Diff, allow_partial: bool, tree: Tree) -> None:
    packages = _TreeFiles(tree)
    resolved = resolve_paths(diff, packages)
    for name in resolved.missing_packages:
        tree.package(name)  # This raises Inapplicable.
    _require_effect(diff, resolved, allow_partial)
    if resolved.skipped:
        tree.note(f"skipped {format_truncated_list(resolved.skipped)}")
    if resolved.ineffective:
        tree.warn(
            f"{diff.path.name} is applied without its part for "
            f"{format_truncated_list(resolved.ineffective)}."
        )
    applied = apply_changes(
        diff, resolved.changes, packages.read_file, get_history=packages.get_history
    )
    if not applied.files:
        raise Upstream("the code already contains this change")
    if applied.already_applied_count:
        tree.note(f"{applied.already_applied_count} of its changes were already present")
    for path, data in applied.files.items():
        packages.write_file(path, data)


def _require_effect(diff: Diff, resolved: ResolvedDiff, allow_partial: bool) -> None:
    """Raise KpatchError if all or, without `allow_partial`, part of `diff` has no effect."""
    if diff.ignores_csrc and not resolved.changes:
        raise Drift(f"it changes only {CSRC}/")
    build_hint = ""
    if any(map(is_native_build_path, resolved.ineffective)):
        build_hint = (
            f"kpatch compiles a change to vLLM's {CSRC}/ only if it edits text files, and leaves "
            "CMakeLists.txt, cmake/ and setup.py unchanged. "
        )
    if not resolved.changes:
        names = [*resolved.ineffective, *resolved.skipped] or map(get_display_name, diff.changes)
        raise KpatchError(
            f"{diff.path}:1: nothing in this diff can change an installed package; "
            f"it changes only {format_truncated_list(names)}.",
            hint=(
                f"{build_hint}Only a package's text files can be patched. Start the path of a "
                "new file with its package name, as in vllm/new.py."
            ),
        )
    if resolved.ineffective and not allow_partial:
        raise KpatchError(
            f"{diff.path}:{min(resolved.ineffective.values())}: the part for "
            f"{format_truncated_list(resolved.ineffective)} cannot take effect in an installed "
            "wheel.",
            hint=f"{build_hint}Build it from source. To apply only the rest of the diff, add the "
            "line `Partial: yes` at its top, or pass --allow-partial.",
        )
