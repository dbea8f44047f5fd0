"""Terminals for the JSON strings that a schema allows."""

from .characters import ALL_CHARACTERS, build_any_characters, build_character_terminal
from .constraints import SchemaConstraints
from .patterns import Pattern, UnsupportedPatternError
from .rules import RuleSet

_MAX_LENGTH = 1_000_000  # no response is long enough to reach a higher bound

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1#|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"(####-{_DAY}|(##{_LEAP}|{_LEAP}00|0000)-02-29)"
_TIME = r"([01]#|2[0-3]):[0-5]#:([0-5]#|60)(\.#+)?([Zz]|[+-]([01]#|2[0-3]):[0-5]#)"
_OCTET = "(25[0-5]|2[0-4]#|1##|[1-9]?#)"
_EMAIL_WORDS = r"[!\x23-'*+./-9=?A-Z^-~\x80-\U0010ffff-]+"
_QUOTED = r'"([^"\\]|\\.)*"'
_FORMATS = {
    name: rf"^{pattern.replace('#', '[0-9]')}\Z"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt ]{_TIME}",
        "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "email": rf"({_EMAIL_WORDS}|{_QUOTED})@({_EMAIL_WORDS}|\[[\t -Z^-~]*\])",
    }.items()
}


def build_any_string(rules: RuleSet) -> str:
    return rules.add_terminal(f"QUOTE {build_any_characters(rules)} QUOTE")


def build_string_terminal(rules: RuleSet, constraints: SchemaConstraints) -> str:
    """Return the terminal for the strings that `constraints` allows."""
    patterns = _build_patterns(rules, constraints)
    operands = [f"(QUOTE {pattern.terminal_name} QUOTE)" for pattern in patterns]
    minimum, maximum = constraints.get_size_bounds("Length")
    maximum = _MAX_LENGTH if maximum is None else min(maximum, _MAX_LENGTH)
    if minimum or maximum < _MAX_LENGTH:
        count = f"{{{min(minimum, maximum)},{'' if maximum == _MAX_LENGTH else maximum}}}"
        characters = build_character_terminal(rules, ALL_CHARACTERS) + count if maximum else ""
        operands.append(f"(QUOTE {characters} QUOTE)")
    if not operands:
        return build_any_string(rules)
    terminal = rules.add_terminal(" & ".join(operands))
    is_trivially_satisfiable = not patterns[1:] and all(
        minimum <= pattern.min_length <= maximum for pattern in patterns
    )
    if is_trivially_satisfiable or rules.can_match(terminal):
        return terminal
    constraints.mark_unenforced("pattern", "format", "minLength", "maxLength")
    return build_any_string(rules)


def _build_patterns(rules: RuleSet, constraints: SchemaConstraints) -> list[Pattern]:
    """Return the schema's patterns, or else the pattern of its format.

    An explicit `pattern` has priority, because it describes the tool's input more exactly.
    """
    formats = [_FORMATS[name] for name in constraints.get_values("format", str) if name in _FORMATS]
    patterns, explicit_patterns = [], constraints.get_values("pattern", str)
    if formats and not (explicit_patterns or constraints.asserts_formats):
        constraints.unenforced.add("format")
        return []
    for source in dict.fromkeys(explicit_patterns or formats[:1]):
        try:
            patterns.append(Pattern(rules, source))
        except UnsupportedPatternError:
            constraints.unenforced.add("pattern")
    return patterns
