"""Plan the library that replaces the changes to csrc/, and the code that loads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kpatch.api.host import Host
from kpatch.api.patch import Patch
from kpatch.api.tree import Tree
from kpatch.errors import KpatchError, format_truncated_list
from kpatch.native import installation
from kpatch.paths import CSRC
from kpatch.planning.native_sources import Analysis, NativeSources, SourceChanges
from kpatch.result import PatchResult, PatchWarning

_WRAPPERS_PATH = "_custom_ops.py"


class Author(NamedTuple):
    """A patch that changes csrc/, and the sources that it changes."""

    patch: Patch
    paths: list[str]


def add_library(
    sources: NativeSources, changes: SourceChanges, authors: Sequence[Author], tree: Tree
) -> None:
    """Add the library for `changes` to `tree`, with its loader and the loader's call."""
    call = tree.module(_WRAPPERS_PATH).statement("current_platform.import_kernels()")
    call.insert_after(f"{installation.LOADER_IMPORT}\n{installation.LOADER_CALL}")
    tree.add(installation.LOADER_PATH, installation.LOADER_SOURCE.read_bytes())
    analysis, torch = sources.analyze_changes(changes), tree.find_package("torch")
    architectures = _get_gpu_architectures(tree.architectures.names)
    target = ", ".join(architectures) or "a GPU architecture, which --arch must name"
    tree.add_built(
        installation.LIBRARY_PATH,
        partial(_build_library, sources, changes, authors),
        recipe=repr((analysis.recipe, architectures, torch and torch.version)),
        summary=f"{format_truncated_list(sorted(changes))} compiled for {target}",
    )
    tree.note(f"for {target}")


def _get_gpu_architectures(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name != "host")


def _build_library(
    sources: NativeSources, changes: SourceChanges, authors: Sequence[Author], host: Host
) -> bytes:
    from kpatch.native.build import build_library

    names = _get_gpu_architectures(host.architectures.names)
    try:
        if not names:
            raise KpatchError(
                f"{format_truncated_list(sorted(changes))} must be compiled, but no GPU "
                "architecture is known.",
                hint="Name one with --arch, such as gfx942 for MI300X or sm_90 for H100.",
            )
        gpu_host = replace(host, architectures=host.architectures._replace(names=names))
        return build_library(sources.directory, changes, gpu_host, [paths for _, paths in authors])
    except KpatchError as error:
        raise add_patch_context(error, [patch for patch, _ in authors]) from None


def add_patch_context(error: KpatchError, patches: Sequence[Patch]) -> KpatchError:
    """Return a copy of `error` that names `patches`, whose changes to csrc/ cannot be built now."""
    hints = [error.hint]
    if names := [patch.path.name for patch in patches if patch.edit_without_csrc]:
        hints.append(
            f"To apply only the rest of {format_truncated_list(names)}, delete its sections for "
            f"{CSRC}/."
        )
    ids = format_truncated_list(patch.id for patch in patches)
    return type(error)(f"{ids}: {error.message}", hint="\n".join(filter(None, hints)))


def describe_refusal(path: str, reason: str) -> str:
    return f"{path} cannot be built: {reason}"


def add_reason(result: PatchResult, text: str) -> PatchResult:
    return replace(result, reason="; ".join(filter(None, [result.reason, text])))


def report_replaced_ops(
    results: dict[str, PatchResult], patch: Patch, authors: Sequence[Author], analysis: Analysis
) -> None:
    """Update `results` if the library of `authors` takes precedence over kernels of `patch`."""
    ops = " and ".join(op for op in patch.replaced_ops if op in analysis.ops)
    if not ops or results[patch.id].status != "pending":
        return
    ids = format_truncated_list(author.patch.id for author in authors)
    results[patch.id] = add_reason(results[patch.id], f"not used for {ops}, which {ids} rebuilds")
    # The warning belongs to the diffs, so that it remains if a later run lacks their files.
    warning = PatchWarning(f"{ids} rebuilds {ops}, so {patch.id} is not used for that.")
    for result in (results[author.patch.id] for author in authors):
        results[result.id] = replace(result, warnings=(*result.warnings, warning))
