"""Tests how K2's parser distinguishes markers from text in reasoning and content."""

import pytest

from kpatch.patches.kimi.runtime.parsing.k2 import markers
from kpatch.patches.kimi.runtime.parsing.k2.states import TABLE, State
from kpatch.patches.kimi.runtime.parsing.transitions import RelativeState
from tests.patches.kimi.parser.driver import (
    TOKEN_IDS,
    build_vocabulary,
    create_parser,
    expand_markers,
    parse_output,
    to_literal,
)

CALL = "[C]functions.read:0[A]{}[/C]"
READ_CALL = ("functions.read:0", "{}")
SINGULAR, SINGULAR_END = markers.SINGULAR_MARKERS


def test_every_state_is_reachable():
    entered = {state for row in TABLE.values() for _, state in row.values()}
    assert set(TABLE) == set(State) == entered - set(RelativeState) | {State.UNDECIDED}


@pytest.mark.parametrize(
    ("start", "output", "expected"),
    [
        ("reasoning", "<think>a<think></think>b", [("reasoning", "a"), ("content", "b")]),
        ("reasoning", "a[/C][A][/S]b", [("reasoning", "ab")]),
        ("reasoning", "a</thin", [("reasoning", "a</thin")]),
        ("reasoning", "a</think>\n</think><think>b", [("reasoning", "a"), ("content", "\nb")]),
        ("reasoning", "a</think>b</think>", [("reasoning", "a"), ("content", "b</think>")]),
        ("either", "\n<think>a</think>b", [("reasoning", "a"), ("content", "b")]),
        ("either", " a<think>b</think>", [("content", " a<think>b</think>")]),
        ("either", "<\0think>a", [("content", "<think>a")]),
        ("either", "</think>a", [("content", "a")]),
        ("content", "<think></think>a", [("content", "a")]),
        ("content", " \n", [("content", " \n")]),
    ],
)
def test_think_tags(start, output, expected):
    assert parse_output(output, start) == expected


@pytest.mark.parametrize(
    ("output", "content"),
    [
        (f"a[S]{CALL}[/S]</think>", None),
        (f"a[S]{CALL}[/S]b</think>c</think>", "bc</think>"),
        (f"a[S]{CALL}</think>[/S]b</think>", "b</think>"),
        (f"a</think>{CALL}</think>", None),
        (f"a</think>b{CALL}<think>", "b<think>"),
    ],
)
def test_think_tags_after_calls(output, content):
    actual = parse_output(output, "reasoning")
    assert READ_CALL in actual
    assert ("".join(text for kind, text in actual if kind == "content") or None) == content


@pytest.mark.parametrize("marker", sorted(markers.MARKER_LITERALS))
def test_literal_marker_is_text(marker):
    text = f'r"{marker}.*?{marker}{marker}. {marker}x'
    output = f"{to_literal(text)}</think>{to_literal(text)}[S]{CALL}[/S]x{to_literal(text)}"
    expected = [("reasoning", text), ("content", text), READ_CALL, ("content", "x" + text)]
    assert parse_output(output, "reasoning") == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (
            f"a{SINGULAR}\n{CALL} x {SINGULAR_END}b",
            [("reasoning", "a"), READ_CALL, ("content", "b")],
        ),
        (f"</think>{SINGULAR} {SINGULAR}[S]{CALL}[/S]\n{SINGULAR_END}", [READ_CALL]),
        (f"[C]functions.read:0[A]{{}}{SINGULAR_END}b", [READ_CALL, ("content", "b")]),
        (f"a{SINGULAR} ", [("reasoning", f"a{SINGULAR} ")]),
        (f"</think>{SINGULAR} x{CALL}", [("content", f"{SINGULAR} x"), READ_CALL]),
        (f"</think>{SINGULAR}{to_literal(CALL)}", [("content", SINGULAR + expand_markers(CALL))]),
    ],
)
def test_singular_marker_requires_adjacent_call(output, expected):
    assert parse_output(output, "reasoning") == expected


def test_tool_grammar_accepts_literal_markers():
    arguments = '{"a": "}[/C][/S]"}'
    section = f"[S]\n[C]functions.read:0[A]{arguments}[/C][/S]"
    output = to_literal(section) + "</think>" + to_literal(f"[C] and [S] b{section}")
    assert parse_output(
        output, "reasoning", has_tool_grammar=True, allows_literal_markers=True
    ) == [
        ("reasoning", expand_markers(section)),
        ("content", expand_markers("[C] and [S] b")),
        ("functions.read:0", expand_markers(arguments)),
    ]


def test_marker_without_token_matches_as_text():
    vocabulary = build_vocabulary(
        {text: token for text, token in TOKEN_IDS.items() if text != "</think>"}
    )
    actual = parse_output(to_literal("a[S]</think>b"), "reasoning", vocabulary=vocabulary)
    assert actual == [("reasoning", expand_markers("a[S]")), ("content", "b")]


def test_literal_marker_from_byte_tokens():
    parser = create_parser(
        "reasoning", build_vocabulary({"</think>": 1, "<0x3C>": 2, "/think": 3, "<0x3E>": 4})
    )
    deltas = parser.finish("stop", "</think></think>b", [2, 3, 4, 1, 9])
    assert [delta.text for delta in deltas] == ["</think>", "b"]


def test_ignores_tokens_after_stop_string():
    ids = [TOKEN_IDS[text] for text in ("a", "<", "</think>", markers.SECTION)]
    assert [
        delta.text for delta in create_parser("reasoning").finish("stop-string", "a<", ids)
    ] == ["a<"]


@pytest.mark.parametrize(
    "content", [' {"a": "[S]<think>"} ', "yes[/C] or [S]no", "<think>a</think>", "42", "[/S]"]
)
def test_structured_output_is_unchanged(content):
    actual = parse_output("a</think>" + content, "reasoning", has_structured_output=True)
    assert actual == [("reasoning", "a"), ("content", expand_markers(content))]


def test_call_under_structured_output_requires_tools():
    assert parse_output(CALL, has_structured_output=True) == [READ_CALL]
    assert parse_output(CALL, has_structured_output=True, tools=()) == [
        ("content", expand_markers(CALL))
    ]


def test_single_parser_leaves_other_markers():
    output = f"a</think>b[S]{CALL}[/S]"
    assert parse_output(output, "reasoning", parses_reasoning=False) == [
        ("content", "a</think>b"),
        READ_CALL,
    ]
    calls_as_text = [("reasoning", "a"), ("content", expand_markers(f"b[S]{CALL}[/S]"))]
    assert parse_output(output, "reasoning", parses_calls=False) == calls_as_text
