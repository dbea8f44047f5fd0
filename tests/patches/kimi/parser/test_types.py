"""Tests the lossless coercion of top-level values to the types that the schema allows."""

import pytest

from kpatch.patches.kimi.runtime.parsing.tools import Tool
from tests.patches.kimi.parser.driver import create_parser, feed_output, parse_output

CALL_PREFIX = "[C]functions.f:0[A]"
DEFINITIONS = {"n": {"type": "integer"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}


def build_tools(schema):
    schema = {"type": schema} if isinstance(schema, str | list) else schema
    return (Tool("f", {"properties": {"v": schema}, "$defs": DEFINITIONS}),)


def parse_arguments(arguments, tools, end="[/C]", **options):
    ((_, text),) = parse_output(CALL_PREFIX + arguments + end, tools=tools, **options)
    return text


@pytest.mark.parametrize(
    ("schema", "generated", "expected"),
    [
        ("integer", '"10"', "10"),
        ("int", '"-12345678901234567890"', "-12345678901234567890"),
        ("number", '"1.10"', "1.10"),
        ("number", '"3"', "3"),
        ("boolean", '"false"', "false"),
        ("array", r'"[\"a\", 1]"', '["a", 1]'),
        ("object", r'" {\"a\": \"文\"}\n"', '{"a": "文"}'),
        (["integer", "null"], '"null"', "null"),
        ("string", "94110", '"94110"'),
        ("string", "1.10", '"1.10"'),
        ("string", "true", '"true"'),
        (["string", "integer"], "1.5", '"1.5"'),
        ({"enum": [1, 2]}, '"2"', "2"),
        ({"const": "7"}, "7", '"7"'),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, '"true"', "true"),
        ({"allOf": [{"$ref": "#/$defs/n"}]}, '"1"', "1"),
        ({"type": "integer", "nullable": True}, '"null"', "null"),
    ],
)
def test_coerces_value(schema, generated, expected):
    template = '{ "a": "1", "v" : %s ,"b": {"v": "1"}}'
    assert parse_arguments(template % generated, build_tools(schema)) == template % expected


@pytest.mark.parametrize(
    ("schema", "generated"),
    [
        *(("integer", text) for text in ('"ten"', '"007"', '"1.5"', '"1.0"', '"true"', '""')),
        *(("integer", text) for text in ("1.5", "true", '"1" "2"', "'1'", f'"{"9" * 5000}x"')),
        *(("number", text) for text in ('"NaN"', '"1e999"', '"1,5"')),
        *(("boolean", text) for text in ('"yes"', '"1"', "1")),
        *(("array", text) for text in ('"a"', '"{}"', '"[1"', '"[NaN]"', r'"[\"\ud83d\"]"')),
        *(("string", text) for text in ("null", "[1]", '{"a": 1}', "007", "NaN", "trueish")),
        (["string", "integer"], '"10"'),
        (["string", "integer"], "10.0"),
        ({"type": "array", "items": {"type": "integer"}}, '["1"]'),
        ({"anyOf": [{"type": "integer"}, {}]}, '"1"'),
        ({"$ref": "#/$defs/loop"}, '"1"'),
        ({"$ref": "#/$defs/absent"}, '"1"'),
        *((schema, '"1"') for schema in ({}, None, True, "uuid", {"type": {}}, {"enum": 1})),
    ],
)
def test_preserves_uncoercible_value(schema, generated):
    arguments = f'{{"v": {generated}}}'
    assert parse_arguments(arguments, build_tools(schema)) == arguments


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"type": "integer"}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"v": {"type": "integer"}}}}},
        {"allOf": [{"properties": {"v": {"type": "integer"}}}]},
        {"$ref": "#/$defs/A%20B", "$defs": {"A B": {"properties": {"v": {"type": "integer"}}}}},
        {"$ref": "#/x/0", "x": [{"properties": {"v": {"type": "integer"}}}]},
    ],
)
def test_resolves_indirect_type(schema):
    assert parse_arguments('{"v": "1"}', (Tool("f", schema),)) == '{"v": 1}'


def test_double_encoded_arguments():
    assert parse_arguments(r' " {\"v\": \"1\"}" ', build_tools("integer")) == '{"v": 1}'
    assert parse_arguments(r'"{\"v\": \"1\"}"', ()) == '{"v": "1"}'
    for arguments in ('"[1]"', '""', r'"{\"v\": 1"', '"{}" x'):
        assert parse_arguments(arguments, build_tools("integer")) == arguments


@pytest.mark.parametrize(("schema", "truncated"), [("integer", '{"v": "1'), ("string", '{"v": 94')])
def test_retains_truncated_value(schema, truncated):
    assert parse_arguments(truncated, build_tools(schema), end="", finish="length") == truncated


def test_buffers_only_coercible_values():
    parser = create_parser(tools=build_tools("integer"))
    assert feed_output(parser, CALL_PREFIX + '{"a": "lo')[0].text == '{"a": "lo'
    assert feed_output(parser, 'ng", "v": "1')[0].text == 'ng", "v": '
    assert feed_output(parser, '0", "v": 12')[0].text == '10, "v": 12'
