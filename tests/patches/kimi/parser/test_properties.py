"""Seeded property tests of K2's parser, on random outputs split into random steps."""

import json
import random
import tracemalloc

import jsonschema
import pytest

from kpatch.patches.kimi.runtime.parsing.k2 import markers
from kpatch.patches.kimi.runtime.parsing.k2.call_ids import parse_native_name
from kpatch.patches.kimi.runtime.parsing.parts import ParserDelta, merge_deltas
from kpatch.patches.kimi.runtime.parsing.tools import Tool
from tests.patches.kimi.parser.driver import (
    TOOLS,
    build_steps,
    create_parser,
    expand_markers,
    feed_output,
    parse_steps,
    to_literal,
)

TOKENS = sorted(markers.MARKERS)
LITERAL_MARKERS = [to_literal(text) for text in sorted(markers.MARKER_LITERALS)]
PROSE = [*'{}[]":,\\ \n', "<\0", "<\0|tool_call", "<\0/thi", "a b", "文🎉", "x" * 130]
JSON = ['"path"', '"text": "', '"name"', '"parameters":', '"read"', '{"path": "a"}', '"n": "1"']
JSON += ['"path": 1', '"verb": "go",', "functions.read:0", "write", "1c9f"]
CALL_PREFIXES = [
    '[C]functions.read:0[A]{"a": "',
    "[C]1c[A]{",
    '[{"name":',
    "[C]typed[A]{",
    '[C]a[A]"{',
]
ALL_FRAGMENTS = [*TOKENS, *LITERAL_MARKERS, *PROSE, *JSON, *CALL_PREFIXES]
PROPERTIES = {"n": {"type": "integer"}, "path": {"type": "string"}, "verb": {"const": "go"}}
TYPED_TOOL = Tool("typed", {"properties": PROPERTIES})
PARSER_OPTIONS = [
    {},
    {"flushes_reasoning": True},
    {"tools": (TYPED_TOOL,)},
    {"tools": (*TOOLS, TYPED_TOOL)},
    {"max_calls": 0},
    {"max_calls": 1},
    {"named_tool": "read"},
    {"requires_call": True},
    {"has_structured_output": True},
    {"has_tool_grammar": True, "allows_literal_markers": True},
    {"parses_reasoning": False},
    {"parses_calls": False},
    {"parses_calls": False, "forwards_content": True},
    {"vocabulary": None},
]
parametrize_seed = pytest.mark.parametrize("seed", range(3))


def generate_output(rng, fragments=ALL_FRAGMENTS):
    return "".join(rng.choices(fragments, k=rng.randrange(25)))


def generate_steps(rng, output):
    return build_steps(output, rng.choices(range(1, 12), k=5), lag=rng.choice([0, 1, 7, 30, 200]))


def generate_start_and_finish(rng):
    start = rng.choice(["reasoning", "content", "either"])
    return {"start": start, "finish": rng.choice(["stop", "length", "stop-string"])}


def decode_output(output):
    return expand_markers(output).replace("\0", "")


@parametrize_seed
def test_result_is_independent_of_steps(seed):
    rng = random.Random(seed)
    for _ in range(600):
        output, options = (
            generate_output(rng),
            {**generate_start_and_finish(rng), **rng.choice(PARSER_OPTIONS)},
        )
        non_streaming = parse_steps(build_steps(output, [10**9]), **options)
        assert parse_steps(build_steps(output), **options) == non_streaming, (output, options)
        assert parse_steps(generate_steps(rng, output), **options) == non_streaming, (
            output,
            options,
        )


@parametrize_seed
def test_no_marker_leaks_and_calls_are_well_formed(seed):
    rng = random.Random(seed)
    for _ in range(600):
        output = generate_output(rng, [*TOKENS, *PROSE, *JSON, *CALL_PREFIXES])
        options = generate_start_and_finish(rng)
        parser = create_parser(options["start"], named_tool="read")
        deltas = [delta for step in generate_steps(rng, output) for delta in parser.feed(*step)]
        deltas = merge_deltas(deltas + parser.finish(options["finish"]))
        calls = [delta for delta in deltas if delta.kind == "call"]
        assert [call.index for call in calls] == list(range(len(calls)))
        assert len({call.id for call in calls}) == len(calls)
        assert all(parse_native_name(call.id) == call.name for call in calls)
        assert all(call.text == call.text.strip() for call in calls)
        for delta in deltas if "unnamed-call" not in parser.repairs else calls:
            unquoted = remove_strings(delta.text) if delta.kind == "call" else delta.text
            assert not any(marker in unquoted for marker in markers.MARKERS - markers.THINK_TAGS), (
                output
            )


def remove_strings(text):
    return "|".join(text.replace("\\\\", "..").replace('\\"', "..").split('"')[::2])


