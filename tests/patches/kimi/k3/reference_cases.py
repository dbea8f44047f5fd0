"""Tool schemas whose argument `place` is behind a reference."""

from typing import NamedTuple

from tests.patches.kimi.on_engine.builders import CITY, PARIS


class ReferenceCase(NamedTuple):
    parameters: dict
    output: str = f"[1]\0{PARIS}"
    """The model's value. It has invalid tokens, which the model skips if they are masked."""
    expected: object = {"city": "Paris"}
    type_name: str = "object"


def build_object(**properties):
    return {**CITY, "properties": properties, "required": list(properties)}


def build_reference(name):
    return {"$ref": f"#/$defs/{name}"}


def build_parameters(schema, **definitions):
    return {**build_object(place=schema), "$defs": definitions}


def build_doubling_definitions(depth):
    """Return definitions that have 2 ** `depth` leaves if they are expanded."""
    definitions = {f"Level{depth}": CITY}
    for level in range(depth):
        child = {**build_reference(f"Level{level + 1}"), "description": "A child."}
        properties = {"city": {"type": "string"}, "left": child, "right": dict(child)}
        definitions[f"Level{level}"] = {**CITY, "properties": properties}
    return definitions


def _build_tree(child):
    return {**CITY, "properties": {"city": {"type": "string"}, "near": child}}


_CITY, _UNIT = build_reference("City"), build_reference("Unit")
_UNITS = {"type": "string", "enum": ["x", "y"]}
_NESTED = ('{"near": \0Q\0{"city": "Paris"}}', {"near": {"city": "Paris"}})
_TREE = (
    '{"city": "a", "near": \0Q\0{"city": "b", "near": \0Q\0{"city": "c"}}}',
    {"city": "a", "near": {"city": "b", "near": {"city": "c"}}},
)

REFERENCE_CASES = {
    "inline": ReferenceCase(build_object(place=CITY)),
    "$defs": ReferenceCase(build_parameters(_CITY, City=CITY)),
    "definitions": ReferenceCase(
        {**build_object(place={"$ref": "#/definitions/City"}), "definitions": {"City": CITY}}
    ),
    "escaped-pointer": ReferenceCase(
        build_parameters(build_reference("a~1b%20c"), **{"a/b c": CITY})
    ),
    "anchor": ReferenceCase(build_parameters({"$ref": "#city"}, City={**CITY, "$anchor": "city"})),
    "other-property": ReferenceCase(build_object(home=CITY, place={"$ref": "#/properties/home"})),
    "root": ReferenceCase(
        {**build_reference("Root"), "$defs": {"Root": build_object(place=_CITY), "City": CITY}}
    ),
    "root-allOf": ReferenceCase(
        {"allOf": [build_reference("Root")], "$defs": {"Root": build_object(place=CITY)}}
    ),
    "chain": ReferenceCase(build_parameters(build_reference("Alias"), Alias=_CITY, City=CITY)),
    "allOf": ReferenceCase(build_parameters({"allOf": [_CITY], "title": "Place"}, City=CITY)),
    "description": ReferenceCase(build_parameters({**_CITY, "description": "Where."}, City=CITY)),
    "nested": ReferenceCase(
        build_parameters(build_reference("Outer"), Outer=build_object(near=_CITY), City=CITY),
        *_NESTED,
    ),
    "nested-anyOf": ReferenceCase(
        build_parameters(build_object(near={"anyOf": [_CITY, {"type": "null"}]}), City=CITY),
        *_NESTED,
    ),
    "typed-anyOf": ReferenceCase(
        build_parameters({"type": "object", "anyOf": [_CITY, build_object(a=_CITY)]}, City=CITY)
    ),
    "recursive": ReferenceCase(build_parameters(_CITY, City=_build_tree(_CITY)), *_TREE),
    "recursive-property": ReferenceCase(
        build_object(place=_build_tree({"$ref": "#/properties/place"})), *_TREE
    ),
    "recursive-root": ReferenceCase(
        {"type": "object", "properties": {"place": {"$ref": "#"}}},
        '{"place": \0Q\0{}}',
        {"place": {}},
    ),
    "exponential": ReferenceCase(
        build_parameters(build_reference("Level0"), **build_doubling_definitions(30))
    ),
    "string-enum": ReferenceCase(build_parameters(_UNIT, Unit=_UNITS), "Q\0y", "y", "string"),
    "sibling-enum": ReferenceCase(
        build_parameters({**_UNIT, "enum": ["y", "z"]}, Unit=_UNITS), "x\0z\0y", "y", "string"
    ),
    "sibling-bound": ReferenceCase(
        build_parameters({**_UNIT, "maximum": 7}, Unit={"type": "integer", "minimum": 3}),
        "\0".join("295"),
        5,
        "number",
    ),
    "unsupported-keyword": ReferenceCase(
        build_parameters(_UNIT, Unit={"type": "array", "items": _UNITS, "uniqueItems": True}),
        '["\0Q\0y\0"]',
        ["y"],
        "array",
    ),
    "nested-sibling": ReferenceCase(
        build_parameters({"type": "array", "items": {**_UNIT, "enum": ["y"]}}, Unit=_UNITS),
        '["\0x\0y\0"]',
        ["y"],
        "array",
    ),
    "sibling-properties": ReferenceCase(
        build_parameters(
            {**_CITY, "properties": {"unit": _UNIT}, "required": ["unit"]},
            City={**CITY, "additionalProperties": True},
            Unit=_UNITS,
        ),
        '{"city": "Paris"\0}\0, "unit": "\0Q\0y"}',
        {"city": "Paris", "unit": "y"},
    ),
}
