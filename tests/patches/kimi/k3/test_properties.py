"""Seeded property tests of K3's parser, on random outputs split into random steps."""

import json
import random
import tracemalloc

import pytest

from kpatch.patches.kimi.checks.harness.k3_builders import (
    CONTROL_TOKENS,
    escape_control_tokens,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)

from .driver import build_steps, create_parser, parse_steps

NAMES = ("think", "response", "tools", "call", "argument", "json", "message")
TAGS = [
    *map(format_close_tag, NAMES),
    *map(format_open_tag, NAMES),
    format_open_tag("call", tool="write", index=1),
]
TAGS += [
    format_open_tag("argument", key=k, type=t) for k in ("n", "text") for t in ("string", "array")
]
LITERAL_TAGS = [*map(escape_control_tokens, (*TAGS, *CONTROL_TOKENS))]
PROSE = [*'{}[]":,\\ \n&', "<\0", "<\0|op", "a b", "文🎉", "x" * 130, "1", "call ", "think", "resp"]
OPEN_VALUE = (
    format_open_tag("call", tool="write")
    + format_open_tag("argument", key="k", type="object")
    + '{"a": "'
)
ALL_FRAGMENTS = [*TAGS, *LITERAL_TAGS, *CONTROL_TOKENS, *PROSE, *PROSE, OPEN_VALUE, OPEN_VALUE]
PARSER_OPTIONS = [
    {},
    {"flushes_reasoning": True},
    {"includes_reasoning": False},
    {"max_calls": 0},
    {"max_calls": 1},
    {"named_tool": "write"},
    {"has_structured_output": True},
    {"has_tool_grammar": True, "allows_literal_markers": True},
    {"requires_call": True, "allows_literal_markers": True},
    {"has_structured_output": True, "allows_literal_markers": True},
]
parametrize_seed = pytest.mark.parametrize("seed", range(3))


def generate_output(rng, fragments=ALL_FRAGMENTS, max_count=25):
    return "".join(rng.choices(fragments, k=rng.randrange(max_count)))


def generate_steps(rng, output):
    return build_steps(output, rng.choices(range(1, 12), k=5), lag=rng.choice([0, 1, 7, 30, 200]))


def generate_start_and_finish(rng):
    start = rng.choice(["reasoning", "content", "either"])
    return {"start": start, "finish": rng.choice(["stop", "length", "stop-string"])}


def generate_text(rng):
    return generate_output(rng, [*PROSE, *LITERAL_TAGS], 8).replace("\0", "")


def generate_value(rng, depth=0):
    generators = [generate_text, lambda rng: rng.choice([0, -7, 1.5, 2.5e-07, True, None])]
    if depth < 2:
        generators.append(
            lambda rng: [generate_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        )
        generators.append(lambda rng: {generate_text(rng): generate_value(rng, depth + 1)})
    return rng.choice(generators)(rng)


def generate_arguments(rng):
    return {
        rng.choice(['k"&', "é", "<|sep|>"]) + str(9 - n): generate_value(rng)
        for n in range(rng.randrange(4))
    }


@parametrize_seed
def test_result_is_independent_of_steps(seed):
    rng = random.Random(seed)
    for _ in range(300):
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
def test_literal_tags_are_text(seed):
    rng = random.Random(seed)
    for _ in range(200):
        output = "a" + generate_output(rng, [*LITERAL_TAGS, *PROSE])
        deltas, _, repairs = parse_steps(
            generate_steps(rng, output), **generate_start_and_finish(rng)
        )
        assert ([delta_text for _, delta_text in deltas], repairs) == (
            [output.replace("\0", "")],
            set(),
        )


@parametrize_seed
def test_no_tag_leaks_and_arguments_are_objects(seed):
    rng = random.Random(seed)
    fragments = [
        item
        for item in (*TAGS, *PROSE)
        if not any(excluded in item for excluded in ("think", "json", "xx"))
    ]
    for _ in range(300):
        output = generate_output(rng, fragments, 40)
        deltas, is_truncated, _ = parse_steps(
            generate_steps(rng, output), **generate_start_and_finish(rng), named_tool="write"
        )
        assert not any(
            control in delta_text for _, delta_text in deltas for control in CONTROL_TOKENS
        ), output
        calls = [delta_text for kind, delta_text in deltas if kind == "write"]
        assert all(
            isinstance(json.loads(item), dict) for item in calls[: -1 if is_truncated else None]
        )


@parametrize_seed
def test_well_formed_output_round_trips(seed):
    rng = random.Random(seed)
    for _ in range(100):
        reasoning, content = "a" + generate_text(rng), generate_text(rng) + "\n"
        call_arguments = [generate_arguments(rng) for _ in range(rng.randrange(4))]
        output = format_turn(
            reasoning,
            content,
            *(format_call("any", n, **arguments) for n, arguments in enumerate(call_arguments, 1)),
        )
        calls = [("any", json.dumps(arguments, ensure_ascii=False)) for arguments in call_arguments]
        deltas = [("reasoning", reasoning), ("content", content), *calls]
        assert parse_steps(generate_steps(rng, output)) == (deltas, False, set())


@pytest.mark.parametrize(
    "prefix", ["", format_open_tag("call", tool="any") + format_open_tag("argument", key="k")]
)
def test_emitted_text_is_not_retained(prefix):
    parser = create_parser("content")
    parser.feed(*build_steps(prefix + "a", [10**9])[0])
    steps = build_steps(escape_control_tokens(" <|close|>") + "<|open|>b")
    tracemalloc.start()
    char_count = sum(
        len(delta.text) for _ in range(1000) for step in steps for delta in parser.feed(*step)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert char_count == 19 * 1000
    assert peak < 8_000
