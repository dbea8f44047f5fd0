"""The mask accepts a valid value in every usual notation, and rejects every invalid value."""

import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from masking import CallHarness, encode_text, get_unenforced, is_value_accepted, wrap_in_object
from random_json import serialize_number, serialize_randomly
from schema_generator import SchemaGenerator
from vllm._kpatch.kimi.runtime.parsing.schemas import ArgumentsSchema

INTEGER, NUMBER, TEXT = {"type": "integer"}, {"type": "number"}, {"type": "string"}


def test_accepts_valid_call_in_any_notation():
    for seed in range(100):
        schema, make_value = SchemaGenerator(seed).make_tool()
        assert not get_unenforced(schema)
        for attempt in range(2):
            text = serialize_randomly(make_value(), random.Random(2 * seed + attempt))
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            assert CallHarness(schema).is_accepted(text), (seed, text)


def test_random_sampling_gives_valid_calls():
    finished_count = 0
    for seed in range(230):
        schema = SchemaGenerator(seed).make_tool().schema
        if (value := CallHarness(schema).sample_arguments(seed)) is not None:
            jsonschema.Draft202012Validator(schema).validate(value)
            finished_count += 1
    assert finished_count > 120


@pytest.mark.parametrize("seed", range(40))
def test_numbers_match_jsonschema(seed):
    rng = random.Random(seed)
    pool = [0, 1, 7, 10, 12, 99, 100, 101, 250, 65535, 2**53, 1e-9, 0.05, 0.5, 0.999, 19.99, 1e30]
    pool += [-value for value in pool]
    schema = {"type": rng.choice(["integer", "number"])}
    low, high = sorted(rng.sample(pool, 2))
    for keyword_suffix, bound in (("Minimum", low), ("Maximum", high + 2)):
        if keyword := rng.choice([keyword_suffix.lower(), f"exclusive{keyword_suffix}", None]):
            schema[keyword] = bound
    if seed % 5 == 0:
        schema = {"enum": rng.sample(pool, 6)}
    near_bounds = [bound + step for bound in (low, high + 2) for step in (-1, -0.01, 0, 0.01, 1)]
    for value in pool + near_bounds:
        text = serialize_number(value, rng)
        assert Decimal(text) == Decimal(repr(value))
        assert is_value_accepted(schema, text) == jsonschema.Draft202012Validator(schema).is_valid(
            value
        ), text


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (INTEGER, "7" * 617, "7" * 617 + ".5"),
        ({**INTEGER, "minimum": 500}, "1" + "0" * 400 + ".0", "-" + "7" * 617),
        ({**INTEGER, "maximum": 5}, "-" + "7" * 617, "7" * 617),
        ({**NUMBER, "minimum": 0}, "1" * 90 + "." + "2" * 90 + "e-12345", "-1e-400"),
        ({**NUMBER, "minimum": 2.5}, "1e400", "1e-4000"),
        ({**NUMBER, "minimum": 2.5}, "3e12345", "-3e12345"),
        ({**NUMBER, "minimum": 2.5}, "7" * 617 + ".5", "0." + "0" * 400 + "7"),
        ({**NUMBER, "maximum": -2.5}, "-1e400", "1e400"),
        ({**NUMBER, "minimum": 0, "maximum": 1}, "1e-400", "1e400"),
        ({**NUMBER, "minimum": -1, "maximum": 1}, "-2.5E-12345", "-2.5E12345"),
        ({**NUMBER, "maximum": 0.001}, "0." + "0" * 400 + "7", "0.007"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_unbounded_side_accepts_any_magnitude(schema, valid, invalid):
    assert is_value_accepted(schema, valid)
    assert not is_value_accepted(schema, invalid)


def is_prefix_accepted(schema, prefix):
    return CallHarness(wrap_in_object(schema)).grammar.accept_tokens(
        "", encode_text(f'{{"a": {prefix}')
    )


@pytest.mark.parametrize(
    ("schema", "prefixes"),
    [
        (INTEGER, "1.5 2.7 -0.5 0.01 10e-1"),
        ({**INTEGER, "maximum": 100}, "150 101 1000 1.5"),
        ({**INTEGER, "minimum": 500, "maximum": 600}, "5. 55. 0 7 5000"),
        ({**INTEGER, "minimum": 5}, "1. 0"),
        ({"enum": [15, 2]}, "1. 150 20 0"),
        ({**INTEGER, "enum": [15.0]}, "1. 150"),
        ({"type": ["integer", "null"]}, "1.5"),
    ],
    ids=str,
)
def test_integer_rejects_prefix_that_needs_exponent(schema, prefixes):
    assert [prefix for prefix in prefixes.split() if is_prefix_accepted(schema, prefix)] == []


@pytest.mark.parametrize(
    ("schema", "prefix", "max_zero_count"),
    [
        ({**NUMBER, "maximum": 100}, "15", 3),
        ({**NUMBER, "maximum": 100}, "150.", 2),
        ({**NUMBER, "maximum": 100}, "150e-", 2),
        ({**NUMBER, "maximum": 1}, "5.", 16),
        ({**NUMBER, "minimum": 2.5}, "0.", 2),
        ({**NUMBER, "exclusiveMinimum": 0}, "0.", 16),
        ({"enum": [1.5]}, "15", 3),
    ],
    ids=str,
)
def test_out_of_range_prefix_limits_zeros(schema, prefix, max_zero_count):
    assert is_prefix_accepted(schema, prefix + "0" * max_zero_count)
    assert not is_prefix_accepted(schema, prefix + "0" * (max_zero_count + 1))


def test_parser_allows_null_for_nullable_enum():
    allowed = ArgumentsSchema(
        wrap_in_object({"type": ["string", "null"], "enum": ["a"]})
    ).get_constraint("a")
    assert [value for value in (None, "a", "b", 1, []) if allowed.accepts_value(value)] == [
        None,
        "a",
    ]


def test_bounded_number_accepts_float_repr():
    rng, schema = random.Random(0), {**NUMBER, "minimum": -1e300, "maximum": 1e300}
    values = [rng.uniform(-10, 10) * 10.0 ** rng.randint(-30, 30) for _ in range(60)]
    values += [1.0000000000000002e-7, 5e-324]
    assert [value for value in values if not is_value_accepted(schema, repr(value))] == []


def build_pattern_schema(pattern, **keywords):
    return {**TEXT, "pattern": pattern, **keywords}


@pytest.mark.parametrize("seed", range(20))
def test_string_accepts_lone_surrogates_and_long_whitespace(seed):
    rng = random.Random(seed)
    fragments = [r"\ud83d", r"\uDE00", r"\udbff", "😀", "é", r"\n", " " * 150, ", : { ["]
    text = '"' + "".join(rng.choices(fragments, k=4)) + '"'
    value = json.loads(text)
    sized = {**TEXT, "minLength": len(value), "maxLength": len(value)}
    counting_schemas = [sized, build_pattern_schema("^[^x]+$"), build_pattern_schema(r"[\s\S]")]
    for schema in (
        TEXT,
        {"const": value},
        *counting_schemas * (not re.search("[\udc00-\udfff]", value)),
    ):
        assert is_value_accepted(schema, text), (schema, text)
    for schema in ({"type": "object"}, {"required": [value]}):
        assert is_value_accepted(schema, f"{{{text}: 1}}"), (schema, text)


def test_whitespace_is_limited_to_100_characters():
    assert is_value_accepted({}, f"[1,{' ' * 100}2]")
    assert not is_value_accepted({}, f"[1,{' ' * 101}2]")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (NUMBER, "25e-6 100e6 0.0 -0 1E+400", "01 1. .5 +1 1e NaN"),
        (INTEGER, "20.0 1e6 1.0E6 1e308 -0.0 " + "9" * 80, "2.5 1e-1 2.5e3 1200e-2 2e308"),
        (
            {**NUMBER, "maximum": 1},
            "25e-6 12.5e-3 0.5e-3 1.000000e-05",
            "15e-1 1." + "2" * 17 + "e-1",
        ),
        ({**NUMBER, "minimum": 1, "maximum": 1e9}, "2.5e3 100e6 1500e-3", "2.5e9"),
        ({"type": ["string", "null"], "enum": ["a"]}, 'null "a"', '"b"'),
        ({"type": ["null", "integer"], "const": 1}, "null 1", "2"),
        ({"type": ["string", "null"], "allOf": [{"enum": ["a"]}]}, 'null "a"', '"b"'),
        ({"type": ["string", "null"], "allOf": [TEXT], "enum": ["a"]}, '"a"', "null"),
        ({"enum": ["a"]}, '"a"', "null"),
        ({**NUMBER, "minimum": 0, "maximum": 0.05}, "2e-2 50e-3 0e9 1e-300", "2 6e-2 -1e-9"),
        ({**NUMBER, "exclusiveMinimum": 0}, "5e-324 0." + "0" * 16 + "1", "0 0.0 1e-400"),
        ({**NUMBER, "exclusiveMaximum": 1}, "0.9999999999999999 -1e9", "1 0." + "9" * 20),
        ({**NUMBER, "maximum": 1, "exclusiveMaximum": True}, "0.5", "1"),
        ({**INTEGER, "minimum": 0.5, "exclusiveMaximum": 2.5}, "1 2", "0 3"),
        ({**INTEGER, "maximum": int(1.7e308)}, "1e308", "1.8e308"),
        ({**INTEGER, "nullable": True}, "null 1", '"1"'),
        ({**TEXT, "enum": ["a"], "nullable": True}, 'null "a"', '"b"'),
        ({**TEXT, "enum": [None], "nullable": True}, "null", '"a"'),
        ({**TEXT, "anyOf": [INTEGER, TEXT], "nullable": True}, 'null "a"', "1"),
        ({"allOf": [INTEGER], "nullable": True}, "null 1", "true"),
        ({"anyOf": [INTEGER, TEXT], "x-nullable": True}, "null 1", "true"),
        ({"enum": [1, True], "const": 1.0}, "1 1.0", "true 10"),
        ({"const": {"x": [1], "y": None}}, '{"y":null,"x":[1.0]}', '{"x":[1]} {"x":[],"y":null}'),
        (
            build_pattern_schema(r"^[\w.]+$"),
            r'"José.Müller" "Jos\u00e9" "नमस्ते" "城"',
            '"a-b" "😀" ""',
        ),
        (build_pattern_schema(r"^[^\w]\W$"), '"éé" "--"', '"a-" "-a"'),
        (build_pattern_schema(r"^\d+$"), r'"12" "١٢" "1\n"', r'"a" "1\n\n"'),
        (build_pattern_schema(r"^\S\s$"), r'"\u00a0\u00a0" "a\ufeff"', r'"\t\t" "aa"'),
        (build_pattern_schema("^[[:alnum:]_-]+$"), '"abc_1" "é"', '"a.b"'),
        (build_pattern_schema("^[^[:space:]]+$"), '"a]"', r'"a\tb"'),
        (build_pattern_schema(r"^\p{Lu}\P{Lu}*\z"), '"Été"', '"été" "AB"'),
        (build_pattern_schema(r"^(?<v>v)\d+$", maxLength=4), '"v123"', '"v1234"'),
        (build_pattern_schema("^a+b+$", minLength=3, maxLength=4), '"aab" "abbb"', '"ab" "aabbb"'),
        (build_pattern_schema("(^a|b$)|^(c|d)$"), '"ax" "xb" "c"', '"xa" "bx" "cx"'),
        (build_pattern_schema("^(a|b)c|d"), '"acx" "xdx"', '"xac"'),
        ({"allOf": [build_pattern_schema("a"), build_pattern_schema("b")]}, '"ba"', '"a" "b"'),
        ({**TEXT, "maxLength": 2}, r'"😀\n" "\ud83d\ude00é" "\u007f"', r'"abc" "ab\ud83d"'),
        (build_pattern_schema("^[^a]b$"), r'"\ud83db" "\ud83d\ude00b"', r'"\ud83d" "\ud83d\ude00"'),
        ({**TEXT, "minLength": 2}, r'"\ud83d\ude00a"', r'"\ud83d\ude00"'),
        ({"enum": ["\ud83d", "😀"]}, r'"\ud83d" "\ud83d\ude00"', r'"\ude00"'),
        ({**TEXT, "maxLength": 0}, '""', '"a"'),
        ({**TEXT, "format": "time"}, '"14:30:00Z" "23:59:60.5z"', '"24:00:00Z"'),
        ({**TEXT, "format": "date"}, '"2024-02-29" "2000-02-29"', '"2023-02-29" "2024-04-31"'),
        ({**TEXT, "format": "email"}, r'"é@b.c" "\"a@\"@[127.0.0.1]"', '"a" "a@"'),
        ({**TEXT, "format": "email"}, r'"a@my_host.org" "\"a\tb\"@[]"', '"a@b@c" "@b"'),
        ({"minItems": 2, "maxItems": 3, "prefixItems": [TEXT]}, '["",1] ["",1,1]', '[""] [1,1]'),
        ({"prefixItems": [True, False]}, "[] [1]", "[1,2]"),
        ({"properties": {"x": False}}, '{"y":1}', r'{"x":1} {"\u0078":1}'),
        ({"required": ["x"]}, '{"y":1,"z":1,"x":1,"w":1}', '{"y":1} {"x":1,"x":1}'),
    ],
    ids=lambda value: str(value)[:60],
)
def test_keyword_accepts_union_of_dialects(schema, valid, invalid):
    assert not get_unenforced(wrap_in_object(schema))
    assert [
        text for text in f"{valid} {invalid}".split() if is_value_accepted(schema, text)
    ] == valid.split()


