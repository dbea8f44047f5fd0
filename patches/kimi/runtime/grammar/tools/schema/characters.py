"""Terminals for the characters of a JSON string, both unescaped and in each escaped form."""

import functools
import re

from .integer_ranges import (
    IntegerRanges,
    build_digits_regex,
    group_by_remainders,
    intersect_ranges,
    merge_ranges,
)
from .rules import RuleSet, join_alternatives

ALL_CHARACTERS: IntegerRanges = ((0, 0x10FFFF),)  # includes surrogates, which JSON can escape
# Excludes low surrogates. Otherwise each escaped pair could also count as two characters, and masks
# would get slower with each pair.
_COUNTABLE: IntegerRanges = ((0, 0xDBFF), (0xE000, 0x10FFFF))
_UNESCAPED: IntegerRanges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))


def build_character_ranges(characters: str) -> IntegerRanges:
    return merge_ranges((ord(character), ord(character)) for character in characters)


def complement_ranges(ranges: IntegerRanges) -> IntegerRanges:
    endpoints = [-1, *(endpoint for bounds in ranges for endpoint in bounds), 0x110000]
    gaps = tuple(
        (low + 1, high - 1) for low, high in zip(endpoints[::2], endpoints[1::2], strict=True)
    )
    return intersect_ranges(gaps, *ALL_CHARACTERS)


def build_any_characters(rules: RuleSet) -> str:
    return f"{rules.add_terminal(_build_encodings_cached(ALL_CHARACTERS))}*"


def build_character_terminal(rules: RuleSet, ranges: IntegerRanges) -> str:
    """Return the terminal for one character in `ranges`."""
    ranges = intersect_ranges(ranges, *_COUNTABLE)
    rules.add_cost(4 * len(ranges))
    return rules.add_terminal(
        _build_encodings(ranges) if ranges[1000:] else _build_encodings_cached(ranges)
    )


def build_string_literal(rules: RuleSet, value: str) -> str:
    """Return the terminal for the JSON string `value`, including its quotes."""
    characters = [rules.add_terminal(_build_character_encodings(character)) for character in value]
    return rules.add_terminal(" ".join(["QUOTE", *characters, "QUOTE"]))


def escape_regex(text: str) -> str:
    """Return the regular expression for `text` outside JSON, where there are no escapes."""
    return "/" + re.sub("[^a-zA-Z0-9_]", lambda match: f"\\x{{{ord(match[0]):x}}}", text) + "/"


@functools.lru_cache(4096)
def _build_character_encodings(character: str) -> str:
    return _build_encodings(build_character_ranges(character))


def _build_encodings(ranges: IntegerRanges) -> str:
    """Return the terminal body that matches every JSON encoding of a character in `ranges`."""
    alternatives = (
        [f"/{_format_character_class(unescaped)}/"]
        if (unescaped := intersect_ranges(ranges, *_UNESCAPED))
        else []
    )
    letters = [
        letter for code, letter in _SHORT_ESCAPES.items() if intersect_ranges(ranges, (code, code))
    ]
    escapes = (
        [_format_character_class(build_character_ranges(bytes(letters).decode()))]
        if letters
        else []
    )
    if basic_plane := intersect_ranges(ranges, (0, 0xFFFF)):
        escapes.append(f"u{build_digits_regex(basic_plane, 4, 16)}")
    for low_bits, high_bits in group_by_remainders(
        intersect_ranges(ranges, (0x10000, 0x10FFFF)), 0x400
    ).items():
        surrogates = _shift_ranges(high_bits, 0xD800 - 0x40), _shift_ranges(low_bits, 0xDC00)
        escapes.append(
            "u" + r"\\u".join(build_digits_regex(surrogate, 4, 16) for surrogate in surrogates)
        )
    return join_alternatives([*alternatives, rf"/\\({'|'.join(escapes)})/"])


_build_encodings_cached = functools.lru_cache(256)(_build_encodings)


def _shift_ranges(ranges: IntegerRanges, offset: int) -> IntegerRanges:
    return tuple((low + offset, high + offset) for low, high in ranges)


def _format_character_class(ranges: IntegerRanges) -> str:
    return "[" + "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges) + "]"
