"""Tests that K2's parser loses no text around a marker that no call follows."""

import random
from types import SimpleNamespace

import pytest

from kpatch.patches.kimi.runtime.parsing.k2.call_lookahead import MAX_LOOKAHEAD_CHARS
from kpatch.patches.kimi.runtime.parsing.k2.tokens import (
    K2Tokens,
    ReasoningTokenCounter,
    StopStringFilter,
)
from tests.patches.kimi.parser.driver import (
    SHORTHAND,
    TOKEN_IDS,
    TOOLS,
    create_parser,
    expand_markers,
    feed_output,
    parse_output,
    tokenize_output,
)

CALL = "[C]functions.read:0[A]{}[/C]"
READ_CALL = ("functions.read:0", "{}")
TEXT_BY_ID = {token: text for text, token in TOKEN_IDS.items()}
TOKENS = K2Tokens(
    SimpleNamespace(
        get_vocab=lambda: TOKEN_IDS,
        eos_token_id=None,
        decode=lambda ids, **_: "".join(TEXT_BY_ID[token] for token in ids),
    )
)
STRAY_TEXTS = [
    *(f"The token {marker} is one of five." for marker in SHORTHAND),
    "Calls are between [C] and [/C] or [S] and [/S].",
    "First [C] then [A] and the rest.",
    'First "[C]" then "[A]" and the rest.',
    "They are [S], [C], [A], [/C], [/S].",
    "They are [S][C][A][/C][/S] in order.",
    "It is [C] then {braces} follow.",
    "Ids are like [C]functions.read:0 in form.",
    "It ends with [C].",
    "A long [S]" + " text" * MAX_LOOKAHEAD_CHARS,
]


def remove_markers(text):
    for marker in SHORTHAND:
        text = text.replace(marker, "")
    return text


@pytest.mark.parametrize("text", STRAY_TEXTS, ids=range(len(STRAY_TEXTS)))
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS[:1]}, {"tools": (), "max_calls": 0}])
def test_preserves_text_around_stray_marker(text, options):
    expected = remove_markers(text)
    actual = parse_output(f"{text}</think>{text}", "reasoning", **options)
    assert actual == [("reasoning", expected), ("content", expected)]


@pytest.mark.parametrize("finish", ["stop", "length", "repetition", "stop-string"])
@pytest.mark.parametrize("marker", SHORTHAND)
@pytest.mark.parametrize("start", ["reasoning", "content"])
def test_emits_buffered_text_at_finish(start, marker, finish):
    assert parse_output(f"a {marker} b c", start, finish=finish) == [(start, "a  b c")]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"a[C] b[S]{CALL}[/S]", [("reasoning", "a b"), READ_CALL]),
        (f"a[S] b[S]{CALL}[/S]", [("reasoning", "a b"), READ_CALL]),
        (f"a[S]</think>b{CALL}", [("reasoning", "a"), ("content", "b"), READ_CALL]),
        (f"[S]{CALL}[/S]a[C] b c", [READ_CALL, ("content", "a b c")]),
        (f"[S]{CALL}[C] b c", [READ_CALL, ("content", " b c")]),
        (f"[S]{CALL}[A][/S]", [READ_CALL]),
        ("[S][C]functions.write:0[/C][A]{}[/C]", [("functions.write:0", "{}")]),
        ("[C]functions.read:0[/C][C] a b", [READ_CALL, ("content", " a b")]),
        ("[S][C]functions.write:0[S][A]{}[/C]", [("functions.write:0", "{}")]),
        ("[S][C]functions.write:0[C][A]{}[/C]", [("functions.write:0", "{}")]),
        ("[S][C]functions.re[C]functions.read:0</think>[A]{}[/C]", [READ_CALL]),
        ('[C]functions.read:0[A]{"a":[S] 1}[/C]', [(READ_CALL[0], '{"a": 1}')]),
    ],
)
def test_retains_calls_next_to_stray_marker(output, expected):
    assert parse_output(output, "reasoning", tools=TOOLS[:1]) == expected


def test_turn_end_inside_string_truncates_call():
    parser, arguments = create_parser(), '{"path": "a [C] b'
    deltas = feed_output(parser, f"[C]functions.read:0[A]{arguments}") + parser.finish("stop")
    assert "".join(delta.text for delta in deltas) == expand_markers(arguments)
    assert parser.ends_inside_call


def test_reasoning_continues_without_tool_parser():
    actual = parse_output("a[C] b</think>c", "reasoning", parses_calls=False)
    assert actual == [("reasoning", "a b"), ("content", "c")]


def test_streaming_resumes_after_lookahead():
    parser = create_parser()
    feed_output(parser, "a[C] " + "x" * MAX_LOOKAHEAD_CHARS)
    assert [delta.text for delta in parser.feed("more")] == ["more"]
    assert parser.repairs == {"dropped-text"}


def test_token_count_and_stop_filter_match_parser():
    """`#` is one token, so the stop filter must hide every `#` that is in the reasoning."""
    rng = random.Random(0)
    atoms = [*SHORTHAND, "</think>", " # ", " # ", " # ", CALL]
    for _ in range(300):
        output = "".join(rng.choices(atoms, k=rng.randrange(10))) + "</think>"
        reasoning = dict(parse_output(output, "reasoning")).get("reasoning", "")
        tokens = tokenize_output(output)
        counter = ReasoningTokenCounter(TOKENS, "reasoning")
        ids = [token for _, token in tokens]
        *_, total = (counter.count_tokens(ids[: size + 1]) for size in range(len(ids)))
        assert total == ReasoningTokenCounter(TOKENS, "reasoning").count_tokens(ids)
        texts = [text for text, _ in tokens[:total] if text not in SHORTHAND.values()]
        assert "".join(texts) == reasoning, output
        is_searched = StopStringFilter(TOKENS, "reasoning", ["#"])
        searched = "".join(text for text, token in tokens if is_searched(token))
        content = "".join(
            text for kind, text in parse_output(output, "reasoning") if kind == "content"
        )
        assert content.count("#") <= searched.count("#"), output
        assert searched.count("#") <= output.count("#") - reasoning.count("#"), output
