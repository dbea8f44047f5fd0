"""Tool schemas whose argument `place` has no single `type`."""

from tests.patches.kimi.on_engine.builders import CITY, PARIS

from .reference_cases import build_parameters, build_reference

NULL = {"type": "null"}
NULL_VALUE, PARIS_VALUE = ("null", "null", None), ("object", f"[1]\0{PARIS}", {"city": "Paris"})
_CITY = build_reference("City")
_DEFINITIONS = {
    "City": CITY,
    "MaybeCity": {"oneOf": [_CITY, NULL]},
    "Tree": {"type": "array", "items": {"anyOf": [build_reference("Tree"), NULL]}},
}
# Each value is a tag's type, the model's text with invalid tokens, and the expected argument.
_CASES = {
    "optional-model": ({"anyOf": [_CITY, NULL], "default": None}, PARIS_VALUE, NULL_VALUE),
    "nested-union": ({"anyOf": [build_reference("MaybeCity")]}, PARIS_VALUE, NULL_VALUE),
    "nullable": ({**_CITY, "nullable": True}, PARIS_VALUE, NULL_VALUE),
    "recursive": (
        {"anyOf": [build_reference("Tree"), NULL]},
        ("array", "[[\0Q\0null]]", [[None]]),
    ),
    "object-or-array": (
        {**CITY, "type": ["object", "array"], "items": {"type": "boolean"}},
        PARIS_VALUE,
        ("array", "[\0Q\0true]", [True]),
    ),
    "any-object": ({"type": ["object", "null"]}, PARIS_VALUE),
    "integer": (
        {"type": ["integer", "null"], "minimum": 3},
        ("number", "Q\0-\0" + "7", 7),
        ("number", "20.0", 20.0),
        NULL_VALUE,
    ),
    "bounded-number": ({"type": ["number", "null"], "maximum": 1}, ("number", "25e-6", 25e-6)),
    "bounded-string": ({"type": ["string", "null"], "maxLength": 2}, ("string", "a<", "a<")),
    "enum-without-null": (
        {"type": ["string", "null"], "enum": ["x"]},
        ("string", "Q\0x", "x"),
        NULL_VALUE,
    ),
    "enum": (
        {"enum": ["x", "", 2, True, None, [1, 2]]},
        ("string", "Q\0x", "x"),
        ("string", "", ""),
        ("number", "\0".join("32"), 2),
        ("boolean", "false\0true", True),
        ("array", "[1, 2]", [1, 2]),
        NULL_VALUE,
    ),
    "const": ({"const": "x"}, ("string", "Q\0x", "x")),
    "float-const": ({"const": 0.1}, ("number", "0.1", 0.1)),
}
UNION_CASES = {
    name: (build_parameters(schema, **_DEFINITIONS), values)
    for name, (schema, *values) in _CASES.items()
}
