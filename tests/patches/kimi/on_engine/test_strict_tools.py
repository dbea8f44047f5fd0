"""Test which output the masks allow when a request's tools are constrained."""

import json

import pytest

from kpatch.patches.kimi.checks.harness.builders import APIS, expand_markers
from tests.patches.kimi.on_engine.builders import (
    CITY,
    FORMAT,
    NAMED,
    PARIS,
    TOOLS,
    build_tool,
    format_call,
    format_section,
    get_calls,
    send_all_variants,
)

pytestmark = pytest.mark.long

WEATHER = [("weather", {"city": "Paris"})]
CHOICES = pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=str)


def generate_arguments(engine, schema, arguments, strict=True):
    """Return the arguments that the client receives if the model tries to generate `arguments`."""
    tools = [build_tool("f", schema, strict=strict)]
    actual = engine.send_request(
        f"</think>{format_section(format_call('f', arguments))}", tools=tools
    )
    (tool_call,) = actual["tool_calls"]
    return tool_call["arguments"]


def wrap_in_object(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


@CHOICES
def test_invalid_tokens_are_masked_in_each_api(engine, choice):
    invalid_call = (
        '[S][C]call\0functions.\0x\0weather:0[A]{"\0x\0city": \0' + '5\0"Paris"\0,\0}[/C][/S]'
    )
    actual = send_all_variants(
        engine, f"Hm.</think>{invalid_call}", APIS, tools=TOOLS, tool_choice=choice
    )
    assert actual == ("Hm.", None, WEATHER)


@CHOICES
@pytest.mark.parametrize(
    "template", ["Hm.[S]{}[/S]", "Hm.</think>{}", "Hm.{}", "Hm.</think>\n[S]\n{}\n[/S]"]
)
def test_call_without_section_or_think_end(engine, choice, template):
    output = template.format(format_call(arguments='{"city": \0' + '5\0"Paris"}'))
    assert send_all_variants(engine, output, tools=TOOLS, tool_choice=choice) == (
        "Hm.",
        None,
        WEATHER,
    )


@pytest.mark.parametrize(
    ("options", "start", "reasoning"),
    [({"thinking": False}, "", None), ({"prefill": False}, "<think>Hm.</think>", "Hm.")],
)
def test_prompt_determines_reasoning_start(engine, options, start, reasoning):
    request = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": options}
    assert send_all_variants(engine, f"{start}No.{format_section()}", **request) == (
        reasoning,
        None,
        WEATHER,
    )


def test_reasoning_and_content_are_unconstrained(engine):
    split_marker = "<\0|tool_call_begin|>functions.x:0 {"
    text = split_marker.replace("\0", "")
    output = f"A {split_marker}</think>B {split_marker}{format_section()} C"
    assert send_all_variants(engine, output, tools=TOOLS) == (f"A {text}", f"B {text} C", WEATHER)
    assert send_all_variants(engine, "Hm.</think>Four.", APIS, tools=TOOLS) == ("Hm.", "Four.", [])
    assert send_all_variants(engine, "Hm.", tools=TOOLS) == ("Hm.", None, [])


@pytest.mark.parametrize("choice", ["required", NAMED], ids=str)
@pytest.mark.parametrize("output", ["Hm.", "Hm.</think>", "Hm.</think>No.", "Hm.[S]"])
def test_forced_call_is_generated(engine, choice, output):
    actual = send_all_variants(engine, output, APIS, tools=TOOLS[:1], tool_choice=choice)
    assert actual == ("Hm.", None, [("weather", {"city": ""})])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 2),
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": NAMED}, 1),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": "none"}, 0),
    ],
)
def test_call_count_follows_request(engine, options, count):
    output = "Hm.</think>" + format_section(format_call(), format_call(index=1))
    assert send_all_variants(engine, output, tools=TOOLS, **options) == (
        "Hm.",
        None,
        WEATHER * count,
    )


def test_padding_to_min_tokens(engine):
    request = {"tools": TOOLS, "tool_choice": NAMED, "min_tokens": 60}
    with engine.start_request(f"</think>{format_section()}" + "\n\0" * 60, **request) as response:
        body = json.load(response)
    assert body["usage"]["completion_tokens"] > 60
    assert body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == PARIS


def test_choices_have_separate_grammars(engine):
    outputs = [
        f"A</think>{format_section()}",
        f"B</think>No.{format_section(format_call('clock', ''))}",
    ]
    with engine.start_request(outputs, tools=TOOLS, tool_choice="required", n=2) as response:
        calls = [c["message"]["tool_calls"][0]["function"] for c in json.load(response)["choices"]]
    assert [(c["name"], c["arguments"]) for c in calls] == [("weather", PARIS), ("clock", "{}")]


def test_markers_inside_a_string_are_text(engine):
    city = expand_markers("a</think>b}[/C][/S][C]c")
    output = "Hm.</think>" + format_section(format_call(arguments=json.dumps({"city": city})))
    assert send_all_variants(engine, output, APIS, tools=TOOLS)[2] == [("weather", {"city": city})]


