"""Add the AITER modules that a patch affects to its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kpatch.environment.compiled_extensions import is_native_source
from kpatch.errors import Drift, format_truncated_list
from kpatch.result import PatchResult
from kpatch.store.aiter_modules import ModuleUpdate, SourceHashes, is_build_input
from kpatch.store.install import Install


def describe_aiter_modules(
    result: PatchResult, install: Install, files: Mapping[str, bytes | None]
) -> PatchResult:
    """Name the modules in the reason of `result`. `files` has every patched file's content."""
    if not (modules := _find_patch_modules(result, install, files)):
        return result
    notes = [result.reason, f"removes {format_truncated_list(list(modules))} for AITER to rebuild"]
    used_paths = {path for sources in modules.values() for path in sources}
    sources = filter(is_native_source, filter(is_build_input, result.files))
    if unused_paths := [path for path in sources if path not in used_paths]:
        notes.append(f"no AITER module uses {format_truncated_list(unused_paths)}")
    return replace(result, reason="; ".join(filter(None, notes)))


def mark_stale_modules(
    result: PatchResult, install: Install, files: Mapping[str, bytes | None], update: ModuleUpdate
) -> PatchResult:
    """Change an `applied` result to `pending` if `update` removes one of its modules."""
    stale_modules = update.stale_modules.intersection(_find_patch_modules(result, install, files))
    if result.status != "applied" or not stale_modules:
        return result
    names = format_truncated_list(sorted(stale_modules))
    reason = f"AITER must rebuild {names} from the patched sources; `kpatch apply` removes it"
    return replace(result, status="pending", reason=reason)


def _find_patch_modules(
    result: PatchResult, install: Install, files: Mapping[str, bytes | None]
) -> dict[str, SourceHashes]:
    try:
        modules = (
            install.find_aiter_modules(files) if any(map(is_build_input, result.files)) else {}
        )
    except Drift:  # `check_aiter_sources` reports it.
        return {}
    return {name: paths for name, paths in modules.items() if paths.keys() & result.files}
