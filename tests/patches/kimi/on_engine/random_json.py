"""Write a value as JSON, with random whitespace, escapes, key order and number notation."""

import json
from decimal import Decimal

WHITESPACE = ["", "", "", " ", " ", "  ", "\t", "\r\n", "\n    ", "\n\n"]


def serialize_randomly(value, rng):
    def join_entries(brackets, entries):
        return brackets[0] + (",".join(entries) or rng.choice(WHITESPACE)) + brackets[1]

    if isinstance(value, dict):
        members = rng.sample(list(value.items()), len(value))
        text = join_entries(
            "{}", [f"{serialize_randomly(k, rng)}:{serialize_randomly(v, rng)}" for k, v in members]
        )
    elif isinstance(value, list):
        text = join_entries("[]", [serialize_randomly(item, rng) for item in value])
    elif isinstance(value, str):
        text = '"' + "".join(_serialize_character(character, rng) for character in value) + '"'
    else:
        text = serialize_number(value, rng) if type(value) in (int, float) else json.dumps(value)
    return rng.choice(WHITESPACE) + text + rng.choice(WHITESPACE)


def serialize_number(value, rng):
    """Serialize a number. An integer gets no nonzero fraction and no negative exponent."""
    exact = Decimal(repr(value))
    if value % 1 == 0:
        digits = str(int(exact))
        mantissa = digits.rstrip("0")
        if not value or len(mantissa) > 17 or rng.random() < 0.5:
            return digits + rng.choice(["", "", ".0", ".000"])
        return f"{mantissa}{rng.choice(['e', 'E', 'e+', 'e+0'])}{len(digits) - len(mantissa)}"
    shift = rng.choice([0, rng.randint(-2, 2)])
    if len(exact.as_tuple().digits) > 14 or "00" in "".join(map(str, exact.as_tuple().digits)):
        shift = 0
    power = rng.choice([None, exact.adjusted() + shift])
    sign, digits, exponent = exact.as_tuple()
    text = format(Decimal((sign, digits, exponent - (power or 0))), "f")
    if power is None:
        return text + rng.choice(["", "", "0", "000"])
    sign = "-" if power < 0 else rng.choice(["", "+"] if power else ["", "+", "-"])
    return f"{text}{rng.choice('eE')}{sign}{abs(power):0{rng.randint(1, 3)}}"


def _serialize_character(character, rng):
    if rng.random() < 0.75:
        return r"\/" if character == "/" and rng.random() < 0.5 else _escape_minimally(character)
    code_units = character.encode("utf-16-be").hex(" ", 2).split()
    return "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in code_units)


def _escape_minimally(character):
    return json.dumps(character, ensure_ascii=False)[1:-1]