@pytest.mark.parametrize("size", [14, 64, 200])
def test_accepts_any_property_order(size):
    names = [f"p{index}" for index in range(size)]
    schema = {"properties": dict.fromkeys(names, INTEGER), "required": names[:64]}
    value = dict.fromkeys(names, 1)
    assert CallHarness(schema).is_accepted(serialize_randomly(value, random.Random(size)))
    del value["p13"]
    assert not CallHarness(schema).is_accepted(json.dumps(value))


def test_undeclared_keys_before_required_key():
    undeclared = {f"k{index}": index for index in range(70)}
    assert is_value_accepted({"required": ["x"]}, json.dumps({**undeclared, "x": 1}))
    assert not is_value_accepted({"required": ["x"]}, json.dumps(undeclared))


@pytest.mark.parametrize(
    "schema",
    [
        {
            "$ref": "#/$defs/A%20B",
            "$defs": {"A B": wrap_in_object(INTEGER), "A%20B": wrap_in_object(TEXT)},
        },
        {"$ref": "#/x/1/a~1b~0", "x": [0, {"a/b~": wrap_in_object(INTEGER)}]},
        {"$ref": "#A", "$defs": {"x": {"$anchor": "A", **wrap_in_object(INTEGER)}}},
        {
            "$ref": "A",
            "$defs": {"x": {"$id": "A", **wrap_in_object({"$ref": "#/n"}), "n": INTEGER}},
        },
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            **wrap_in_object({"$ref": "#/definitions/n", "maximum": 0}),
            "definitions": {"n": INTEGER},
        },
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            **wrap_in_object({"id": "A", "allOf": [{"$ref": "#/n"}], "n": INTEGER}),
            "n": TEXT,
        },
    ],
)
def test_resolves_reference(schema):
    assert CallHarness(schema).is_accepted('{"a": 1}')
    assert not CallHarness(schema).is_accepted('{"a": "1"}')


def test_schema_text_is_escaped():
    text = '/ "\\ r1 T0 %json {} <[1]> \n start: | ~ & \x00'
    value = {text: text}
    schema = {"properties": {text: {"const": text}}, "required": [text]}
    assert CallHarness(schema).is_accepted(json.dumps(value))
    assert not CallHarness(schema).is_accepted(json.dumps({text: ""}))
