"""Tests how K3's parser handles well-formed, malformed and truncated tags."""

import json

import pytest

from kpatch.patches.kimi.checks.harness.k3_builders import (
    escape_control_tokens,
    format_argument,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from kpatch.patches.kimi.runtime.parsing.k3.arguments import MAX_BUFFERED_CHARS

from .driver import CODEC, build_steps, create_parser, encode_output, parse_output, tokenize_output

THINK_BLOCK, END = "Hm." + format_close_tag("think"), format_close_tag("message")
RESPONSE, TOOLS, WRITE = (
    format_open_tag("response"),
    format_open_tag("tools"),
    format_open_tag("call", tool="write", index=1),
)
TEXT = format_open_tag("argument", key="text", type="string")
REASONING, WRITE_CALL = ("reasoning", "Hm."), ("write", '{"text": "a"}')
GRAMMAR_OPTIONS = {"allows_literal_markers": True, "has_tool_grammar": True}
LONG_ARRAY = json.dumps(["x" * MAX_BUFFERED_CHARS])


def build_content(text):
    return "content", text


def test_well_formed_turn_has_no_repairs():
    output = format_turn(
        "Hm.", "\n", format_call("write", text="a"), format_call('a&"b', 2, **{'k"&amp;': None})
    )
    calls = [WRITE_CALL, ('a&"b', '{"k\\"&amp;": null}')]
    assert parse_output(output) == ([REASONING, build_content("\n"), *calls], False, set())
    assert parse_output(format_turn(None, "Hi"), start="content") == (
        [build_content("Hi")],
        False,
        set(),
    )


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Hm." + RESPONSE + "Hi" + END, [REASONING, build_content("Hi")]),
        ("Hm." + TOOLS + format_call("write", text="a"), [REASONING, WRITE_CALL]),
        (
            "Hm." + format_call("write", text="a") + "Hi",
            [REASONING, WRITE_CALL, build_content("Hi")],
        ),
        ("Hm." + format_close_tag("response") + END, [REASONING, build_content("Hm.")]),
        (
            THINK_BLOCK + RESPONSE + "Hi" + TOOLS + format_call("write", text="a"),
            [REASONING, build_content("Hi"), WRITE_CALL],
        ),
        (
            THINK_BLOCK + TOOLS + WRITE + TEXT + "a" + format_close_tag("call"),
            [REASONING, WRITE_CALL],
        ),
        (
            THINK_BLOCK + TOOLS + WRITE + TEXT + "a" + format_close_tag("tools"),
            [REASONING, WRITE_CALL],
        ),
        (THINK_BLOCK + TOOLS + WRITE + TEXT + "a" + END, [REASONING, WRITE_CALL]),
        (
            THINK_BLOCK + TOOLS + WRITE + TEXT + "a" + format_call("any"),
            [REASONING, WRITE_CALL, ("any", "{}")],
        ),
        (
            THINK_BLOCK + TOOLS + format_call("write", text="a") + RESPONSE + "Hi",
            [REASONING, WRITE_CALL, build_content("Hi")],
        ),
        (
            THINK_BLOCK + TOOLS + WRITE + TEXT + "a" + format_argument("n", 1) + END,
            [REASONING, ("write", '{"text": "a", "n": 1}')],
        ),
    ],
)
def test_closes_unclosed_tags(output, expected):
    assert parse_output(output) == (expected, False, {"missing-marker"})


@pytest.mark.parametrize(
    "text",
    [
        escape_control_tokens(format_turn("a", "b", format_call("any")) + "<|end_of_msg|>"),
        "a <|open|> b",
        "<|open|>html<|sep|> <|close|>x<|sep|> <|sep|>",
        "<|open|>call me",
        "<|open|>tools again<|sep|>",
        "<|open|>call " + "x" * 3000 + "<|sep|>",
        "a <|open|>",
        "a <\0|op",
    ],
    ids=range(8),
)
def test_unknown_tag_is_text(text):
    output = (
        text
        + format_close_tag("think")
        + RESPONSE
        + text
        + format_close_tag("response")
        + TOOLS
        + WRITE
        + TEXT
    )
    decoded = text.replace("\0", "")
    value = ("write", json.dumps({"text": decoded}))
    actual = parse_output(output + text + format_close_tag("argument") + format_close_tag("call"))
    assert actual == ([("reasoning", decoded), build_content(decoded), value], False, set())


def test_think_tags_in_content_are_text():
    tag = format_close_tag("think")
    assert parse_output(THINK_BLOCK + tag + RESPONSE + tag + "a" + tag)[0] == [
        REASONING,
        build_content("a" + tag),
    ]