@pytest.mark.parametrize("name", ["fs.read_file", "web-search", "a:1", "天气", 'q"\\'])
def test_special_characters_in_tool_name(engine, name):
    tools = [build_tool(name, CITY), build_tool(f"{name}2", CITY)]
    actual = engine.send_request(
        f"</think>{format_section(format_call(name))}", tools=tools, tool_choice="required"
    )
    assert get_calls(actual) == [(name, {"city": "Paris"})]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number"}, "25e-6"),
        ({"type": "number"}, "100e6"),
        ({"type": "number", "minimum": 0, "maximum": 0.05}, "2e-2"),
        ({"type": "integer"}, "20.0"),
        ({"type": "integer"}, "1e6"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "25e-6"),
        ({"type": "integer", "nullable": True}, "null"),
        ({"type": ["string", "null"], "enum": ["celsius", "fahrenheit"]}, "null"),
        ({"type": "string", "pattern": r"^[\w ]+$"}, '"José Müller"'),
        ({"type": "string", "pattern": "^[[:alnum:]_-]+$"}, '"abc_1"'),
        ({"type": "array", "enum": ["open"]}, '["open"]'),
    ],
    ids=str,
)
def test_valid_value_is_unchanged(engine, schema, value, strict):
    arguments = f'{{"a": {value}}}'
    assert generate_arguments(engine, {"properties": {"a": schema}}, arguments, strict) == arguments


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "maximum": 100}, "150"),
        ({"type": "integer"}, "1.5"),
        ({"type": "array", "items": {"type": ["integer", "null"]}}, "[2.75, 2.5e3]"),
        ({"type": "string", "format": "time"}, '"14:30:00"'),
        ({"type": "string", "pattern": "^a+$", "maxLength": 2}, '"abc"'),
        ({"type": "array", "maxItems": 1}, "[1, 2]"),
    ],
    ids=str,
)
def test_environment_level_ignores_bounds(engine, schema, value):
    arguments = f'{{"a": {value}}}'
    assert generate_arguments(engine, wrap_in_object(schema), arguments, strict=False) == arguments


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        (f"Hm.</think>{PARIS}", PARIS, []),
        (f"Hm.</think>Sure!\0{PARIS}{format_section()}", PARIS, []),
        (f"Hm.</think>{format_section()}No", None, WEATHER),
        (f"Hm.</think>\n{format_section(format_call(), format_call(index=1))}", None, WEATHER * 2),
        ("Hm." + format_call(arguments="5\0" + PARIS), None, WEATHER),
    ],
)
def test_format_with_tools_allows_calls_or_content(engine, output, content, calls):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}
    for api, options in (("chat", {"response_format": FORMAT}), ("responses", {"text": text})):
        assert send_all_variants(engine, output, [api], tools=TOOLS, **options) == (
            "Hm.",
            content,
            calls,
        )


@pytest.mark.parametrize(
    "response_format", [FORMAT, {"type": "json_object"}], ids=["schema", "object"]
)
@pytest.mark.parametrize("whitespace", ["\n", " ", "\n\n", "\n\0\n\0 \0", "\t\0\r\n"], ids=repr)
def test_leading_whitespace_allows_json_or_a_call(engine, response_format, whitespace):
    request = {"tools": TOOLS, "response_format": response_format}
    _, content, calls = send_all_variants(engine, f"Hm.</think>{whitespace}{PARIS}", **request)
    assert (content, calls) == (whitespace.replace("\0", "") + PARIS, [])
    actual = send_all_variants(engine, f"Hm.</think>{whitespace}{format_section()}", **request)
    assert actual == ("Hm.", None, WEATHER)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"choice": ["yes", "no"]}, "yes"),
        ({"regex": "yes|no"}, "yes"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes"),
        ({"regex": r"\s*(yes|no)"}, "\n\n\nyes"),
    ],
    ids=str,
)
def test_leading_whitespace_with_non_json_format(engine, constraint, expected):
    request, start = {"tools": TOOLS, "structured_outputs": constraint}, "Hm.</think>" + "\n\0" * 3
    assert send_all_variants(engine, f"{start}yes", **request) == ("Hm.", expected, [])
    assert send_all_variants(engine, start + format_section(), **request) == ("Hm.", None, WEATHER)


@pytest.mark.parametrize(
    ("schema", "intended", "expected"),
    [
        ({"type": "integer"}, "1\0.\0005", "1.0"),
        ({"type": "integer"}, "2\0.\00075", "2.0"),
        ({"type": "integer", "maximum": 100}, "1\0005\0000", "15"),
    ],
    ids=repr,
)
def test_invalid_integer_gets_no_exponent(engine, schema, intended, expected):
    assert (
        generate_arguments(engine, wrap_in_object(schema), f'{{"a": \0{intended}\0}}')
        == f'{{"a": {expected}}}'
    )


