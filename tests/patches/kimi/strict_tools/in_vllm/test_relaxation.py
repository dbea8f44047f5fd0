"""The grammar reports each keyword that it does not enforce, and a call can always be ended."""

import json
import random

import pytest
from masking import CallHarness, get_unenforced, wrap_in_object
from vllm._kpatch.kimi.runtime.grammar.tools.pruning import prune_schema

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
UNSATISFIABLE = "a part that no value fits"
UNSATISFIABLE_ARRAY = {"type": "array", "enum": ["open"]}
KEYWORDS = """type properties required items prefixItems additionalProperties enum const anyOf oneOf
    allOf $ref minimum maximum exclusiveMinimum minLength maxLength minItems maxItems pattern format
    multipleOf patternProperties propertyNames minProperties nullable $id a""".split()  # noqa: SIM905
LEAVES = [None, True, False, -1, 0, 2, 0.5, 1e308, "#", "#/a", "(", "^a*$", "object", "string", "a"]


@pytest.mark.parametrize(
    ("schema", "unenforced"),
    [
        ({"oneOf": [INTEGER, TEXT]}, ()),
        ({"oneOf": [INTEGER, {"type": "number"}]}, ("oneOf",)),
        ({**INTEGER, "multipleOf": 1}, ()),
        ({**INTEGER, "multipleOf": 2}, ("multipleOf",)),
        ({**TEXT, "anyOf": [INTEGER, TEXT]}, ()),
        *(
            ({**TEXT, "pattern": pattern}, ("pattern",))
            for pattern in r"(a)\1 (?i)a \ba a$b [^] a{,2} [a&&b] [a[b]] [\w-a] \ud83d".split()  # noqa: SIM905
        ),
        ({**TEXT, "format": "password", "title": "A", "x-hint": 1}, ()),
        ({"patternProperties": {"^a": INTEGER}}, ("patternProperties",)),
        (
            {"propertyNames": {"maxLength": 1}, "maxProperties": 0},
            ("maxProperties", "propertyNames"),
        ),
        ({"required": [str(name) for name in range(65)]}, ("required",)),
        ({"contains": INTEGER, "uniqueItems": False}, ("contains",)),
        ({"if": INTEGER, "then": False}, ("if",)),
        ({"$ref": "other.json#/a"}, ("$ref",)),
        ({"properties": [], "minimum": "1"}, ("minimum", "properties")),
    ],
    ids=lambda value: str(value)[:60],
)
def test_reports_unenforced_keywords(schema, unenforced):
    assert get_unenforced({"properties": {"a": schema}}) == unenforced


@pytest.mark.parametrize(
    ("dialect", "is_enforced"),
    [
        ("http://json-schema.org/draft-07/schema#", True),
        ("http://json-schema.org/draft-04/schema#", True),
        ("http://json-schema.org/draft-03/schema#", False),
        ("https://example.com/meta", False),
    ],
)
def test_bounds_and_formats_need_known_dialect(dialect, is_enforced):
    for schema, value in [({**INTEGER, "minimum": 10}, "1"), ({"format": "time"}, '"08:30:06"')]:
        parameters = {"$schema": dialect, **wrap_in_object(schema)}
        assert CallHarness(parameters).is_accepted(f'{{"a": {value}}}') != is_enforced
        assert get_unenforced(parameters) == (
            () if is_enforced else ("bounds, under an unknown $schema",)
        )


@pytest.mark.parametrize("draft", ["draft/2019-09/schema", "draft/2020-12/schema", "v1"])
def test_format_is_annotation_in_newer_drafts(draft):
    def build_parameters(schema):
        return {"$schema": f"https://json-schema.org/{draft}", **wrap_in_object(schema)}

    assert CallHarness(build_parameters({"format": "time"})).is_accepted('{"a": "08:30:06"}')
    assert get_unenforced(build_parameters({"format": "time"})) == ("format",)
    assert not CallHarness(build_parameters({"format": "time", "pattern": "Z$"})).is_accepted(
        '{"a": "08:30:06"}'
    )
    assert not CallHarness(build_parameters({**INTEGER, "minimum": 10})).is_accepted('{"a": 1}')


