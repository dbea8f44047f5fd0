"""The `kpatch` command group, which loads the commands and converts errors to exit codes."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any

import click

from kpatch import __version__
from kpatch.cli.shared import process, terminal
from kpatch.env_flags import is_env_enabled
from kpatch.errors import KpatchError

_PRIMARY_COMMANDS = ("status", "diff", "apply", "verify", "revert", "matrix", "explain")
_EPILOG = """\b
Examples:
  kpatch diff --stat
  kpatch apply --arch gfx942
  kpatch verify

\b
Shell completion (also zsh_source, fish_source):
  eval "$(_KPATCH_COMPLETE=bash_source kpatch)"
"""
_DRY_RUN_HINTS = {
    "apply": "`kpatch diff` shows what `apply` would write, and takes the same selection.",
    "revert": "`kpatch diff` shows the patches' changes, which `revert` would undo.",
}


def _store_output_option(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    """Store `value` in `terminal.settings`. A command's default keeps the value of the group."""
    if value or context.parent is None:
        setattr(terminal.settings, str(parameter.name), value)


_OUTPUT_OPTIONS: list[click.Parameter] = [
    click.Option(
        ["-q", "--quiet", "is_quiet"],
        is_flag=True,
        expose_value=False,
        callback=_store_output_option,
        help="Print no progress messages. Results, warnings and errors remain.",
    ),
    click.Option(
        ["--color"],
        type=click.Choice(["auto", "always", "never"]),
        is_flag=False,
        flag_value="always",
        expose_value=False,
        callback=_store_output_option,
        help="When to use colour. Default: auto, which is on a terminal unless NO_COLOR is set.",
    ),
]


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = [
            name[:-3] for name in os.listdir(os.path.dirname(__file__)) if name[-3:] == ".py"
        ]
        others = set(modules).difference(_PRIMARY_COMMANDS, ("__init__", "main"))
        return [*_PRIMARY_COMMANDS, *sorted(others)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        # For an unknown name, load all commands so that click can suggest the closest one.
        for name in [cmd_name] if cmd_name in names else names:
            if name not in self.commands:
                command = import_module(f"kpatch.cli.{name}").run_command
                command.params += _OUTPUT_OPTIONS
                self.add_command(command, name)
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List each command with its complete first sentence, which click would truncate."""
        commands = load_all_commands().items()
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, command.get_short_help_str(sys.maxsize)) for name, command in commands]
            )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name == "-n" or error.option_name.startswith("--dry"):
                # The most similar options, such as --prune and --drop, discard patches.
                hint = _DRY_RUN_HINTS.get(ctx.invoked_subcommand or "", "")
                message = f"No such option '{error.option_name}'. {hint}".rstrip()
                raise click.UsageError(message, error.ctx) from None
            raise
        except KpatchError as error:
            terminal.print_error(str(error))
            ctx.exit(error.exit_code)
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            terminal.print_error(f"{message}.\nFix the error and run the command again.")
            ctx.exit(2)
        except KeyboardInterrupt as interrupt:
            terminal.print_error("Interrupted. `kpatch status` shows the state of the install.")
            ctx.exit(interrupt.exit_code if isinstance(interrupt, process.TerminatedError) else 130)


@click.group(
    cls=_Group,
    params=[*_OUTPUT_OPTIONS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EPILOG,
)
@click.version_option(__version__, prog_name="kpatch", message="%(prog)s %(version)s")
def main() -> None:
    """Patch an installed vLLM in place, and verify the result.

    Exit 0: success. Exit 1: drift or a failed check. Exit 2: invalid usage, or no usable target.
    """


def run_as_program() -> None:
    """Set up the process and run `main`. Report an unexpected exception without a traceback."""
    process.prepare_streams()
    process.install_signal_handlers()
    try:
        main(prog_name="kpatch")
    except Exception as error:
        if is_env_enabled("KPATCH_DEBUG"):
            raise
        terminal.print_error(
            f"Internal error in kpatch: {type(error).__name__}: {str(error)[:500]}\n"
            "`kpatch status` shows the state of the install. KPATCH_DEBUG=1 prints a traceback."
        )
        sys.exit(2)


def load_all_commands() -> dict[str, click.Command]:
    context = click.Context(main)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {name: command for name, command in commands.items() if command}
