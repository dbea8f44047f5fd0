"""Terminals for the strings that contain a match of a regular expression, in any common dialect."""

import array
import functools
import importlib
import re
import sys
from typing import Any

import regex

from .characters import (
    ALL_CHARACTERS,
    build_character_ranges,
    build_character_terminal,
    complement_ranges,
)
from .integer_ranges import IntegerRanges, merge_ranges
from .rules import RuleSet, join_alternatives

# The standard library's regular expression parser, which has no public name.
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

Node = tuple[Any, Any]  # an operator and its operand

_MAX_LENGTH = 10_000  # limits both the length of a pattern and its repeat counts
_MAX_GROUPS = 100
_LOOKUP_COST = 20_000
_START_ANCHORS, _END_ANCHORS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")
_NAMED_CLASS = r"\\[pP](?:\{[\w=]+\}|\w)|\\[dDwWsS]"
# The last alternative rejects an unclosed class at once, instead of rescanning from each `[`.
_LEXEME = re.compile(
    rf"({_NAMED_CLASS})|\\.|\[\^?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\(\?<(?=\w+>)|\{{,|\[", re.S
)
_CLASS_LEXEME = re.compile(rf"({_NAMED_CLASS}|\[:\^?\w+:\])|\\.|\[|&&|--|~~|\|\|", re.S)
_SURROGATE = re.compile(r"[\ud800-\udfff]|\\(u|U0000)[dD][89a-fA-F]")
# Python's parser supports few named classes, so each one is replaced by a surrogate code point.
_PLACEHOLDERS = range(0xD800, 0xE000)


class UnsupportedPatternError(ValueError):
    """A pattern cannot be converted to a terminal.

    It is malformed, too large or ambiguous, or it has lookaround, backreferences or flags.
    """