@pytest.mark.parametrize("name", ["date", "time", "date-time", "uuid", "ipv4", "email"])
def test_pruning_bounds_removes_format(name):
    parameters = wrap_in_object({**TEXT, "format": name})
    assert not CallHarness(prune_schema(parameters, keep_bounds=True)).is_accepted('{"a": "soon"}')
    assert CallHarness(prune_schema(parameters, keep_bounds=False)).is_accepted('{"a": "soon"}')


@pytest.mark.parametrize("required", [[], ["a"]])
@pytest.mark.parametrize(
    ("schema", "value", "unenforced"),
    [
        (UNSATISFIABLE_ARRAY, '["open"]', UNSATISFIABLE),
        ({**UNSATISFIABLE_ARRAY, "type": ["array", "null"]}, '["open"]', UNSATISFIABLE),
        ({**UNSATISFIABLE_ARRAY, "nullable": True}, '["open"]', UNSATISFIABLE),
        ({**UNSATISFIABLE_ARRAY, "nullable": True}, "null", UNSATISFIABLE),
        ({"allOf": [UNSATISFIABLE_ARRAY], "x-nullable": True}, '["open"]', UNSATISFIABLE),
        ({"allOf": [TEXT, INTEGER], "nullable": True}, "1", UNSATISFIABLE),
        ({"anyOf": [UNSATISFIABLE_ARRAY, {"type": "null"}]}, '["open"]', UNSATISFIABLE),
        ({"type": "array", "items": UNSATISFIABLE_ARRAY}, '[["open"]]', UNSATISFIABLE),
        ({"type": "object", **wrap_in_object(UNSATISFIABLE_ARRAY)}, '{"a": "open"}', UNSATISFIABLE),
        ({"type": "object", **wrap_in_object({"$ref": "#/properties/a"})}, "{}", UNSATISFIABLE),
        ({"enum": []}, "1", UNSATISFIABLE),
        ({"allOf": [TEXT, INTEGER]}, "1", UNSATISFIABLE),
        ({"type": ["integer", "null"], "minimum": 2, "maximum": 1}, "15", "minimum"),
        ({**INTEGER, "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "15", "exclusiveMinimum"),
        ({**TEXT, "pattern": "^a{5}$", "maxLength": 3}, '"aaaaa"', "maxLength"),
        ({**TEXT, "pattern": r"^(aa)+\Z", "minLength": 3, "maxLength": 3}, '"aaa"', "pattern"),
        ({**TEXT, "allOf": [{"pattern": "^a+$"}, {"pattern": "^b+$"}]}, '"a"', "pattern"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, "[1, 2, 3]", "maxItems"),
    ],
    ids=str,
)
def test_only_unsatisfiable_subschema_is_relaxed(schema, value, unenforced, required):
    parameters = {"properties": {"a": schema, "b": INTEGER}, "required": required}
    assert unenforced in get_unenforced(parameters)
    assert CallHarness(parameters).is_accepted(f'{{"a": {value}, "b": 1}}')
    assert not CallHarness(parameters).is_accepted(f'{{"a": {value}, "b": "1"}}')


@pytest.mark.parametrize(
    "schema", [False, TEXT, {"anyOf": [UNSATISFIABLE_ARRAY, TEXT]}, {"enum": [1]}]
)
def test_arguments_are_always_an_object(schema):
    assert get_unenforced(schema) == (UNSATISFIABLE,)
    assert CallHarness(schema).is_accepted('{"a": 1}')
    assert not CallHarness(schema).is_accepted("1")


def test_malformed_property_keeps_others_enforced():
    def make_random_json(rng, depth):
        kind = rng.choice([dict, list, None] if depth else [dict]) if depth < 3 else None
        if kind is None:
            return rng.choice(LEAVES)
        items = [make_random_json(rng, depth + 1) for _ in range(rng.randint(0, 4))]
        return items if kind is list else {rng.choice(KEYWORDS): item for item in items}

    for seed in range(300):
        malformed = make_random_json(random.Random(seed), 0)
        schema = {
            "properties": {"odd": malformed, "b": {"const": "kept"}},
            "required": ["odd", "b"],
        }
        value = CallHarness(schema).sample_arguments(seed, max_steps=150)
        assert value is None or value["b"] == "kept", json.dumps(malformed)
