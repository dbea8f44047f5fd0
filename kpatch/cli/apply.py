"""The `kpatch apply` command."""

from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import (
    print_json_on_refusal,
    print_removed_patches,
    print_status_json,
)
from kpatch.cli.shared.options import (
    build_context,
    force_option,
    format_examples,
    install_options,
    prune_option,
)
from kpatch.operations.apply import ApplyResult, apply_patches
from kpatch.result import PatchResult


@click.command(
    epilog=format_examples("apply --arch gfx942 --require cache-kernels", "apply --patches fixes")
)
@install_options
@prune_option
@force_option
def run_command(force: bool, as_json: bool, **options: Any) -> None:
    """Apply the selected patches in one transaction: all or none.

    Patches that are already applied remain, unless --skip names them or --prune is passed.
    """
    with print_json_on_refusal(as_json):
        apply_result = apply_patches(build_context(options), force=force)
    for result in apply_result.install_status.results.values():
        terminal.print_progress(f"{result.id}: {_describe_result(result, apply_result)}")
    for old_id, new_ids in apply_result.install_status.renamed.items():
        terminal.print_progress(f"{old_id}: is now {', '.join(new_ids)}")
    print_removed_patches(apply_result.removed)
    if as_json:
        print_status_json(
            apply_result.install_status, changed=apply_result.changed, removed=apply_result.removed
        )
    else:
        terminal.print_line(_format_summary(apply_result))
        terminal.print_line(f"fingerprint: {apply_result.install_status.install.fingerprint}")


def _format_summary(apply_result: ApplyResult) -> str:
    if not apply_result.changed:
        return "Nothing to change."
    if not apply_result.install_status.install.record.applied_ids:
        return "No patch is applied any more."
    return "Patched; run `kpatch verify` to check the result."


def _describe_result(result: PatchResult, apply_result: ApplyResult) -> str:
    if result.id in apply_result.written:
        details = filter(None, [terminal.format_count(len(result.files), "file"), result.reason])
        return f"applied ({'; '.join(details)})"
    if result.status != "applied":
        return f"{result.status} ({result.reason})"
    return (
        "already applied"
        if result.id in apply_result.install_status.catalog.sources
        else result.reason
    )
