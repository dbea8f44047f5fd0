"""The `kpatch diff` command."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import print_json_on_refusal, print_status_json
from kpatch.cli.shared.options import build_context, format_examples, install_options, prune_option
from kpatch.diffs.file_diffs import FileDiff
from kpatch.operations.diff import preview_edits, preview_patches


@click.command(
    epilog=format_examples(
        "diff --stat",
        "diff --no-runtime > review.diff",
        "diff vllm/v1 '*/serving.py'",
        "diff --edits",
    )
)
@click.argument("patterns", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@install_options
@prune_option
@click.option("--edits", is_flag=True, help="Show the manual edits of all files instead.")
@click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")
@click.option(
    "--no-runtime", is_flag=True, help="Summarize kpatch's own run-time files in one line."
)
@click.option("--no-pager", is_flag=True, help="Do not use a pager on a terminal.")
@click.option(
    "--exit-code",
    is_flag=True,
    help="Exit 1 if `apply` would change something, or if --edits finds an edit.",
)
def run_command(
    patterns: tuple[str, ...],
    edits: bool,
    stat: bool,
    no_runtime: bool,
    no_pager: bool,
    exit_code: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show the changes that `apply` would write, or has written.

    Each hunk's @@ line names the patches that make it. PATH restricts the output to a file, a
    directory or a glob. If a patched file has a manual edit, show that edit instead, and exit 1.
    """
    with print_json_on_refusal(as_json):
        context = build_context(options)
        prefix = f"{context.target.package_directory.parent}/"
        patterns = tuple(pattern.removeprefix(prefix) for pattern in patterns)
        preview = (
            preview_edits(context, patterns)
            if edits
            else preview_patches(context, patterns, with_runtime=not no_runtime)
        )
    if as_json:
        text = b"".join(diff.text for diff in preview.diffs).decode(errors="replace")
        counts = [
            {"path": diff.path, "added": diff.added, "removed": diff.removed}
            for diff in preview.diffs
        ]
        print_status_json(preview.install_status, diff=text, stat=counts)
    else:
        with terminal.page_output(is_enabled=not no_pager):
            (_print_stat if stat else terminal.print_diff)(preview.diffs)
    if preview.blocking_error:
        raise preview.blocking_error
    if exit_code and preview.has_pending_changes:
        sys.exit(1)


def _print_stat(diffs: Sequence[FileDiff]) -> None:
    rows = [
        (diff.path, "| " + (diff.summary or f"+{diff.added} -{diff.removed}")) for diff in diffs
    ]
    added, removed = sum(diff.added for diff in diffs), sum(diff.removed for diff in diffs)
    files = terminal.format_count(len(diffs), "file")
    terminal.print_table(rows)
    terminal.print_line(f"{files} changed, {added} insertions(+), {removed} deletions(-)")
