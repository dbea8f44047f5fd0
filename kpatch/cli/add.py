"""The `kpatch add` command."""

from typing import Any

import click

from kpatch.cli.rebase import format_continue_command, print_conflicts, serialize_rebase
from kpatch.cli.shared import terminal
from kpatch.cli.shared.options import (
    build_config,
    build_save_context,
    format_examples,
    install_options,
)
from kpatch.errors import CommandFailedError, KpatchError
from kpatch.operations.add.download import parse_source
from kpatch.operations.add.run import AddOptions, AddResult, add_diff

_MAX_TIMEOUT_SECONDS = 86_400


@click.command(
    epilog=format_examples(
        "add 12345 --patches fixes", "add fix.diff --patches fixes --name 20-fix"
    )
)
@click.argument("source")
@install_options
@click.option(
    "--name",
    metavar="NAME",
    help="The patch id. Default: pr-NUMBER, or the file name without its extension.",
)
@click.option(
    "--base",
    metavar="RELEASE",
    multiple=True,
    help="The release that the diff was made for: a version, a wheel or a directory. Default: try "
    "recent releases.",
)
@click.option(
    "--timeout", metavar="SECONDS", default=60.0, help="The download timeout. Default: 60."
)
def run_command(
    source: str,
    name: str | None,
    base: tuple[str, ...],
    timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Add a diff to your patches from a vLLM pull request number, a URL or a file.

    The diff is saved as NAME.patch in the last --patches directory, and is not applied. If it
    applies only to another release, it is rebased from that release to the target.
    """
    if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise KpatchError(
            f"--timeout {timeout:g} is out of range.",
            hint=f"Pass a value greater than 0 and at most {_MAX_TIMEOUT_SECONDS} seconds.",
        )
    diff_source, config = parse_source(source), build_config(options)
    if name is None and not diff_source.name:
        raise KpatchError(
            f"Cannot derive a patch name from {diff_source.label}.", hint="Pass --name."
        )
    patch_name = (
        diff_source.name if name is None else name.removesuffix(".patch").removesuffix(".diff")
    )
    context, _ = build_save_context(options)
    result = add_diff(
        context,
        AddOptions(
            diff_source,
            patch_name,
            config.patches,
            base,
            timeout,
            config.allow_partial,
            writes_partial_header=options["allow_partial"],
        ),
    )
    status, reason = _get_added_state(result)
    if as_json:
        saved_path = str(result.path) if result.is_saved else None
        patch_fields = {"id": patch_name, "path": saved_path, "source": diff_source.label}
        terminal.print_json(
            {
                "vllm": {
                    "version": result.install.version,
                    "path": str(context.target.package_directory),
                },
                "added": {**patch_fields, "status": status, "reason": reason},
                "rebase": result.rebase_result and serialize_rebase(result.rebase_result),
            }
        )
    else:
        terminal.print_table([(patch_name, status, reason)])
        if result.rebase_result:
            print_conflicts(result.rebase_result)
        if result.is_saved:
            message = f"Added as {config.patches[-1] / result.path.name}."
            terminal.print_line(
                f"{message} Next: `kpatch apply`." if status == "pending" else message
            )
    if status == "drift" and result.rebase_result and result.rebase_result.is_in_progress:
        raise CommandFailedError(
            f"{patch_name} is not saved until you resolve the conflict.",
            hint=(
                f"Edit the files, then run `{format_continue_command(options)}`. To discard the "
                "diff, use --abort instead of --continue."
            ),
        )
    if status == "drift":
        raise CommandFailedError(
            f"{patch_name} conflicts with the other patches.", hint="Nothing was saved."
        )


def _get_added_state(result: AddResult) -> tuple[str, str]:
    """Return the state and reason of the new patch, as `kpatch status` would report them."""
    if result.rebase_result is None:
        return result.planned.status, result.planned.reason
    patches, from_version = result.rebase_result.patches, f"from {result.rebase_result.old.version}"
    if conflicts := [f"{patch.id}: {patch.reason}" for patch in patches if not patch.is_resolved]:
        return "drift", f"the rebase {from_version} has a conflict: {'; '.join(conflicts)}"
    added_patch = next(patch for patch in patches if patch.id == result.planned.id)
    reason = "; ".join(filter(None, [f"rebased {from_version}", added_patch.reason]))
    return "upstream" if added_patch.status == "upstream" else "pending", reason