class Pattern:
    """Converts the regular expression `source` to a terminal in `rules`."""

    def __init__(self, rules: RuleSet, source: str) -> None:
        self._rules = rules
        self._named_classes: list[str] = []
        if (
            len(source) > _MAX_LENGTH
            or source.count("(") > _MAX_GROUPS
            or _SURROGATE.search(source)
        ):
            raise UnsupportedPatternError(source)
        rules.add_cost(30 * len(source))
        self._any_text = f"{build_character_terminal(rules, ALL_CHARACTERS)}*"
        try:
            parsed = _parser.parse(_LEXEME.sub(self._translate_lexeme, source))
            if parsed.state.flags != re.UNICODE:
                raise UnsupportedPatternError(source)
            self.terminal_name = self._convert_sequence(list(parsed), True, True)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise UnsupportedPatternError(source) from error
        self.min_length: int = parsed.getwidth()[0]

    def _translate_lexeme(self, lexeme: re.Match[str]) -> str:
        """Rewrite one lexeme of the pattern in Python's syntax."""
        text = lexeme[0]
        if lexeme[1]:
            self._rules.add_cost(_LOOKUP_COST * (len(text) > 2 and text not in self._named_classes))
            self._named_classes.append(text)
            return chr(_PLACEHOLDERS.start + len(self._named_classes) - 1)
        if text in ("[]", "[^]") or text[0] not in "\\[(" or text == "[":
            raise UnsupportedPatternError(text)  # dialects disagree on the meaning of these
        if text[0] == "[":
            return "[" + _CLASS_LEXEME.sub(self._translate_lexeme, text[1:])
        return {"(?<": "(?P<", r"\z": r"\Z"}.get(text, text)

    def _convert_sequence(self, nodes: list[Node], is_first: bool, is_last: bool) -> str:
        """Return the terminal for `nodes`. An unanchored end of the pattern matches any text."""
        prefix, suffix = self._any_text * is_first, self._any_text * is_last
        if is_first and nodes and _is_anchor(nodes[0], _START_ANCHORS):
            nodes, prefix = nodes[1:], ""
        if is_last and nodes and _is_anchor(nodes[-1], _END_ANCHORS):
            # In Python and PCRE, `$` also matches before a trailing line feed.
            allows_line_feed = nodes[-1][1].name == "AT_END"
            line_feed = build_character_terminal(self._rules, build_character_ranges("\n"))
            nodes, suffix = nodes[:-1], f"{line_feed}?" * allows_line_feed
        parts = [prefix]
        for index, (operator, operand) in enumerate(nodes):
            if operator.name not in ("BRANCH", "SUBPATTERN"):
                parts.append(self._convert_node(operator.name, operand))
                continue
            if operator.name == "SUBPATTERN" and (operand[1] or operand[2]):
                raise UnsupportedPatternError("flags")
            # A group at an unanchored end may contain the anchors.
            is_open_start = index == 0 and prefix == self._any_text
            is_open_end = index == len(nodes) - 1 and suffix == self._any_text
            branches = operand[1] if operator.name == "BRANCH" else [operand[3]]
            parts.append(
                join_alternatives(
                    self._convert_sequence(list(branch), is_open_start, is_open_end)
                    for branch in branches
                )
            )
            parts[0], suffix = "" if is_open_start else parts[0], "" if is_open_end else suffix
        return self._rules.add_terminal(" ".join(filter(None, [*parts, suffix])) or '""')

    def _convert_node(self, operator_name: str, operand: Any) -> str:
        if operator_name in ("MAX_REPEAT", "MIN_REPEAT"):
            minimum, maximum, body = operand
            is_unbounded = maximum == _parser.MAXREPEAT
            if max(minimum, 0 if is_unbounded else maximum) > _MAX_LENGTH:
                raise UnsupportedPatternError("too large")
            count = f"{{{minimum},{'' if is_unbounded else maximum}}}"
            return self._convert_sequence(list(body), False, False) + count if maximum else '""'
        if operator_name == "ANY":
            ranges = complement_ranges(build_character_ranges("\n"))
        elif operator_name in ("LITERAL", "NOT_LITERAL"):
            ranges = self._convert_class(
                [(_parser.LITERAL, operand)], is_negated=operator_name != "LITERAL"
            )
        elif operator_name == "IN":
            is_negated = operand[0][0].name == "NEGATE"
            ranges = self._convert_class(operand[is_negated:], is_negated=is_negated)
        else:
            raise UnsupportedPatternError(operator_name)
        if not ranges:
            raise UnsupportedPatternError("an empty character class")
        return build_character_terminal(self._rules, ranges)

    def _convert_class(self, items: list[Node], *, is_negated: bool) -> IntegerRanges:
        ranges: list[tuple[int, int]] = []
        for operator, operand in items:
            low, high = operand if operator.name == "RANGE" else (operand, operand)
            if low not in _PLACEHOLDERS and high not in _PLACEHOLDERS:
                ranges.append((low, high))
            elif low == high and low - _PLACEHOLDERS.start < len(self._named_classes):
                ranges += _get_named_class(
                    self._named_classes[low - _PLACEHOLDERS.start], in_all_dialects=is_negated
                )
            else:
                raise UnsupportedPatternError("a range with a named class as an endpoint")
            self._rules.add_cost(len(ranges))
        return complement_ranges(merge_ranges(ranges)) if is_negated else merge_ranges(ranges)


def _is_anchor(node: Node, anchors: tuple[str, ...]) -> bool:
    return node[0].name == "AT" and node[1].name in anchors


@functools.lru_cache(64)
def _get_named_class(name: str, *, in_all_dialects: bool) -> IntegerRanges:
    """Return the characters that any dialect includes in a named class such as `\\w`.

    With `in_all_dialects`, return only the characters that every dialect includes.
    """
    dialects = [regex.compile(f"[{name}]+")]
    if name[1] not in "pP":
        dialects.append(regex.compile(f"[{name}]+", regex.ASCII))
    if len(name) == 2:
        # JavaScript's `\s` includes the byte order mark, and Go's excludes the vertical tab.
        extra_character = {r"\s": "\ufeff", r"\S": "\v"}.get(name, "")
        dialects.append(re.compile(f"[{name}{extra_character}]+"))
    characters = _build_all_characters()
    dialect_ranges = [
        tuple((match.start(), match.end() - 1) for match in dialect.finditer(characters))
        for dialect in dialects
    ]
    if in_all_dialects:
        return complement_ranges(
            merge_ranges(
                bounds for ranges in dialect_ranges for bounds in complement_ranges(ranges)
            )
        )
    return merge_ranges(bounds for ranges in dialect_ranges for bounds in ranges)


@functools.cache
def _build_all_characters() -> str:
    return array.array("I", range(0x110000)).tobytes().decode("utf-32", "surrogatepass")