@pytest.mark.parametrize("seed", range(4))
def test_out_of_range_number_is_not_zero_padded(engine, seed):
    tools = [build_tool("f", wrap_in_object({"type": "number", "maximum": 100}), strict=True)]
    output = "</think>" + format_section(format_call("f", '{"a": 150}'))
    (tool_call,) = engine.send_request(output, tools=tools, script_options={"seed": seed})[
        "tool_calls"
    ]
    assert json.loads(tool_call["arguments"])["a"] <= 100
    assert "0000" not in tool_call["arguments"]


def test_regex_format_with_tools(engine):
    request = {"tools": TOOLS, "structured_outputs": {"regex": "[^!]{3,}"}}
    assert send_all_variants(engine, "Hm.</think>ab!\0c", **request) == ("Hm.", "abc", [])
    invalid_call = format_section(format_call(arguments="5\0" + PARIS))
    assert send_all_variants(engine, f"Hm.</think>{invalid_call}", **request) == (
        "Hm.",
        None,
        WEATHER,
    )


@pytest.mark.parametrize(
    ("schema", "intended", "expected"),
    [
        ({"type": "string", "maxLength": 3}, '"a\0\\n\0é\0d\0"', '"a\\né"'),
        ({"type": "string", "maxLength": 20}, '"' + "\\n\0" * 30 + '"', '"' + "\\n" * 20 + '"'),
        ({"type": "string", "maxLength": 17}, json.dumps("😀" * 17), json.dumps("😀" * 17)),
        ({"type": "string", "minLength": 6}, '"abcde\0"\0f\0"', '"abcdef"'),
        ({"type": "integer", "maximum": 12}, "1\0003\0002", "12"),
        ({"type": "number", "exclusiveMinimum": 0}, "-\0000\0.\0005", "0.5"),
        ({"type": "array", "maxItems": 1}, "[1\0,\0]", "[1]"),
        ({"type": "string", "pattern": "^a+$"}, '"a\0b\0a\0"', '"aa"'),
    ],
)
def test_bounds_are_enforced(engine, schema, intended, expected):
    assert (
        generate_arguments(engine, wrap_in_object(schema), f'{{"a": \0{intended}\0}}')
        == f'{{"a": {expected}}}'
    )


def test_declared_key_cannot_repeat(engine):
    intended = '{"a": 1, "a\0"\0b\0": "x"}'
    assert (
        generate_arguments(engine, wrap_in_object({"type": "integer"}), intended)
        == '{"a": 1, "ab": "x"}'
    )


UNUSUAL_SCHEMAS = {
    "multiple": (wrap_in_object({"type": "number", "multipleOf": 0.5}), "1.5", "multipleOf"),
    "look-ahead": (
        wrap_in_object({"type": "string", "pattern": "^(?=.*a)\\w+$"}),
        '"ba"',
        "pattern",
    ),
    "bad-pattern": (wrap_in_object({"type": "string", "pattern": "\\p{L}(["}), '"b"', "pattern"),
    "huge-pattern": (wrap_in_object({"pattern": "^(.{1,99999}){1,999}$"}), '"b"', "pattern"),
    "unique": (wrap_in_object({"type": "array", "uniqueItems": True}), "[1, 2]", "uniqueItems"),
    "negation": (wrap_in_object({"not": {"type": "null"}}), "1", "not"),
    "dangling": (wrap_in_object({"$ref": "#/$defs/gone"}), "1", "$ref"),
    "bad-type": (wrap_in_object({"type": "int", "required": True}), "1", "required, type"),
    "false": (wrap_in_object(False), "1", "no value fits"),
    "infinite-recursion": (wrap_in_object({"$ref": "#"}), "1", "no value fits"),
    "no-object": ({"type": "string"}, "1", "no value fits"),
    "no-number": (wrap_in_object({"type": "integer", "minimum": 2, "maximum": 1}), "1", "minimum"),
    "true": (wrap_in_object(True), "[]", None),
    "recursive": ({"properties": {"a": {"$ref": "#"}}}, '{"a": {}}', None),
    "circular": (wrap_in_object({"anyOf": [{"$ref": "#/properties/a"}]}), "1", None),
    "wide": (wrap_in_object({"enum": list(range(1000))}), "999", None),
    "long": (wrap_in_object({"type": "array", "maxItems": 2**53, "minItems": 1}), "[1]", None),
    "extreme": (
        wrap_in_object({"minimum": -1.7976931348623157e308, "maximum": 1e308}),
        "-2.5",
        None,
    ),
}


@pytest.mark.parametrize("name", UNUSUAL_SCHEMAS)
def test_unusual_schema_is_relaxed_with_one_warning(engine, name):
    schema, value, warning = UNUSUAL_SCHEMAS[name]
    arguments = f'{{"a": {value}}}'
    for other_tools in (TOOLS, TOOLS[:1]):
        output = "</think>" + format_section(
            format_call(name, arguments), format_call(arguments="5\0" + PARIS, index=1)
        )
        actual = engine.send_request(
            output, tools=[build_tool(name, schema, strict=True), *other_tools]
        )
        assert get_calls(actual) == [(name, json.loads(arguments)), *WEATHER]
    warnings = [line for line in engine.log.splitlines() if f"tool {name!r} is looser" in line]
    assert [warning in line for line in warnings] == ([True] if warning else [])
