"""Record which `<` and `[` characters come from a request's text, without changing any offset.

Every control token starts with one of the two. In tainted text each is replaced by a substitute
character that the request does not contain, so the taint survives concatenation and slicing.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .arguments import ParsedArguments

_FIRST_SUBSTITUTE = 0x1D000


class Taint(NamedTuple):
    """The substitutes for `<` and `[`."""

    angle_bracket: str
    square_bracket: str

    @classmethod
    def from_request(cls, request_values: Any) -> "Taint":
        """Select characters that no string has, and that `repr`, `upper` and `lower` preserve."""
        used: set[str] = set()

        def collect_characters(text: str) -> str:
            used.update(text)
            return text

        _map_strings(request_values, collect_characters)
        candidates = (
            character
            for character in map(chr, range(_FIRST_SUBSTITUTE, sys.maxunicode))
            if character.isprintable()
            and character.upper() == character.lower()
            and character not in used
        )
        first, second = next(candidates, None), next(candidates, None)
        if first is None or second is None:
            raise ValueError(
                "The request contains the text of a control token and every printable character "
                f"above U+{_FIRST_SUBSTITUTE:X}, so it cannot be escaped. Remove some of them."
            )
        return cls(first, second)

    def add_to(self, value: Any) -> Any:
        """Copy `value` with every string in it tainted."""
        return _replace_characters(value, "<[", "".join(self))

    def remove_from(self, value: Any) -> Any:
        """Copy `value` with the original characters in every string."""
        return _replace_characters(value, "".join(self), "<[")


def _replace_characters(value: Any, old: str, new: str) -> Any:
    def replace_in_text(text: str) -> str:
        if old[0] not in text and old[1] not in text:
            return text
        # Jinja's `Markup.replace` would HTML-escape its arguments.
        return type(text)(str.replace(text, old[0], new[0]).replace(old[1], new[1]))

    return _map_strings(value, replace_in_text)


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Copy nested lists, tuples and dicts, with `convert` applied to each string and key."""
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    if type(value) is tuple:
        return tuple(_map_strings(item, convert) for item in value)
    if not isinstance(value, dict):
        return value
    items = {_map_strings(key, convert): _map_strings(item, convert) for key, item in value.items()}
    return (
        ParsedArguments.from_text(items, convert(value.text))
        if isinstance(value, ParsedArguments)
        else items
    )