@parametrize_seed
def test_well_formed_output_round_trips(seed):
    rng = random.Random(seed)
    for _ in range(150):
        reasoning = "a" + generate_output(rng, [*PROSE, *LITERAL_MARKERS])
        content = (
            "b"
            + generate_output(rng, [*PROSE, *LITERAL_MARKERS, *sorted(markers.THINK_TAGS)])
            + "."
        )
        values = [
            {generate_output(rng): [generate_output(rng)], "b": generate_output(rng)}
            for _ in range(rng.randint(1, 3))
        ]
        texts = [
            json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 1])) for value in values
        ]
        texts = [text.replace("\\u0000", "\0") for text in texts]
        calls = "".join(
            f"[C]functions.read:{index}[A] {text}\n[/C]" for index, text in enumerate(texts)
        )
        assert parse_steps(generate_steps(rng, f"{reasoning}</think>{content}[S]{calls}[/S]")) == [
            ParserDelta("reasoning", decode_output(reasoning)),
            ParserDelta("content", decode_output(content)),
            *(
                ParserDelta("call", decode_output(text), index, f"functions.read:{index}", "read")
                for index, text in enumerate(texts)
            ),
        ]


@parametrize_seed
def test_coercion_is_lossless(seed):
    rng = random.Random(seed)
    values = [0, -7, 1.5, True, None, "", "x", "007", [1, "2"], {"a": "1"}]
    values += [json.dumps(value) for value in values]
    types = ["string", "integer", "number", "boolean", "array", "object", "null"]
    for _ in range(300):
        generated = {key: rng.choice(values) for key in "abcd"}
        schema = {"properties": {key: {"type": rng.sample(types, 2)} for key in generated}}
        output = f"[C]functions.f:0[A]{json.dumps(generated)}[/C]"
        (call,) = parse_steps(generate_steps(rng, output), tools=(Tool("f", schema),))
        actual = json.loads(call.text)
        assert list(actual) == list(generated)
        for key, value in generated.items():
            assert (
                value in (actual[key], json.dumps(actual[key])) or json.dumps(value) == actual[key]
            )


NAMES = ["read", "read_file", "Read", "add", "rm", "fs.rm", "delete", "del-ete", "v2"]
NAMED_ID_TEMPLATES = ["{}", "{}:3", "functions.{}", "functions.{}:0", "functions_{}_3"]
OPAQUE_IDS = ["", "12", "9f3c2a1b", "call_7", "toolu_01Xy"]
MALFORMED_CALL_TEMPLATES = [
    "[S]{}[A]{}[/C][/S]",
    "[C]{}[A]{}[/C]",
    "[S]so[C] {} [A]{}[/S]",
    "[S][C]{}[A]{}",
]


def generate_tool(rng, name):
    types = [{"type": "boolean"}, {"type": "array"}, {"const": True}, {"enum": [[], False]}, {}]
    keys = rng.sample("abc", rng.randrange(4))
    schema = {"properties": {key: rng.choice(types) for key in keys}, "required": keys[:1]}
    return Tool(name, schema | rng.choice([{}, {}, {"additionalProperties": rng.random() < 0.5}]))


def infer_expected_names(arguments, tools):
    def is_candidate(schema):
        properties = schema["properties"]
        errors = jsonschema.Draft202012Validator(schema).iter_errors(arguments)
        is_excluded = any(error.validator in ("const", "enum") for error in errors)
        accepts_keys = schema.get("additionalProperties") or arguments.keys() <= properties.keys()
        return accepts_keys and not is_excluded

    if len(tools) == 1:
        return [tools[0].name]
    candidates = [tool for tool in tools if is_candidate(tool.parameters)]
    is_valid = len(candidates) == 1 and jsonschema.Draft202012Validator(
        candidates[0].parameters
    ).is_valid(arguments)
    return [candidates[0].name] if is_valid else []


@parametrize_seed
def test_tool_name_matches_oracle(seed):
    rng = random.Random(seed)
    for _ in range(400):
        tools = tuple(generate_tool(rng, name) for name in rng.sample(NAMES, rng.randint(1, 4)))
        keys = rng.sample("abc", rng.randint(1, 3))
        arguments = {key: rng.choice([True, False, []]) for key in keys}
        if rng.random() < 0.5:
            expected = [rng.choice(NAMES)]
            call_id = rng.choice(NAMED_ID_TEMPLATES).format(*expected)
        else:
            call_id, expected = rng.choice(OPAQUE_IDS), infer_expected_names(arguments, tools)
        output = rng.choice(MALFORMED_CALL_TEMPLATES).format(call_id, json.dumps(arguments))
        deltas = parse_steps(generate_steps(rng, output), tools=tools)
        assert [delta.name for delta in deltas if delta.kind == "call"] == expected, (output, tools)
        assert [json.loads(delta.text) for delta in deltas] == [arguments]


@pytest.mark.parametrize("prefix", ["", "</think>", '[C]functions.read:0[A]{"path": "'])
def test_emitted_text_is_not_retained(prefix):
    parser = create_parser("reasoning")
    feed_output(parser, prefix)
    steps = build_steps(to_literal(" </think>a"))
    tracemalloc.start()
    char_count = sum(
        len(delta.text) for _ in range(1500) for step in steps for delta in parser.feed(*step)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert char_count == 10 * 1500
    assert peak < 8_000
