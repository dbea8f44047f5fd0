"""The `kpatch capture` command."""

from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import print_status_json
from kpatch.cli.shared.options import (
    build_catalog,
    build_config,
    build_save_context,
    format_examples,
    install_options,
)
from kpatch.diffs.file_diffs import build_file_diffs
from kpatch.errors import KpatchError
from kpatch.operations.capture.model import CaptureOptions
from kpatch.operations.capture.run import capture_edits


@click.command(
    epilog=format_examples(
        "capture longer-timeout --patches fixes",
        "capture old-fix --patches fixes --run 'python old_fix.py'",
    )
)
@click.argument("name")
@install_options
@click.option(
    "--base",
    metavar="RELEASE",
    multiple=True,
    help="The source of the original files: a version, a wheel or a directory. Default: the "
    "package index. Repeatable.",
)
@click.option("--run", metavar="COMMAND", help="Capture what this shell command changes.")
@click.option(
    "--package",
    metavar="NAME",
    multiple=True,
    help="Also search this package for edits. Repeatable.",
)
@click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Omit the files that match GLOB. Repeatable."
)
@click.option("-m", "--message", metavar="TEXT", default="", help="The description of the diff.")
def run_command(
    name: str,
    base: tuple[str, ...],
    run: str | None,
    package: tuple[str, ...],
    exclude: tuple[str, ...],
    message: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Save manual edits, or the changes that a script makes, as a diff.

    The diff is saved as NAME.patch in the last --patches directory, and is then applied, so
    `revert` restores the original files.
    """
    if run is not None and (base or not run.strip()):
        problem = "cannot be combined with --base" if base else "needs a non-empty command"
        raise KpatchError(f"--run {problem}.", hint="See `kpatch capture --help`.")
    context, directory = build_save_context(options)
    patch_name = name.removesuffix(".patch").removesuffix(".diff")
    capture_options = CaptureOptions(patch_name, directory, message, base, run, package, exclude)
    result = capture_edits(context, capture_options, lambda: build_catalog(build_config(options)))
    diffs = build_file_diffs(
        {revision.path: (revision.before, revision.after) for revision in result.revisions}
    )
    install_status = result.apply_result.install_status
    if as_json:
        stat = [{"path": diff.path, "added": diff.added, "removed": diff.removed} for diff in diffs]
        captured_fields = {"id": result.id, "path": str(result.path.absolute()), "stat": stat}
        print_status_json(install_status, captured=captured_fields)
    else:
        terminal.print_table([(diff.path, f"| +{diff.added} -{diff.removed}") for diff in diffs])
        terminal.print_line(f"Captured as {result.path} and applied.")
        terminal.print_line(f"fingerprint: {install_status.install.fingerprint}")
