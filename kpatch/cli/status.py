"""The `kpatch status` command."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import get_other_packages, print_status_json
from kpatch.cli.shared.options import build_context, format_examples, install_options
from kpatch.errors import CommandFailedError, format_truncated_list
from kpatch.operations.status import get_status
from kpatch.planning.status import InstallStatus
from kpatch.result import PatchResult

_MAX_PURPOSE_LENGTH = 200


@click.command(epilog=format_examples("status", "status --edits", "status --python EXE --json"))
@install_options
@click.option("--edits", is_flag=True, help="Also list every file that differs from RECORD.")
def run_command(edits: bool, as_json: bool, **options: Any) -> None:
    """Show each patch's state, and the install's fingerprint."""
    install_status, blocking_error, manual_edits = get_status(
        build_context(options), with_edits=edits
    )
    if as_json:
        serialized_edits = [
            {"path": path, "kind": kind} for path, kind in (manual_edits or {}).items()
        ]
        print_status_json(install_status, **({"edits": serialized_edits} if edits else {}))
    else:
        _print_states(install_status, manual_edits)
    if blocking_error:
        raise CommandFailedError(
            blocking_error.message if as_json else _summarize_error(install_status, blocking_error),
            hint=blocking_error.hint.removeprefix("Nothing was written.").strip(),
        )


def _print_states(install_status: InstallStatus, edits: Mapping[str, str] | None) -> None:
    install, results = install_status.install, install_status.reported_results
    terminal.print_line(install.title)
    for package in get_other_packages(install, results):
        terminal.print_line(f"{package.name} {package.version} at {package.directory}")
    rows = [
        (result.id, result.status, _format_details(install_status, result)) for result in results
    ]
    terminal.print_table([("PATCH", "STATE", "REASON"), *rows])
    if edits:
        terminal.print_line("Edits that no patch made (`kpatch diff --edits` shows them):")
        terminal.print_table([(f"  {kind}", path) for path, kind in edits.items()], no_wrap=True)
    elif edits is not None:
        terminal.print_line("No file was edited manually.")
    terminal.print_line(f"fingerprint: {install.fingerprint}")
    terminal.print_line(_format_summary(install_status))


def _format_details(install_status: InstallStatus, result: PatchResult) -> str:
    """Return the patch's reason. For a new pending patch, also describe its purpose.

    Planning has already loaded such a patch, so reading its description costs nothing.
    """
    if result.status != "pending" or result.id in install_status.install.record.applied_ids:
        return result.reason
    description = install_status.catalog.load_patch(result.id).why
    purpose = " ".join(re.split(r"\n\s*\n|(?<=[.!?])\s*\n", description, maxsplit=1)[0].split())
    if len(purpose) > _MAX_PURPOSE_LENGTH:
        purpose = purpose[:_MAX_PURPOSE_LENGTH].rpartition(" ")[0] + " ..."
    purpose = purpose or f"changes {format_truncated_list(result.files, 3) or 'no file'}"
    return f"{purpose.rstrip('.')} ({result.reason})" if result.reason else purpose.rstrip(".")


def _format_summary(install_status: InstallStatus) -> str:
    states = Counter[str](result.status for result in install_status.reported_results)
    order = ("applied", "pending", "upstream", "inapplicable", "drift")
    counts = ", ".join(f"{states[state]} {state}" for state in order if states[state])
    total = terminal.format_count(len(install_status.reported_results), "patch", "patches")
    summary = f"{total}: {counts}." if counts else "No patch is selected."
    evaluation = install_status.write_evaluation
    should_apply = (
        evaluation.can_write
        and not evaluation.can_serve
        and not install_status.install.get_problems()
    )
    return f"{summary} Next: `kpatch apply`." if should_apply else summary


def _summarize_error(install_status: InstallStatus, blocking_error: CommandFailedError) -> str:
    """Return the error message without the reasons, which the table already shows."""
    blockers = install_status.write_evaluation.blockers
    if not blockers or install_status.install.has_interrupted_capture:
        return blocking_error.message
    return f"`apply` would fail on {format_truncated_list([result.id for result in blockers])}."
