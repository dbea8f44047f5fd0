"""Test that K3's parser loses no text after a tag that is not followed by a tool call."""

import pytest

from kpatch.patches.kimi.checks.harness.k3_builders import (
    format_call,
    format_close_tag,
    format_open_tag,
)
from kpatch.patches.kimi.runtime.parsing.k3.call_lookahead import MAX_LOOKAHEAD_CHARS

from .driver import CODEC, encode_output, parse_output, tokenize_output

TOOLS_START, CALL_START = format_open_tag("tools"), format_open_tag("call", tool="write", index=1)
RESPONSE_START = format_close_tag("think") + format_open_tag("response")
CALL, PARSED_CALL = format_call("write", text="a"), ("write", '{"text": "a"}')
STRAY_TAGS = [
    TOOLS_START,
    CALL_START,
    format_open_tag("call"),
    TOOLS_START + format_open_tag("call"),
    TOOLS_START + format_close_tag("tools"),
]
STRAY_TAGS += [
    format_open_tag("argument", key="k"),
    format_open_tag("json"),
    format_close_tag("call"),
    format_close_tag("argument"),
]
parametrize_tag = pytest.mark.parametrize("tag", STRAY_TAGS, ids=range(len(STRAY_TAGS)))


@parametrize_tag
@pytest.mark.parametrize("parser_options", [{}, {"tools": (), "max_calls": 0}])
@pytest.mark.parametrize("suffix", [" b", " b" * MAX_LOOKAHEAD_CHARS], ids=["short", "long"])
def test_text_stays_in_current_section(tag, suffix, parser_options):
    output = f"a{tag}{suffix}{RESPONSE_START}c{tag}{suffix}{format_close_tag('response')}"
    expected = [("reasoning", "a" + suffix), ("content", "c" + suffix)]
    assert parse_output(output, **parser_options) == (expected, False, {"dropped-text"})


@parametrize_tag
@pytest.mark.parametrize("finish", ["stop", "length", "repetition"])
def test_buffered_text_is_flushed_on_finish(tag, finish):
    assert parse_output(f"a{tag} b", finish=finish)[:2] == ([("reasoning", "a b")], False)


@parametrize_tag
def test_token_count_and_stop_strings_match_parser(tag):
    output = f"a{tag} b{RESPONSE_START}c"
    assert CODEC.create_reasoning_counter("reasoning").count_tokens(encode_output(output)) == len(
        "a b"
    )
    assert CODEC.create_reasoning_counter("reasoning").count_tokens(
        encode_output(f"a{tag} b")
    ) == len("a b")
    is_searched = CODEC.create_stop_filter("reasoning", ["b"])
    assert [text for text, token in tokenize_output(output) if is_searched(token)] == ["c"]


@pytest.mark.parametrize("name", ["call", "message", "json", "argument"])
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_prose_after_control_token_is_text(name, finish):
    text = f"a <|open|>{name} is its name."
    assert parse_output(text, start="content", finish=finish) == ([("content", text)], False, set())


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"a{TOOLS_START} b{TOOLS_START}{CALL}", [("reasoning", "a b"), PARSED_CALL]),
        (
            f"a{TOOLS_START} filler{CALL} filler{format_close_tag('tools')}",
            [("reasoning", "a"), PARSED_CALL],
        ),
        (f"{TOOLS_START}{CALL}Done.", [PARSED_CALL, ("content", "Done.")]),
        (
            f"{TOOLS_START}{CALL}Done.{format_close_tag('message')}",
            [PARSED_CALL, ("content", "Done.")],
        ),
        (
            TOOLS_START + CALL.replace(CALL_START, CALL_START + format_open_tag("think")),
            [PARSED_CALL],
        ),
        (TOOLS_START + CALL.replace(">a<", f">{format_close_tag('think')}a<"), [PARSED_CALL]),
    ],
    ids=range(6),
)
def test_calls_next_to_text_are_preserved(output, expected):
    assert parse_output(output)[0] == expected


@pytest.mark.parametrize("tag", [TOOLS_START, CALL_START, format_close_tag("response")])
def test_response_format_starts_after_tag_in_reasoning(tag):
    actual = parse_output(f'a{tag}{{"n": 4}}', has_structured_output=True)
    assert actual == ([("reasoning", "a"), ("content", '{"n": 4}')], False, {"missing-marker"})