@pytest.mark.parametrize(
    ("call_body", "arguments"),
    [
        (format_argument("text", ' "\\\n\t文 '), '{"text": " \\"\\\\\\n\\t文 "}'),
        (format_argument("x", "1.50", "number"), '{"x": 1.50}'),
        (format_argument("x", ' {"a":[1]}\n', "object"), '{"x": {"a":[1]}}'),
        (format_argument("x", '1, "root": true', "number"), '{"x": "1, \\"root\\": true"}'),
        (format_argument("x", "{'a': 1}", "object"), '{"x": "{\'a\': 1}"}'),
        (format_argument("x", "NaN", "number"), '{"x": "NaN"}'),
        (format_argument("x", LONG_ARRAY + " ", "array"), f'{{"x": {LONG_ARRAY}}}'),
        (format_argument("n", "2") + format_argument("text", 94110), '{"n": 2, "text": "94110"}'),
        (format_argument("n", "two") + format_argument("list", "[1]"), '{"n": "two", "list": [1]}'),
        (format_argument("n", 1) + format_argument("n", 2), '{"n": 1}'),
        ("\n " + format_argument("n", 1) + "\n", '{"n": 1}'),
        (
            format_open_tag("json", type="object") + ' {"n": "2"}' + format_close_tag("json"),
            '{"n": 2}',
        ),
        (
            format_open_tag("json", type="object") + '{"n": oops' + format_close_tag("json"),
            '{"n": oops',
        ),
        (format_open_tag("json", type="object") + format_close_tag("json"), "{}"),
        ("", "{}"),
    ],
    ids=range(15),
)
def test_applies_tag_type_then_schema_type(call_body, arguments):
    assert parse_output(THINK_BLOCK + TOOLS + WRITE + call_body + format_close_tag("call"))[0] == [
        REASONING,
        ("write", arguments),
    ]


def test_text_after_long_value_adds_no_argument():
    (_, (_, text)), *_ = parse_output(
        THINK_BLOCK + WRITE + format_argument("x", LONG_ARRAY + ', "root": true', "array") + END
    )
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)


@pytest.mark.parametrize(
    "call_body",
    [
        format_open_tag("json", type="object") + '{"n": 1' + format_close_tag("json"),
        format_argument("x", LONG_ARRAY[:-2], "array"),
    ],
    ids=["a json element", "a long value"],
)
def test_records_open_json_repair(call_body):
    assert parse_output(format_turn("Hm.", "", WRITE + call_body + format_close_tag("call")))[
        1:
    ] == (False, {"open-json"})


@pytest.mark.parametrize(("value_type", "text"), [("string", "one tw"), ("array", LONG_ARRAY[:-2])])
def test_streams_partial_value(value_type, text):
    parser = create_parser()
    steps = build_steps(
        THINK_BLOCK + TOOLS + WRITE + format_open_tag("argument", key="x", type=value_type) + text
    )
    assert "".join(delta.text for step in steps for delta in parser.feed(*step)).endswith(text)


@pytest.mark.parametrize("finish", ["length", "stop-string", "stop"])
@pytest.mark.parametrize(
    ("suffix", "calls"),
    [
        ('<|open|>call tool="wri', []),
        (WRITE, [("write", "")]),
        (WRITE + TEXT + "one", [("write", '{"text": "one')]),
        (WRITE + TEXT + "one<|close|>argument", [("write", '{"text": "one')]),
        (WRITE + format_argument("text", "a"), [("write", '{"text": "a"')]),
        (
            WRITE + format_open_tag("argument", key="x", type="array") + "[1,",
            [("write", '{"x": [1,')],
        ),
    ],
    ids=range(6),
)
def test_retains_truncated_call(suffix, calls, finish):
    actual = parse_output(
        THINK_BLOCK + TOOLS + format_call("write", text="a") + suffix, finish=finish
    )
    assert actual == ([REASONING, WRITE_CALL, *calls], True, {"cut-call"})


def test_truncated_tag_does_not_leak():
    token_texts = [
        token_text
        for token_text, _ in tokenize_output(
            format_turn("Hm.", "Hi", format_call("write", text="a", n=1))
        )
    ]
    for size in range(len(token_texts)):
        deltas, *_ = parse_output("".join(token_texts[:size]), finish="length")
        assert not any("<" in text for _, text in deltas), size


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"flushes_reasoning": True}, [REASONING, build_content("Hm.")]),
        ({"flushes_reasoning": True, "includes_reasoning": False}, []),
        ({}, [REASONING]),
    ],
)
def test_flushes_truncated_reasoning(options, expected):
    assert parse_output(THINK_BLOCK + RESPONSE, finish="length", **options)[0] == expected


