"""The `kpatch rebase` command."""

import os
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.options import (
    build_catalog,
    build_config,
    complete_patch_id,
    format_examples,
    selection_options,
)
from kpatch.cli.shared.process import TerminatedError
from kpatch.errors import CommandFailedError, KpatchError, format_truncated_list
from kpatch.operations.matrix import get_release_architectures
from kpatch.operations.rebase.results import AbortResult, RebasedPatch, RebaseResult
from kpatch.operations.rebase.run import RebaseContext, abort_rebase, rebase_patches

_MAX_UPSTREAM_LINES = 20
"""The limit for the upstream hunks of all conflicts together."""
_MAX_TABLE_ROWS = 20
_SELECTION_OPTIONS = (
    *("patches", "config", "no_config", "only", "skip", "require", "builtin", "arch"),
    *("vllm_source", "allow_partial"),
)


@click.command(
    epilog=format_examples(
        "rebase 0.27.1 0.28.0 --patches fixes",
        "rebase 0.30.0 0.32.0 --patches fixes --repo ~/src/vllm",
        "rebase --continue --patches fixes",
        "rebase --continue --drop old-backport --patches fixes",
        "rebase --abort --patches fixes",
    )
)
@click.argument("releases", nargs=-1, metavar="FROM TO")
@selection_options
@click.option(
    "--repo",
    "repository",
    metavar="GIT",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A git clone of vLLM, in which to find the backports that TO contains. It is only read.",
)
@click.option(
    "--continue",
    "should_continue",
    is_flag=True,
    help="Continue after you have resolved the conflicts.",
)
@click.option(
    "--drop",
    metavar="ID",
    multiple=True,
    shell_complete=complete_patch_id,
    help="Disable this diff, because upstream has it in another form, and rebase the others. "
    "Repeatable.",
)
@click.option(
    "--abort", "should_abort", is_flag=True, help="Cancel the rebase and restore the diffs."
)
def run_command(
    releases: tuple[str, ...],
    repository: Path | None,
    should_continue: bool,
    drop: tuple[str, ...],
    should_abort: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Rebase your diffs from one release to another, with a three-way merge.

    A release is a version, `latest`, a wheel, or a directory that contains vllm/. Each diff is
    rewritten in place, unless it has a conflict. No install is modified.
    """
    if should_abort and (should_continue or drop):
        other_option = "--continue" if should_continue else "--drop"
        raise KpatchError(
            f"{other_option} and --abort are mutually exclusive.", hint="Pass only one of them."
        )
    if len(releases) != 2 and (releases or not (should_continue or should_abort)):
        raise KpatchError(
            f"`rebase` takes two releases, FROM and TO, but got {len(releases)}.",
            hint="For example: kpatch rebase 0.27.1 0.28.0 --patches DIR",
        )
    config = build_config(options)
    if should_abort:
        _print_abort_result(abort_rebase(config.patches, terminal.print_progress), as_json)
        return
    context = RebaseContext(
        config.patches,
        lambda: build_catalog(build_config(options)),
        config.selection,
        get_release_architectures(config.arch),
        terminal.print_progress,
        config.vllm_source,
        repository,
    )
    try:
        result = rebase_patches(context, (releases[0], releases[1]) if releases else None, drop)
    except KeyboardInterrupt as interrupt:
        terminal.print_error("Interrupted. No diff was lost. Run the same command again.")
        raise SystemExit(
            interrupt.exit_code if isinstance(interrupt, TerminatedError) else 130
        ) from None
    for warning in result.warnings:
        terminal.print_warning(warning)
    if as_json:
        terminal.print_json(serialize_rebase(result))
    else:
        _print_rebase_result(result)
    _fail_if_unresolved(result, options, repository)
    if not as_json:
        terminal.print_verbatim(
            f"Next, in the environment of vLLM {result.new.version}: "
            f"{_format_command(['apply'], options)}"
        )


def _print_rebase_result(result: RebaseResult) -> None:
    print_conflicts(result)
    rows = [
        (patch.id, patch.status, patch.reason)
        for patch in result.patches
        if patch.reason or len(result.patches) <= _MAX_TABLE_ROWS
    ]
    if rows:
        terminal.print_table([("PATCH", "RESULT", "DETAIL"), *rows])
    status_counts = Counter(patch.status for patch in result.patches)
    summary = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    terminal.print_line(
        f"\nvLLM {result.old.version} to {result.new.version}: {summary or 'no patches'}."
    )


def print_conflicts(result: RebaseResult) -> None:
    """Print each conflict and its file. The upstream hunks are included only if they are short."""
    conflicts = [(patch, conflict) for patch in result.patches for conflict in patch.conflicts]
    line_count = sum(conflict.upstream.count("\n") for _, conflict in conflicts)
    for patch, conflict in conflicts:
        terminal.print_paragraphs(f"{patch.id}, in {conflict.path}: {conflict.problem}.")
        terminal.print_verbatim(f"Edit {_format_path(conflict.file)}")
        if conflict.upstream and line_count <= _MAX_UPSTREAM_LINES:
            terminal.print_line(f"Upstream changes since {result.old.version}:")
            terminal.print_verbatim(conflict.upstream.removesuffix("\n"))
        terminal.print_line("")


def format_continue_command(options: dict[str, Any]) -> str:
    return _format_command(["rebase", "--continue"], options)


def _format_command(arguments: list[str], options: dict[str, Any]) -> str:
    """Return a kpatch command with `arguments`, and the `options` that select the patches."""
    words = ["kpatch", *arguments]
    for name in _SELECTION_OPTIONS:
        flag, value = f"--{name.replace('_', '-')}", options.get(name)
        if value is True:
            words.append(flag)
        elif name == "builtin" and value is False:
            words.append("--no-builtin")
        elif value:
            values = value if isinstance(value, tuple | list) else [value]
            words += [word for item in values for word in (flag, str(item))]
    return shlex.join(words)


def _fail_if_unresolved(
    result: RebaseResult, options: dict[str, Any], repository: Path | None
) -> None:
    if result.to_resolve:
        repository_hint = "" if repository else " With --repo GIT, a clone of vLLM decides that."
        raise CommandFailedError(
            f"The rebase has unresolved conflicts in {format_truncated_list(result.to_resolve)}.",
            hint=f"Add --drop ID for a diff that upstream has in another form.{repository_hint} "
            "--abort restores every diff.\n"
            f"Edit the files, then run: {format_continue_command(options)}",
        )
    if unresolved_ids := [patch.id for patch in result.patches if not patch.is_resolved]:
        arguments = ["rebase", result.old.name, result.new.name]
        arguments += ["--repo", str(repository)] if repository else []
        raise CommandFailedError(
            f"These patches were not rebased, and are unchanged: {', '.join(unresolved_ids)}.",
            hint=f"Fix or remove them, then run: {_format_command(arguments, options)}",
        )


def _print_abort_result(result: AbortResult, as_json: bool) -> None:
    for path in result.skipped:
        terminal.print_warning(
            f"{_format_path(path)} was not restored, because you changed it during the rebase."
        )
    if as_json:
        terminal.print_json(
            {"restored": list(map(str, result.restored)), "kept": list(map(str, result.skipped))}
        )
    else:
        terminal.print_line(
            f"Aborted; {terminal.format_count(len(result.restored), 'diff')} restored."
        )


def serialize_rebase(result: RebaseResult) -> dict[str, object]:
    return {
        "from": {"release": result.old.name, "vllm": {"version": result.old.version}},
        "to": {"release": result.new.name, "vllm": {"version": result.new.version}},
        "patches": list(map(_serialize_patch, result.patches)),
        "in_progress": result.is_in_progress,
        "warnings": list(result.warnings),
    }


def _serialize_patch(patch: RebasedPatch) -> dict[str, object]:
    conflicts = [
        {**conflict._asdict(), "file": str(conflict.file.absolute())}
        for conflict in patch.conflicts
    ]
    fields = {"id": patch.id, "path": str(patch.path), "status": patch.status}
    return {**fields, "reason": patch.reason, "conflicts": conflicts}


def _format_path(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)
