"""Shared command-line options, and functions that combine them with the config file."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.config import RunConfig, load_config
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.directory_scan import expand_glob, is_glob
from kpatch.discovery.selection import Selection
from kpatch.environment.architectures import KNOWN_NAMES, parse_architectures
from kpatch.environment.target import locate_target
from kpatch.errors import KpatchError
from kpatch.native.source_options import SourceOptions
from kpatch.operations.context import OperationContext

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH_TYPE = click.Path(path_type=Path, readable=False)


def format_examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  kpatch {line}" for line in lines)


def complete_patch_id(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the patch ids that start with `prefix`, for shell completion."""
    try:
        directories = _expand_patch_paths(context.params) or load_config(None).patches
        return [
            patch_id for patch_id in Catalog(directories).sources if patch_id.startswith(prefix)
        ]
    except (KpatchError, OSError):
        return []


def _complete_architecture(
    context: click.Context, parameter: click.Parameter, prefix: str
) -> list[str]:
    """Return the GPU and architecture names that start with `prefix`, in the case of `prefix`."""
    names = [name for name in KNOWN_NAMES if name.startswith(prefix.lower())]
    return [name.upper() for name in names] if prefix.isupper() else names


def _expand_patch_paths(options: dict[str, Any]) -> tuple[Path, ...]:
    return tuple(
        path for pattern in options.get("patches") or () for path in expand_glob(str(pattern))
    )


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def apply_options(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _create_id_option(flag: str, help_text: str) -> Callable[[Any], Any]:
    return click.option(
        flag,
        metavar="ID",
        multiple=True,
        shell_complete=complete_patch_id,
        help=f"{help_text} An id or a glob; repeatable.",
    )


catalog_options = _combine_options(
    click.option(
        "--patches",
        metavar="DIR",
        type=PATH_TYPE,
        multiple=True,
        help="Additional patches: a directory, a file or a glob. Repeatable.",
    ),
    click.option(
        "--allow-partial",
        is_flag=True,
        help="Use every diff without its parts that cannot take effect, such as CMake changes.",
    ),
    click.option(
        "--config",
        metavar="FILE",
        type=PATH_TYPE,
        envvar="KPATCH_CONFIG",
        help="Default: kpatch.toml, or [tool.kpatch] in pyproject.toml.",
    ),
    click.option("--no-config", is_flag=True, help="Do not read a config file."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
)
selection_options = _combine_options(
    _create_id_option("--only", "Select only this patch."),
    _create_id_option("--skip", "Exclude this patch."),
    _create_id_option("--require", "Fail if this patch is inapplicable."),
    click.option(
        "--builtin/--no-builtin",
        default=None,
        help="Include the built-in patches (the default), or exclude them.",
    ),
    click.option(
        "--arch",
        metavar="NAME",
        multiple=True,
        shell_complete=_complete_architecture,
        help="A GPU or its architecture: mi300x, h100, gfx942, sm_90, host, ... Repeatable.",
    ),
    click.option(
        "--vllm-source",
        metavar="PATH",
        type=PATH_TYPE,
        help="A git checkout or an sdist of vLLM, for diffs to csrc/. Default: download the sdist.",
    ),
    catalog_options,
)
install_options = _combine_options(
    click.option(
        "--python",
        metavar="EXE",
        envvar="KPATCH_PYTHON",
        help="The interpreter whose vLLM is the target. Default: the active venv, else kpatch's.",
    ),
    click.option(
        "--path",
        metavar="DIR",
        type=PATH_TYPE,
        help="The directory that contains vllm/, or vllm/ itself. --python then only runs the "
        "checks.",
    ),
    selection_options,
)
prune_option = click.option(
    "--prune", is_flag=True, help="Revert applied patches that this run does not select."
)
force_option = click.option(
    "--force", is_flag=True, help="Discard manual edits of patched files, and save a backup."
)


def build_config(options: dict[str, Any], *, use_config_selection: bool = True) -> RunConfig:
    """Load the config file, and override it with the command-line `options`."""
    file_config = RunConfig() if options["no_config"] else load_config(options["config"])
    if not use_config_selection:
        file_config = file_config._replace(selection=Selection())
    only, skip, require = (options.get(key, ()) for key in ("only", "skip", "require"))
    selection = Selection(only, skip, require, options.get("builtin"), options.get("prune", False))
    flags = RunConfig(
        selection,
        options.get("arch", ()),
        _expand_patch_paths(options),
        options["allow_partial"],
        options.get("vllm_source"),
    )
    return file_config.apply_flags(flags)


def build_catalog(config: RunConfig) -> Catalog:
    return Catalog(config.patches, allow_partial=config.allow_partial)


def build_context(
    options: dict[str, Any], *, use_config_selection: bool = True
) -> OperationContext:
    config = build_config(options, use_config_selection=use_config_selection)
    return OperationContext(
        locate_target(options["python"], options["path"]),
        cache(
            lambda: build_catalog(build_config(options, use_config_selection=use_config_selection))
        ),
        config.selection,
        parse_architectures(config.arch),
        terminal.print_progress,
        terminal.print_warning,
        SourceOptions(config.vllm_source, terminal.print_progress),
    )


def build_save_context(options: dict[str, Any]) -> tuple[OperationContext, Path]:
    """Return the operation context, and the output directory for a new diff.

    The output directory is the last `--patches` path. It does not need to exist yet.
    """
    patch_paths = build_config(options).patches
    if not patch_paths or patch_paths[-1].is_file():
        raise KpatchError(
            "There is no directory to write the diff into.",
            hint="Pass a directory as the last --patches option, or set `patches` in kpatch.toml.",
        )
    output_directory = patch_paths[-1]
    if is_glob(str(output_directory)) and not output_directory.exists():
        raise KpatchError(f"{output_directory} matches no directory.", hint="Check --patches.")

    def read_catalog() -> Catalog:
        config = build_config(options)
        existing_paths = tuple(
            path for path in config.patches if path != output_directory or output_directory.exists()
        )
        return build_catalog(config._replace(patches=existing_paths))

    return build_context(options)._replace(read_catalog=cache(read_catalog)), output_directory
