"""Read and validate the user's TOML files, with line numbers in the error messages."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kpatch.errors import KpatchError, find_line_number, suggest_name

_MAX_DEPTH = 64


def read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        document = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise KpatchError(f"{path} is not UTF-8 text.", hint="Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise KpatchError(f"{path} is not valid TOML: {error}.", hint="Fix that line.") from None
    if _is_too_deep(document):
        raise KpatchError(
            f"{path} has keys nested more than {_MAX_DEPTH} levels deep.",
            hint="Shorten the dotted key.",
        )
    return document


def _is_too_deep(document: dict[str, Any]) -> bool:
    """Return whether `document` is nested so deeply that comparing or printing it could crash."""
    level: list[object] = [document]
    for _ in range(_MAX_DEPTH):
        tables = [value.values() for value in level if isinstance(value, dict)]
        arrays = [value for value in level if isinstance(value, list)]
        level = [child for values in (*tables, *arrays) for child in values]
    return bool(level)


def reject_unknown_keys(
    path: Path, table: Mapping[str, object], known_keys: Collection[str]
) -> None:
    for key in table:
        if key not in known_keys:
            raise build_toml_error(
                path, key, f"unknown key `{key}`.", suggest_name(key, known_keys)
            )


def get_strings(path: Path, table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    """Return `table[key]` as a tuple of strings. A single string counts as a list of one."""
    value = table.get(key, [])
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise build_toml_error(
            path, key, f"`{key}` must be a list of strings.", f'Write {key} = ["..."].'
        )
    return tuple(items)


def build_toml_error(path: Path, search_text: str, message: str, hint: str = "") -> KpatchError:
    """Return an error that points to the line of `path` that contains `search_text`."""
    return KpatchError(f"{path}:{find_line_number(path, search_text)}: {message}", hint=hint)
