"""Load `kpatch.toml` or `[tool.kpatch]` in `pyproject.toml`, and merge it with the flags."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kpatch.discovery.catalog import iter_built_in_sources
from kpatch.discovery.directory_scan import expand_glob
from kpatch.discovery.selection import Selection, matches_any_pattern
from kpatch.discovery.tomlfile import build_toml_error, get_strings, read_toml, reject_unknown_keys
from kpatch.errors import KpatchError

_KEYS = ("only", "skip", "require", "arch", "patches", "allow-partial", "no-builtin", "vllm-source")


class RunConfig(NamedTuple):
    selection: Selection = Selection()
    arch: tuple[str, ...] = ()
    patches: tuple[Path, ...] = ()
    allow_partial: bool = False
    vllm_source: Path | None = None
    path: Path | None = None

    def apply_flags(self, flags: RunConfig) -> RunConfig:
        """Return this config overridden by `flags`.

        A flag replaces the key of the same name, and has priority over any key that contradicts it.
        """
        from_flags, from_file = flags.selection, self.selection
        only = tuple(
            pattern
            for pattern in from_file.only
            if not matches_any_pattern(pattern, from_flags.skip)
        )
        if from_file.only and not (only or from_flags.only):
            raise KpatchError(
                f"--skip leaves none of the patches that {self.path} selects.",
                hint="Select other patches with --only, or pass --no-config.",
            )
        require = [
            pattern
            for pattern in from_file.require
            if not matches_any_pattern(pattern, from_flags.skip)
        ]
        if from_flags.builtin is False:
            only, require = _exclude_built_ins(only) or only, list(_exclude_built_ins(require))
        skip = [
            pattern
            for pattern in from_file.skip
            if pattern not in (*from_flags.only, *from_flags.require)
        ]
        selection = Selection(
            from_flags.only or only,
            from_flags.skip or tuple(skip),
            from_flags.require
            or tuple(
                pattern
                for pattern in require
                if not from_flags.only or matches_any_pattern(pattern, from_flags.only)
            ),
            from_file.builtin if from_flags.builtin is None else from_flags.builtin,
            from_flags.prune,
        )
        return RunConfig(
            selection,
            flags.arch or self.arch,
            flags.patches or self.patches,
            flags.allow_partial or self.allow_partial,
            flags.vllm_source or self.vllm_source,
            self.path,
        )


def _exclude_built_ins(names: Iterable[str]) -> tuple[str, ...]:
    built_in = {source.id for source in iter_built_in_sources()}
    return tuple(name for name in names if name not in built_in)


def load_config(path: Path | None) -> RunConfig:
    """Load the config from `path`, or search for it if `path` is None.

    The search covers the working directory and, in a git checkout, its parents up to the root.
    """
    if path is not None:
        if not path.is_file():
            raise KpatchError(f"There is no config file at {path}.", hint="Check --config.")
        return _parse_config(path, _read_config_table(path) or {})
    working_directory = Path.cwd()
    directories = [working_directory, *working_directory.parents]
    # A config runs its patches' code, so never load one from a shared parent such as /tmp.
    root_index = next(
        (
            index
            for index, directory in enumerate(directories)
            if os.path.exists(directory / ".git")
        ),
        0,
    )
    for directory in directories[: root_index + 1]:
        for candidate in (directory / "kpatch.toml", directory / "pyproject.toml"):
            if os.path.isfile(candidate) and (table := _read_config_table(candidate)) is not None:
                return _parse_config(candidate, table)
    return RunConfig()


def _read_config_table(path: Path) -> dict[str, Any] | None:
    is_pyproject = path.name == "pyproject.toml"
    if is_pyproject and b"kpatch" not in path.read_bytes():
        return None
    document = read_toml(path)
    tool = document.get("tool")
    table = tool.get("kpatch") if isinstance(tool, dict) else None
    if not is_pyproject and (table is None or len(document) > 1):
        return document
    if table is not None and not isinstance(table, dict):
        raise build_toml_error(
            path, "kpatch", "`tool.kpatch` must be a table.", "Write [tool.kpatch]."
        )
    return table


def _parse_config(path: Path, table: dict[str, Any]) -> RunConfig:
    reject_unknown_keys(path, table, _KEYS)
    only, skip, require = (get_strings(path, table, key) for key in ("only", "skip", "require"))
    path_groups = (
        expand_glob(pattern, path.parent) for pattern in get_strings(path, table, "patches")
    )
    return RunConfig(
        Selection(only, skip, require, builtin=not _get_boolean(path, table, "no-builtin")),
        get_strings(path, table, "arch"),
        tuple(patch_path for group in path_groups for patch_path in group),
        _get_boolean(path, table, "allow-partial"),
        _get_path(path, table, "vllm-source"),
        path,
    )


def _get_path(path: Path, table: dict[str, Any], key: str) -> Path | None:
    """Return the value of `key` as a path, relative to the directory of the config file."""
    if key not in table:
        return None
    if not (isinstance(table[key], str) and table[key]):
        raise build_toml_error(path, key, f"`{key}` must be a path.")
    return path.parent / os.path.expanduser(str(table[key]))


def _get_boolean(path: Path, table: dict[str, Any], key: str) -> bool:
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise build_toml_error(path, key, f"`{key}` must be true or false.")
    return value
