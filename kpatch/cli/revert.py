"""The `kpatch revert` command."""

from collections.abc import Mapping
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import print_removed_patches, serialize_install
from kpatch.cli.shared.options import build_context, force_option, format_examples, install_options
from kpatch.environment.package import get_display_name
from kpatch.errors import format_truncated_list
from kpatch.operations.revert import compute_states_after_revert, revert_patches
from kpatch.store.local_changes import EditKind


@click.command(epilog=format_examples("revert", "revert --only length-flush"))
@install_options
@force_option
def run_command(force: bool, as_json: bool, **options: Any) -> None:
    """Restore vLLM's original files, and remove the added files.

    With --only or --skip, the other patches remain. The config file's selection is ignored.
    """
    context = build_context(options, use_config_selection=False)
    revert_result = revert_patches(context, force=force)
    print_removed_patches(revert_result.removed)
    if as_json:
        common_fields = serialize_install(
            revert_result.install, compute_states_after_revert(context, revert_result), []
        )
        compared_packages = [
            changes for changes in revert_result.differences.values() if changes is not None
        ]
        differing_paths = (
            [path for changes in compared_packages for path in changes]
            if compared_packages
            else None
        )
        extra_fields = {
            "changed": revert_result.changed,
            "removed": revert_result.removed,
            "differing": differing_paths,
        }
        terminal.print_json({**common_fields, **extra_fields})
    elif revert_result.is_partial:
        terminal.print_line(
            f"Still applied: {', '.join(revert_result.install.record.applied_ids) or 'none'}"
        )
    elif not revert_result.changed:
        terminal.print_line("Nothing to revert.")
    else:
        for package, differences in revert_result.differences.items():
            terminal.print_line(
                f"{get_display_name(package)} is {_describe_differences(differences)}."
            )


def _describe_differences(differences: Mapping[str, EditKind] | None) -> str:
    if differences is None:
        return "restored. It has no RECORD, so its files could not be compared"
    if modified_paths := [path for path, kind in differences.items() if kind != "deleted"]:
        path_list = format_truncated_list(modified_paths)
        return f"restored. These files differ from its RECORD: {path_list}"
    if differences:
        path_list = format_truncated_list(differences)
        return f"as it was shipped, except for missing files: {path_list}"
    return "as it was shipped"