@pytest.mark.parametrize(("max_calls", "calls"), [(0, []), (1, [WRITE_CALL])])
def test_drops_calls_over_limit(max_calls, calls):
    output = format_turn("Hm.", "", format_call("write", text="a"), format_call("any", 2))
    assert parse_output(output, max_calls=max_calls) == ([REASONING, *calls], False, set())


def test_unnamed_call_becomes_content():
    output = (
        THINK_BLOCK
        + TOOLS
        + format_open_tag("call", index=1)
        + format_argument("text", "a")
        + format_close_tag("call")
    )
    assert parse_output(output) == (
        [REASONING, build_content(WRITE_CALL[1])],
        False,
        {"unnamed-call"},
    )
    assert parse_output(output, named_tool="write")[0] == [REASONING, WRITE_CALL]


def test_tool_grammar_accepts_literal_tags():
    quoted = {"text": format_open_tag("tools") + WRITE, "list": [format_close_tag("argument")]}
    suffix = (
        RESPONSE
        + escape_control_tokens(WRITE)
        + format_turn(None, "", format_call("write", **quoted))
    )
    actual, *_ = parse_output(
        escape_control_tokens(format_close_tag("think"))
        + THINK_BLOCK
        + escape_control_tokens(suffix),
        requires_call=True,
        **GRAMMAR_OPTIONS,
    )
    reasoning = ("reasoning", format_close_tag("think") + "Hm.")
    assert actual == [reasoning, build_content(WRITE), ("write", json.dumps(quoted))]


def test_quoted_tag_is_text_under_grammar():
    response_text = f"Like {format_turn(None, 'this', format_call('any'))} so.".replace(END, "")
    value = f"a {format_close_tag('argument')} b {format_close_tag('argument')}"
    expected = [REASONING, build_content(response_text), ("write", json.dumps({"text": value}))]
    assert parse_output(
        format_turn("Hm.", response_text, format_call("write", text=value)), **GRAMMAR_OPTIONS
    ) == (
        expected,
        False,
        set(),
    )


def test_literal_value_end_records_repair():
    output = format_turn(
        "Hm.",
        "",
        WRITE
        + TEXT
        + "a"
        + escape_control_tokens(format_close_tag("argument"))
        + format_close_tag("call"),
    )
    assert parse_output(output, **GRAMMAR_OPTIONS) == (
        [REASONING, WRITE_CALL],
        False,
        {"dropped-text"},
    )


@pytest.mark.parametrize(
    ("before", "after"), [("", ""), (RESPONSE, format_close_tag("response") + END)]
)
def test_structured_output_preserves_tags_in_strings(before, after):
    text = json.dumps({"a": format_close_tag("response") + TOOLS + "<|open|>call x<|sep|>"})
    assert parse_output(THINK_BLOCK + before + text + after, has_structured_output=True)[0] == [
        REASONING,
        build_content(text),
    ]


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        (format_turn("a", "b") + format_open_tag("think"), "reasoning"),
        (format_open_tag("think") + "so " + escape_control_tokens(RESPONSE), "reasoning"),
        (format_open_tag("think") + THINK_BLOCK + RESPONSE + "It is", "content"),
        (format_open_tag("think") + format_turn("a", "b") + "<|end_of_msg|>", "either"),
        ("Hi", "either"),
    ],
    ids=range(5),
)
def test_last_prompt_tag_sets_start_state(prompt, start):
    assert CODEC.get_start_state(encode_output(prompt)) == start


@pytest.mark.parametrize(
    "ending", [format_close_tag("think"), RESPONSE, TOOLS + WRITE, WRITE + TEXT, ""], ids=range(5)
)
def test_reasoning_token_count_excludes_tags(ending):
    text = "a<|open|>b" + escape_control_tokens(format_close_tag("think")) + "."
    ids = encode_output(format_open_tag("think") + text + ending + "more" * bool(ending))
    counter = CODEC.create_reasoning_counter("reasoning")
    running_counts = [counter.count_tokens(ids[:size]) for size in range(len(ids) + 1)]
    assert running_counts == sorted(running_counts)
    assert (
        running_counts[-1]
        == CODEC.create_reasoning_counter("reasoning").count_tokens(ids)
        == len(encode_output(text))
    )


@pytest.mark.parametrize(
    ("stop", "searched"),
    [("response", "Hia"), (END, format_turn("", "Hi")[len(format_close_tag("think")) :])],
)
def test_stop_strings_skip_reasoning_and_tags(stop, searched):
    output = format_turn("Hm.", "Hi", *[format_call("write", text="a")] * (stop != END))
    is_searched = CODEC.create_stop_filter("reasoning", [stop])
    assert (
        "".join(token_text for token_text, token in tokenize_output(output) if is_searched(token))
        == searched
    )
