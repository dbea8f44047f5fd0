"""Tests that K2's parser records what it changed or dropped."""

import pytest

from kpatch.patches.kimi.runtime.parsing.tools import Tool
from tests.patches.kimi.parser.driver import create_parser, feed_output

CALL = "[C]functions.read:0[A] {} [/C]"
TYPED_TOOL_OPTIONS = {"tools": (Tool("read", {"properties": {"n": {"type": "integer"}}}),)}


@pytest.mark.parametrize(
    ("output", "options", "repairs"),
    [
        (f"a</think>b <think>\n[S]\n{CALL}\n[/S]\n", {}, ""),
        (f"a[S]{CALL}[/S]", {"includes_reasoning": False, "max_calls": 0}, ""),
        ("</think>{}", {"named_tool": "read"}, ""),
        (f"[S]{CALL}{CALL}[/S]", {}, "id"),
        ("[S][C]read[A]{}[/C][/S]", {}, "id"),
        ('[S][C]1c[A]{"directory": 1}[/C][/S]', {}, "id guessed-name"),
        ('[S][C]1c[A]{"path": 1}[/C][/S]', {}, "unnamed-call"),
        ('[S][C]functions.read:0[A]{"n": "1"}[/C][/S]', TYPED_TOOL_OPTIONS, "types"),
        ('[S][C]functions.read:0[A]"{}"[/C][/S]', {}, "types"),
        (CALL, {}, "missing-marker"),
        ("[S]functions.read:0[A]{}[/C][/S]", {}, "missing-marker"),
        ("[S][C]1c[/C][/S]", {}, "dropped-call"),
        (f"[S]{CALL}[/S]", {"tools": (), "max_calls": 0}, "dropped-call"),
        (f"[S]so{CALL}[/S]", {}, "dropped-text"),
        ("</think></think>a", {}, "dropped-text"),
        ('[S][C]functions.read:0[A]{"a', {}, "cut-call"),
        ('[S][C]functions.read:0[A]{"a[/C][/S]', {}, "open-json"),
        ("[S][C]functions.re", {}, "cut-call"),
        ("a", {"flushes_reasoning": True}, "flush"),
    ],
)
def test_records_repairs(output, options, repairs):
    parser = create_parser("reasoning", **options)
    feed_output(parser, output)
    parser.finish("length" if "flushes_reasoning" in options else "stop")
    assert parser.repairs == set(repairs.split())
