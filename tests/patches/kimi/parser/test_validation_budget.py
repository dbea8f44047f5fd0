"""Tests that all calls and choices of a response share one validation timeout."""

import itertools
import json
from types import SimpleNamespace

import regex

from kpatch.patches.kimi.runtime.parsing import validation
from kpatch.patches.kimi.runtime.parsing.k2.parser import K2StreamParser
from kpatch.patches.kimi.runtime.parsing.parts import ParserOptions
from kpatch.patches.kimi.runtime.parsing.tools import Tool
from tests.patches.kimi.parser.driver import build_tool, expand_markers

TOOLS = (Tool("match", {"properties": {"text": {"pattern": "^a"}}}), build_tool("other", "path"))
UNNAMED_CALL = expand_markers(f"[C]1c9f[A]{json.dumps({'text': 'a'})}[/C]")


def test_timeouts_share_one_budget(monkeypatch):
    timeouts = []

    def raise_timeout(*_, timeout, **__):
        timeouts.append(timeout)
        raise TimeoutError

    monkeypatch.setattr(regex, "search", raise_timeout)
    monkeypatch.setattr(validation, "time", SimpleNamespace(thread_time=lambda: sum(timeouts)))
    for response_count in (1, 2):
        options = ParserOptions(tools=TOOLS)
        for _choice in range(2):
            (delta,) = K2StreamParser(options, "content").finish("stop", UNNAMED_CALL * 10)
            assert delta.kind == "content"
        assert timeouts == [0.5] * response_count


def test_fast_validations_leave_time_for_later_calls(monkeypatch):
    clock = itertools.count(step=0.001)
    monkeypatch.setattr(validation, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    deltas = K2StreamParser(ParserOptions(tools=TOOLS), "content").finish("stop", UNNAMED_CALL * 10)
    assert [delta.name for delta in deltas] == ["match"] * 10
