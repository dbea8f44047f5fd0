"""The `kpatch matrix` command."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import serialize_patch
from kpatch.cli.shared.markdown import format_markdown_table
from kpatch.cli.shared.options import (
    build_catalog,
    build_config,
    format_examples,
    selection_options,
)
from kpatch.environment.tested_releases import get_untested_warnings
from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.matrix import MatrixColumn, build_matrix, find_upstream_versions


@click.command(
    epilog=format_examples("matrix 0.19.1 0.24.0 latest", "matrix --patches fixes ./some.whl")
)
@click.argument("releases", nargs=-1, required=True)
@selection_options
@click.option("--details", is_flag=True, help="Also show the reason for each state.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
def run_command(
    releases: tuple[str, ...], details: bool, markdown: bool, as_json: bool, **options: Any
) -> None:
    """Show each patch's state on RELEASES, without installing them.

    A release is a version, `latest`, a wheel, or a directory that contains vllm/.
    """
    if markdown and as_json:
        raise KpatchError(
            "--markdown and --json exclude each other.", hint="Pass only one of them."
        )
    config = build_config(options)
    catalog = build_catalog(config)
    columns = build_matrix(
        releases,
        catalog,
        config.selection,
        config.arch,
        terminal.print_progress,
        config.vllm_source,
    )
    for text in (
        *catalog.warnings,
        *(warning for column in columns for warning in get_untested_warnings(column.version)),
    ):
        terminal.print_warning(text)
    upstream_versions = find_upstream_versions(columns)
    rows = [["patch", *(column.title for column in columns)]]
    rows += [
        [patch_id, *(column.results[patch_id].status for column in columns)]
        for patch_id in columns[0].results
    ]
    if as_json:
        terminal.print_json(
            {"releases": list(map(_serialize_column, columns)), "upstream_from": upstream_versions}
        )
    elif markdown:
        terminal.print_line(format_markdown_table(rows))
    else:
        terminal.print_grid(rows)
        for line in _describe_removable_patches(columns, upstream_versions):
            terminal.print_line(line)
    if details and not as_json:
        _print_details(columns, markdown)
    if blockers := [result.id for column in columns for result in column.blockers]:
        raise CommandFailedError(
            f"These patches do not apply to every release: {format_truncated_list(blockers)}.",
            hint="--details gives the reasons. Update, rebase or skip those patches.",
        )


def _describe_removable_patches(
    columns: Sequence[MatrixColumn], upstream_versions: Mapping[str, str]
) -> Iterator[str]:
    """Yield a line for each patch that is upstream, with the first version that has the fix.

    That version is unknown if a patch is upstream in all `columns`, so those patches share a line.
    """
    unneeded = [
        patch_id
        for patch_id in upstream_versions
        if all(column.results[patch_id].status == "upstream" for column in columns)
    ]
    for patch_id, version in upstream_versions.items():
        if patch_id not in unneeded:
            yield f"{patch_id} is not needed from {version} on."
    if unneeded:
        yield f"Not needed on any of these releases: {', '.join(unneeded)}."


def _print_details(columns: Sequence[MatrixColumn], markdown: bool) -> None:
    rows = [
        [patch_id, column.title, f"{result.status}: {result.reason}"]
        for patch_id in columns[0].results
        for column in columns
        if (result := column.results[patch_id]).reason
    ]
    terminal.print_line("")
    if markdown:
        terminal.print_line(format_markdown_table([["patch", "release", "reason"], *rows]))
    else:
        terminal.print_table(rows)


def _serialize_column(column: MatrixColumn) -> dict[str, object]:
    return {
        "release": column.release,
        "vllm": {"version": column.version},
        "patches": list(map(serialize_patch, column.results.values())),
    }
