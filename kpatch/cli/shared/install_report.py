"""The report fields and output that all commands on an install share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from kpatch.cli.shared import terminal
from kpatch.environment.package import Package
from kpatch.operations.preconditions import WriteRefusedError
from kpatch.paths import VLLM, split_path
from kpatch.planning.status import InstallStatus
from kpatch.result import PatchResult
from kpatch.store.install import Install


def serialize_patch(result: PatchResult) -> dict[str, object]:
    return {
        "id": result.id,
        "status": result.status,
        "reason": result.reason,
        "files": result.files,
    }


def get_other_packages(install: Install, results: Iterable[PatchResult]) -> list[Package]:
    """Return the installed packages other than vLLM that are patched, or will be."""
    names = {split_path(path)[0] for result in results for path in result.files}
    names = names.union(install.replicas.patched_packages) - {VLLM}
    return list(filter(None, map(install.environment.find_package, sorted(names))))


def serialize_install(
    install: Install, results: Sequence[PatchResult], warnings: Sequence[str]
) -> dict[str, object]:
    return {
        "vllm": {"version": install.version, "path": str(install.target.package_directory)},
        "packages": {
            package.name: {"version": package.version, "path": str(package.directory)}
            for package in get_other_packages(install, results)
        },
        "patches": list(map(serialize_patch, results)),
        "fingerprint": install.fingerprint,
        "interrupted": install.is_interrupted,
        "stale": install.is_stale,
        "edited": install.get_paths_by_condition("edited"),
        "warnings": list(warnings),
    }


def serialize_status(install_status: InstallStatus) -> dict[str, object]:
    warnings = install_status.warnings + install_status.install.get_problems()
    return serialize_install(install_status.install, install_status.reported_results, warnings)


def print_status_json(install_status: InstallStatus, **extra_fields: object) -> None:
    terminal.print_json({**serialize_status(install_status), **extra_fields})


@contextmanager
def print_json_on_refusal(as_json: bool) -> Iterator[None]:
    """If `as_json` is set, print the patch states that caused a `WriteRefusedError` as JSON."""
    try:
        yield
    except WriteRefusedError as error:
        if as_json:
            print_status_json(error.install_status)
        raise


def print_removed_patches(patch_ids: Iterable[str]) -> None:
    for patch_id in patch_ids:
        terminal.print_progress(f"{patch_id}: reverted")
