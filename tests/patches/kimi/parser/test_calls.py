"""Tests the boundaries of K2's calls when markers are missing or the output is truncated."""

import pytest

from kpatch.patches.kimi.runtime.parsing.k2.string_lookahead import MAX_LOOKAHEAD_CHARS
from tests.patches.kimi.parser.driver import (
    create_parser,
    expand_markers,
    feed_output,
    parse_output,
    to_literal,
)

READ_ID = "functions.read:0"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("\n\n[S][C]functions.read:0[A]{}[/C][/S]\n</think> ", [(READ_ID, "{}")]),
        ("[S][S]x[C]functions.read:0[A]{}[/C]y[/S][/S] z", [(READ_ID, "{}"), ("content", " z")]),
        ("[C]functions.read:0[A]{}[/C]z", [(READ_ID, "{}"), ("content", "z")]),
        ("[S][C]functions.read:0[A] \n[/S]", [(READ_ID, "{}")]),
        (
            "[C]functions.read:0[A]1[C]functions.a:b:7[A]2",
            [(READ_ID, "1"), ("functions.a:b:7", "2")],
        ),
        ('[C]functions.read:0 {"a": 1}[/C]', [(READ_ID, '{"a": 1}')]),
        ("[C]functions.read:0[/C]", [(READ_ID, "{}")]),
        (
            "[S]functions.read:0[A]1[/C]\nNow functions.f:1 [A]2[/C][/S]",
            [(READ_ID, "1"), ("functions.f:1", "2")],
        ),
        (
            '[S]functions.read:0{"a": 1}[/C]read[A]2[/C]',
            [(READ_ID, '{"a": 1}'), ("functions.read:1", "2")],
        ),
        ("[S]Not functions.read:0 {}[/S]", [("content", "Not functions.read:0 {}")]),
        ('[C]1c{"directory": 1}[/C]', [("content", '{"directory": 1}')]),
        ("[S][C]functions.read:0[A]{}[/C] Done.", [(READ_ID, "{}"), ("content", " Done.")]),
        ("[C]1c9f[/C][C]functions.read:0[A][A]{}</think>[/C]", [(READ_ID, "{}")]),
        ("[C]functions.read:0", []),
    ],
)
def test_missing_or_repeated_markers(output, expected):
    assert parse_output(output) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "[/C]"}',
        '{"a": "x}[/C][/S]" , "b": 1}',
        r'{"a": "[S][C]functions.f:0[A]{\"b\": \"c\"}[/C][/S]"}',
        r'{"a": "\\", "b": "[/C]\\"}',
        '{"a": "[/C]' + "x" * 3 * MAX_LOOKAHEAD_CHARS + '[/S]"}',
        '{"a": ["}[/C]' + "x" * 3 * MAX_LOOKAHEAD_CHARS + '"]}',
    ],
)
def test_marker_in_string_is_text(arguments):
    assert parse_output(f"[S][C]{READ_ID}[A]{arguments}[/C][/S]") == [
        (READ_ID, expand_markers(arguments))
    ]


@pytest.mark.parametrize("arguments", ['{"a": "b}', '{"a": "b', '{"a": "5" tall"}', '{"a": "b\\'])
@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", []),
        (" x [/S]", []),
        ('[/S]Say "hi".', [("content", 'Say "hi".')]),
        ('\n[C]functions.f:1[A]{"c": "d"}[/C][/S]', [("functions.f:1", '{"c": "d"}')]),
        ('[C]functions.f:1[A]{"c": "d}[/C]', [("functions.f:1", '{"c": "d}')]),
    ],
)
def test_call_ends_after_unclosed_string(arguments, suffix, expected):
    assert parse_output(f"[S][C]{READ_ID}[A]{arguments}[/C]{suffix}") == [
        (READ_ID, arguments),
        *expected,
    ]


def test_unclosed_string_retains_earlier_marker():
    assert parse_output(f'[C]{READ_ID}[A]{{"a": "[/C] b}}[/C]') == [
        (READ_ID, expand_markers('{"a": "[/C] b}'))
    ]


