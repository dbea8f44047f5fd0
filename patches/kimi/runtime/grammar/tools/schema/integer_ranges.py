"""Sets of integers as sorted ranges, and regular expressions for their digits."""

from collections import defaultdict
from collections.abc import Iterable

IntegerRange = tuple[int, int]  # both bounds are inclusive
IntegerRanges = tuple[IntegerRange, ...]  # sorted, and neither overlapping nor adjacent


def merge_ranges(ranges: Iterable[IntegerRange]) -> IntegerRanges:
    merged: list[IntegerRange] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def intersect_ranges(ranges: IntegerRanges, *windows: IntegerRange) -> IntegerRanges:
    clipped = (
        (max(low, first), min(high, last)) for first, last in windows for low, high in ranges
    )
    return tuple((low, high) for low, high in clipped if low <= high)


def group_by_remainders(ranges: IntegerRanges, divisor: int) -> dict[IntegerRanges, IntegerRanges]:
    """Divide the integers by `divisor`, and map each set of remainders to its quotients."""
    remainders: dict[int, list[IntegerRange]] = defaultdict(list)
    for low, high in ranges:
        for quotient in range(low // divisor, high // divisor + 1):
            start = quotient * divisor
            remainders[quotient].append((max(low - start, 0), min(high - start, divisor - 1)))
    groups: dict[IntegerRanges, list[IntegerRange]] = defaultdict(list)
    for quotient, remainder_ranges in remainders.items():
        groups[tuple(remainder_ranges)].append((quotient, quotient))
    return {
        remainder_ranges: merge_ranges(quotients) for remainder_ranges, quotients in groups.items()
    }


def build_digits_regex(ranges: IntegerRanges, width: int, base: int) -> str:
    """Return the regular expression for `ranges`, with `width` digits in upper or lower case."""
    if not width:
        return ""
    alternatives = []
    for remainder_ranges, leading_digits in group_by_remainders(
        ranges, base ** (width - 1)
    ).items():
        digits = "".join(
            f"{digit:x}" for low, high in leading_digits for digit in range(low, high + 1)
        )
        alternatives.append(f"[{digits}{digits.lstrip('0123456789').upper()}]")
        alternatives[-1] += build_digits_regex(remainder_ranges, width - 1, base)
    return f"({'|'.join(alternatives)})" if alternatives[1:] else alternatives[0]
