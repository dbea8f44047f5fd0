"""Terminals for the JSON numbers that a schema allows, in their usual notations.

A number that is not zero has significant digits and a magnitude: `250`, `2.50e2` and `0.025e4`
all have the digits 25 and the magnitude 3. Each is a regular language once the zeros and digits
before an exponent are bounded, and llguidance can intersect those.

An integer has no fractional digit other than 0 and no negative exponent. Otherwise `1.5` would be
a valid prefix, and the mask would force the model to continue it to `1.5e1`.
"""

import functools
import math
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from .constraints import NUMBER, SchemaConstraints
from .integer_ranges import build_digits_regex, intersect_ranges
from .rules import RuleSet, join_alternatives

_FLOAT_DIGITS = 17  # the significant digits that identify any float
_MAX_COMPARED_DIGITS = 40  # the number of digits of a bound that are compared

_EXPONENT = "([eE][+-]?[0-9]+)?"
_UNSIGNED = rf"(0|[1-9][0-9]*)(\.[0-9]+)?{_EXPONENT}"
_ZERO_FRACTION = r"(\.0+)?"
_FOUR_ZEROS = r"/.*0(\.?0){3}.*/"
_ZERO = f"/-?0{_ZERO_FRACTION}{_EXPONENT}/"
_MAX_FLOAT = Decimal(repr(sys.float_info.max))
_UNBOUNDED = 9999  # the magnitude that represents a missing bound