def test_string_lookahead_is_bounded():
    parser = create_parser()
    feed_output(parser, f'[C]{READ_ID}[A]{{"a": "Calls end in [/C]' + "x" * MAX_LOOKAHEAD_CHARS)
    assert [delta.text for delta in parser.feed("more")] == ["more"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"a[C]{READ_ID}", [("reasoning", "a"), ("content", "a")]),
        ("a</think>\n", [("reasoning", "a"), ("content", "a")]),
        (f"a[C]{READ_ID}[A]", [("reasoning", "a"), (READ_ID, "")]),
        (f'[C]{READ_ID}[A]{{"a": "x [/C] y', [(READ_ID, expand_markers('{"a": "x [/C] y'))]),
        (f'[S][C]{READ_ID}[A]{{"a": "x}}[/C][C]functions.wr', [(READ_ID, '{"a": "x}')]),
        ('[C]1c[A]{"text": "x', [("content", '{"text": "x')]),
    ],
)
def test_truncated_output(output, expected):
    assert parse_output(output, "reasoning", finish="length", flushes_reasoning=True) == expected


def test_drops_calls_over_limit():
    output = f'a[S][C]{READ_ID}[A]1[/C][C]1c[A]{{"x": 2}}[/C][/S]'
    assert parse_output(output, max_calls=0) == [("content", "a")]
    assert parse_output(output, max_calls=1) == [("content", "a"), (READ_ID, "1")]


def test_parses_forced_call_list():
    first, second = expand_markers('{"path": "},[/C]", "n": [{"name": 1}]}'), '{"text": "cu'
    output = f' [{{"parameters": {first} , "name": "read"}}, {{"name":"write","parameters":{second}'
    actual = parse_output(output, finish="length", requires_call=True)
    assert actual == [(READ_ID, first), ("functions.write:1", second)]
    assert parse_output('[{"name": "rea', finish="length", requires_call=True) == []


def test_truncated_string_stays_open_under_grammar():
    arguments = expand_markers('{"a": "x}[/C][/S]b')
    assert parse_output(
        f"[S][C]{READ_ID}[A]{arguments}", finish="length", has_tool_grammar=True
    ) == [(READ_ID, arguments)]


def test_literal_marker_in_string_is_not_buffered():
    text = '{"a": "x}[/C][/S]'
    (delta,) = feed_output(create_parser(), f"[C]{READ_ID}[A]" + to_literal(text))
    assert delta.text == expand_markers(text)


@pytest.mark.parametrize(
    ("output", "options", "ends_inside_call", "is_truncated"),
    [
        (f'[S][C]{READ_ID}[A]{{"path": "', {}, True, True),
        (f"[S][C]{READ_ID}[A]{{}}", {}, True, True),
        (f"[S][C]{READ_ID}[A]{{}}[/C]", {}, False, False),
        (f"[S][C]{READ_ID}[A]{{}}[/C][/S]Done", {}, False, False),
        (f"[S][C]{READ_ID}[A]{{}}[/C][C]functions.", {}, True, False),
        (f'[S][C]{READ_ID}[A]{{}}[/C][C]1c[A]{{"pa', {}, True, False),
        (f"[S][C]{READ_ID}[A]{{}}[/C][C]functions.", {"max_calls": 1}, False, False),
        (f"[S][C]{READ_ID}[A]{{}}[/C][C]{READ_ID}[A]{{", {"max_calls": 1}, False, False),
        ('{"path": "', {"named_tool": "read"}, True, True),
        ('[{"name": "read", "parameters": {}}, {"na', {"requires_call": True}, True, False),
        ('[{"name": "read", "parameters": {}}, ', {"requires_call": True}, False, False),
    ],
)
def test_stop_string_truncates_call(output, options, ends_inside_call, is_truncated):
    parser = create_parser(**options)
    feed_output(parser, output)
    parser.finish("stop-string")
    assert (parser.ends_inside_call, parser.is_last_call_truncated) == (
        ends_inside_call,
        is_truncated,
    )


@pytest.mark.parametrize(
    ("arguments", "is_truncated"),
    [
        *((text, True) for text in ("", "{", '{"a": "b', '{"a": 1', '{"a": {}', '{"a": "}', '"{')),
        *((text, False) for text in ("{}", '{"a": "{"} ', '{"a": "b[/C]', "[/C]")),
    ],
)
@pytest.mark.parametrize("call_id", [READ_ID, "functions.undeclared:0"])
def test_turn_end_inside_json_truncates_call(call_id, arguments, is_truncated):
    parser = create_parser()
    feed_output(parser, f"[S][C]{call_id}[A]{arguments}")
    parser.finish("stop")
    assert (parser.ends_inside_call, parser.is_last_call_truncated) == (is_truncated, is_truncated)
