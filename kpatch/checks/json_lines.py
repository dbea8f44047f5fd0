"""Read a JSON Lines file that a user wrote, and report its invalid lines by number."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kpatch.errors import KpatchError

JsonObject = dict[str, Any]
_MAX_BYTES = 256_000_000
_MAX_REPORTED_ERRORS = 10
_JSON_TYPE_NAMES = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def read_json_lines(
    path: Path, validate_object: Callable[[JsonObject], JsonObject], format_hint: str
) -> dict[int, JsonObject]:
    """Return the result of `validate_object` by line number. Blank lines are skipped.

    `validate_object` raises `ValueError` to reject a line. `format_hint` describes a valid line.
    """
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise KpatchError(
            f"{path} is over {_MAX_BYTES // 1_000_000} MB.", hint="Use it in parts: `split -C`."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise KpatchError(
            f"{path}: line {line_number} is not UTF-8.", hint="Save it as UTF-8."
        ) from None
    objects, errors = {}, []
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        try:
            if raw_line.strip():
                objects[line_number] = validate_object(_parse_object(raw_line))
        except json.JSONDecodeError as error:
            errors.append(
                f"{path}: line {line_number} is not JSON: {error.msg}, at column {error.colno}"
            )
        except (ValueError, RecursionError) as error:
            errors.append(f"{path}: line {line_number}: {error}")
        if len(errors) == _MAX_REPORTED_ERRORS:
            break
    if errors:
        raise KpatchError("\n".join(errors), hint=f"Fix or delete these lines. {format_hint}")
    return objects


def _parse_object(line: str) -> JsonObject:
    value = json.loads(line)
    if not isinstance(value, dict):
        type_name = _JSON_TYPE_NAMES.get(type(value), "a number")
        raise ValueError(f"expected a JSON object, got {type_name}")
    return value