class NumberRange(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: Decimal = Decimal("-Infinity")
    high: Decimal = Decimal("Infinity")

    @classmethod
    def from_constraints(cls, constraints: SchemaConstraints, *, is_integer: bool) -> "NumberRange":
        low = max([cls().low, *_iter_bounds(constraints, "Minimum", 1, is_integer)])
        return cls(low, min([cls().high, *_iter_bounds(constraints, "Maximum", -1, is_integer)]))

    def contains_value(self, value: float) -> bool:
        return self.low <= Decimal(repr(value)) <= self.high


def _iter_bounds(
    constraints: SchemaConstraints, keyword: str, direction: int, is_integer: bool
) -> Iterator[Decimal]:
    """Yield the inclusive bounds for `keyword`. `direction` is 1 for minimum, -1 for maximum."""
    round_inward = math.ceil if direction > 0 else math.floor
    for part in constraints.parts:
        inclusive = constraints.get_value(part, keyword.lower(), *NUMBER)
        exclusive = constraints.get_value(part, f"exclusive{keyword}", bool, *NUMBER)
        if isinstance(exclusive, bool):  # draft 4
            exclusive = inclusive if exclusive else None
        bounds = [] if inclusive is None else [inclusive]
        if exclusive is not None and (
            is_integer if abs(exclusive) < 2**53 else type(exclusive) is int
        ):
            bounds.append(direction - round_inward(-exclusive))
        elif exclusive is not None:  # the tool rounds to a float, which must differ from the bound
            bounds.append(math.nextafter(exclusive, direction * math.inf))
        decimals = (Decimal(repr(bound)) for bound in bounds)
        yield from (Decimal(round_inward(bound)) if is_integer else bound for bound in decimals)


def build_number_terminal(
    rules: RuleSet, constraints: SchemaConstraints, *, is_integer: bool
) -> str:
    """Return the terminal for the numbers, or the integers, that `constraints` allows."""
    if any(not is_integer or step != 1 for step in constraints.get_values("multipleOf", *NUMBER)):
        constraints.unenforced.add("multipleOf")
    low, high = NumberRange.from_constraints(constraints, is_integer=is_integer)
    if low > high:
        constraints.mark_unenforced("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        low, high = NumberRange()
    if not is_integer and (low, high) == NumberRange():
        return rules.add_terminal(f"/-?{_UNSIGNED}/")
    alternatives = [_ZERO] if low <= 0 <= high else []
    for sign, minimum, maximum in (
        ("", low, high),
        ('"-" ', high.copy_negate(), low.copy_negate()),
    ):
        if maximum <= 0:
            continue
        minimum = max(minimum, Decimal(is_integer))
        if not minimum and maximum.is_infinite():
            alternatives.append(f"{sign}/{_UNSIGNED}/")
            continue
        # a JSON parser reads 1e400 as infinity, which is not an integer
        if is_integer and maximum.is_infinite():
            alternatives.append(f"{sign}/[1-9][0-9]{{{_get_magnitude(minimum)},}}{_ZERO_FRACTION}/")
            maximum = max(minimum, _MAX_FLOAT)
        alternatives += [
            sign + alternative
            for alternative in _iter_positive_terminals(rules, minimum, maximum, is_integer)
        ]
    return rules.add_terminal(join_alternatives(alternatives))


def _iter_positive_terminals(
    rules: RuleSet, minimum: Decimal, maximum: Decimal, is_integer: bool
) -> Iterator[str]:
    """Yield the terminals for the positive numbers from `minimum` to `maximum`.

    Each bound's magnitude has a terminal that compares digits, and one more terminal covers the
    magnitudes between them. llguidance checks that each prefix of an intersection can be completed,
    which is slow if it cannot. Each operand therefore rejects the first excess digit.
    """
    first = _get_magnitude(minimum) if minimum else -_UNBOUNDED
    last = _get_magnitude(maximum) if maximum.is_finite() else _UNBOUNDED
    boundaries = {last: [_build_digit_comparison(maximum, -1)]} if maximum.is_finite() else {}
    if minimum and _get_significant_digits(minimum) != "1":
        boundaries.setdefault(first, []).append(_build_digit_comparison(minimum, 1))
    intervals = [(boundary, boundary, comparisons) for boundary, comparisons in boundaries.items()]
    if (first_interior := first + (first in boundaries)) < last:
        intervals.append((first_interior, last - 1, []))
    for low, high, comparisons in intervals:
        if is_integer:
            # Unless the minimum is 1, `5.0` may be out of range and valid only as part of `5.0e2`.
            magnitudes = _build_integer_terminal(low, high, allows_mantissa_point=minimum == 1)
        else:
            magnitudes = _build_magnitude_terminal(low, high)
        yield rules.add_terminal(" & ".join(map(rules.add_terminal, [magnitudes, *comparisons])))


def build_number_enum(rules: RuleSet, values: Iterable[float], *, is_integer: bool) -> str:
    """Return the terminal for the numbers in `values`."""
    groups: dict[tuple[bool, int], list[str]] = {}
    alternatives = []
    for value in (Decimal(repr(value)) for value in values):
        if value:
            digits = r"\.?".join(_get_significant_digits(value))
            groups.setdefault((value < 0, _get_magnitude(value)), []).append(digits)
        else:
            alternatives.append(_ZERO)
    build_terminal = _build_integer_terminal if is_integer else _build_magnitude_terminal
    for (is_negative, magnitude), group in groups.items():
        digits = f"/[0.]*({'|'.join(group)})[0.]*{_EXPONENT}/"
        sign = '"-" ' if is_negative else ""
        alternatives.append(
            f"{sign}({digits} & {rules.add_terminal(build_terminal(magnitude, magnitude))})"
        )
    return rules.add_terminal(join_alternatives(alternatives))


def _get_significant_digits(value: Decimal) -> str:
    return "".join(map(str, value.as_tuple().digits)).rstrip("0")


def _get_magnitude(value: Decimal) -> int:
    return value.adjusted() + 1


def _build_digit_comparison(bound: Decimal, direction: int) -> str:
    """Return the regular expression that compares significant digits with those of `bound`.

    It matches equal or greater digits if `direction` is 1, and equal or smaller digits if it is -1.
    """
    digits = _get_significant_digits(bound)[:_MAX_COMPARED_DIGITS]
    suffix = "[0.]*" if direction < 0 and digits == _get_significant_digits(bound) else "[0-9.]*"
    for index, digit in reversed(list(enumerate(map(int, digits)))):
        other_digits = range(digit + 1, 10) if direction > 0 else range(index == 0, digit)
        alternatives = [
            f"{digit}{suffix}",
            *([f"[{other_digits[0]}-{other_digits[-1]}][0-9.]*"] if other_digits else []),
        ]
        suffix = f"({'|'.join(alternatives)})"
        if index:  # fewer digits than the bound's make a smaller number
            suffix = rf"(\.?{suffix})" + "?" * (direction < 0)
    return f"/[0.]*{suffix}{_EXPONENT}/"


@functools.lru_cache(256)
def _build_magnitude_terminal(low: int, high: int) -> str:
    """Return the terminal body for the positive numbers of magnitude `low` to `high`."""
    alternatives = []
    if high > 0:
        max_digits = high - 1 if high < _UNBOUNDED - 1 else ""
        alternatives.append(rf"[1-9][0-9]{{{max(low, 1) - 1},{max_digits}}}(\.[0-9]+)?")
    if low == -_UNBOUNDED:
        alternatives.append(rf"0\.0{{{max(0, -high)},}}[1-9][0-9]*")
    elif (min_zeros := max(0, -high)) <= (max_zeros := min(-low, _FLOAT_DIGITS - 1)):
        alternatives.append(rf"0\.0{{{min_zeros},{max_zeros}}}[1-9][0-9]*")
    # Each additional digit before the point adds one to the magnitude, and each zero after the
    # point subtracts one.
    normalized, *unnormalized = (
        f"[1-9][0-9]{{{digit_count - 1}}}"
        + rf"(\.[0-9]{{1,{_FLOAT_DIGITS - digit_count}}})?" * (digit_count < _FLOAT_DIGITS)
        + _build_exponent_regex(low - digit_count, high - digit_count)
        for digit_count in range(1, _FLOAT_DIGITS + 1)
    )
    unnormalized += (
        rf"0\.{'0' * zero_count}[1-9][0-9]{{0,{_FLOAT_DIGITS - 1}}}"
        + _build_exponent_regex(low + zero_count, high + zero_count)
        for zero_count in range(3)
    )
    # Under `maximum: 100`, `150` can only continue to an exponent. It must not be padded first.
    return (
        f"/{'|'.join([*alternatives, normalized])}/ | (/{'|'.join(unnormalized)}/ & ~{_FOUR_ZEROS})"
    )


@functools.lru_cache(256)
def _build_integer_terminal(low: int, high: int, *, allows_mantissa_point: bool = False) -> str:
    """Match the integers of `low` to `high` digits. An exponent can only append zeros."""
    fraction = _ZERO_FRACTION if allows_mantissa_point else ""
    alternatives = [f"[1-9][0-9]{{{low - 1},{high - 1}}}{_ZERO_FRACTION}"]
    for digit_count in range(1, min(high, _FLOAT_DIGITS) + 1):
        exponent = _build_exponent_regex(max(0, low - digit_count), high - digit_count)
        alternatives.append(f"[1-9][0-9]{{{digit_count - 1}}}{fraction}{exponent}")
    return f"/{'|'.join(alternatives)}/"


@functools.lru_cache(4096)
def _build_exponent_regex(low: int, high: int) -> str:
    """Return the regular expression for the exponents from `low` to `high`."""
    alternatives = ["[+-]?0{1,3}"] if low <= 0 <= high else []
    for sign, bounds in ((r"\+?", (low, high)), ("-", (-high, -low))):
        widths = {
            width: intersect_ranges((bounds,), (10 ** (width - 1), 10**width - 1))
            for width in (1, 2, 3)
        }
        patterns = [
            build_digits_regex(ranges, width, 10) for width, ranges in widths.items() if ranges
        ]
        if bounds[1] > 999:  # larger than any finite bound
            patterns.append("[1-9][0-9]{3,}")
        if patterns:
            alternatives.append(f"{sign}0{{0,2}}({'|'.join(patterns)})")
    return f"[eE]({'|'.join(alternatives)})"
