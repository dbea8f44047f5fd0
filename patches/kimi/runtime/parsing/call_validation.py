"""Decide whether tool calls are valid for a request's tools.

The server's counter and `kpatch verify --requests` both use `validate_calls`.
"""

from collections.abc import Mapping, Sequence

from .json_scanner import INVALID, parse_json
from .validation import TimeBudget, UndecidedError, find_violated_keyword

VALID = "valid"
# These values appear in logs, metrics and incident files.
INVALID_REASONS = ("unknown-tool", "invalid-json", "missing-key", "wrong-type", "schema")
_REASONS_BY_KEYWORD = {None: VALID, "required": "missing-key", "type": "wrong-type"}


def validate_calls(
    calls: Sequence[tuple[str, str]], schemas: Mapping[str, object], is_truncated: bool
) -> list[str]:
    """Return `VALID` or one of `INVALID_REASONS` for each (name, arguments) pair in `calls`.

    `schemas` has the declared tools by name. There is no result for a call whose schema cannot be
    evaluated within the time budget, or for an incomplete last call if `is_truncated` is true.
    """
    budget, results = TimeBudget(is_background=True), []
    for call_number, (name, text) in enumerate(calls, 1):
        arguments = parse_json(text)
        if arguments is INVALID and is_truncated and call_number == len(calls):
            continue
        if name not in schemas:
            results.append("unknown-tool")
        elif arguments is INVALID:
            results.append("invalid-json")
        elif not isinstance(arguments, dict):
            results.append("wrong-type")
        else:
            try:
                keyword = find_violated_keyword(arguments, schemas[name], budget)
            except UndecidedError:
                continue
            results.append(_REASONS_BY_KEYWORD.get(keyword, "schema"))
    return results
