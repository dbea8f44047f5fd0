"""Test that each `output_text` has the logprobs of its own tokens."""

import itertools
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.builders import ALL_TOKENS, build_tool
from kpatch.patches.kimi.checks.harness.k3_builders import (
    format_call,
    format_close_tag,
    format_open_tag,
)

DRIVER = Path(__file__).with_name("responses_driver.py")
TOOLS = [{"type": "function", **build_tool(name)["function"]} for name in ("write", "read")]
BODY = {"input": "Hi", "tools": TOOLS, "include": ["message.output_text.logprobs"]}
CALL = '[S][C]functions.write:0[A]{"a": "Yes."}[/C][/S]'
K3_START = format_close_tag("think") + format_open_tag("response")
K3_END = format_close_tag("response") + format_close_tag("message")
K3_CALL = (
    format_close_tag("response")
    + format_open_tag("tools")
    + format_call("write", a="Yes.")
    + format_close_tag("tools")
)


def check_logprobs(server, segments, finish="stop", settings=None, **fields):
    """Assert the logprobs for the output `segments`, and return the `output_text` parts.

    Only the tokens of the segments at odd indexes are expected in the logprobs.
    """
    counts = server.run_in_server(DRIVER, "count_tokens", settings, texts=segments)
    offsets = [0, *itertools.accumulate(counts)]
    ranges = map(range, offsets[1::2], offsets[2::2])
    expected = [-index for index in itertools.chain(*ranges)]
    arguments = {"body": {**BODY, **fields}, "output": "\0".join(segments), "finish": finish}
    results = []
    for step in (None, 1, 3, ALL_TOKENS):
        body = server.run_in_server(
            DRIVER, "post_with_token_positions", settings, step=step, **arguments
        )
        body = body["body"]
        items = (body[-1]["response"] if step else body)["output"]
        parts = [item["content"][0] for item in items if item["type"] == "message"]
        entries = [entry for part in parts for entry in part["logprobs"]]
        assert [entry["logprob"] for entry in entries] == expected, f"step {step}"
        for event_type in ("output_text.delta", "output_text.done") if step else ():
            events = [event for event in body if event["type"] == f"response.{event_type}"]
            actual = [entry["logprob"] for event in events for entry in event["logprobs"]]
            assert actual == expected, f"{event_type}, step {step}"
        if step:
            events = [event for event in body if event["type"] == "response.output_item.done"]
            assert [event["item"] for event in events] == items
        results.append([(part["text"], len(part["logprobs"])) for part in parts])
    assert results == [results[0]] * len(results)
    return parts


@pytest.mark.parametrize(
    "segments",
    [
        ["Yes.</think>", "Yes."],
        ["Hm.</think>", "Yes.", CALL, "Yes."],
        [f"Yes.{CALL}", "function"],
        ["Hm.</think>", "a <", CALL, "<\0<\0<|tool x <"],
        ["<</think>", "<\0<\0x"],
        ["Hm.</think>", "a </think> b <\0/think>"],
        ["\nYes.</think>", "\n", "<think>", "Yes."],
        ["é🎉</think>", "天气 🎉é", CALL, "🎉"],
        ["Hm.</think>[S][C]7[A]", '{"unknown": 1}', "[/C][/S]"],
        [f"Yes.</think>{CALL}"],
    ],
)
def test_k2_content(server, segments):
    parts = check_logprobs(server, segments, top_logprobs=1)
    assert all(len(entry["top_logprobs"]) == 1 for part in parts for entry in part["logprobs"])


def test_logprobs_are_split_by_message(server):
    parts = check_logprobs(server, ["Hm.</think>", "Before.", CALL, "After 天."])
    actual = ["".join(entry["token"] for entry in part["logprobs"]) for part in parts]
    assert actual == ["Before.", "After 天."]


def test_hidden_reasoning(server):
    check_logprobs(server, ["Yes.</think>", "Yes."], include_reasoning=False)


def test_stop_string(server):
    check_logprobs(server, ["STOP HERE</think>", "A STOP b", "STOP HERE c"], stop=["STOP HERE"])


def test_length_flush(server):
    check_logprobs(server, ["", "First, 天 <"], "length")


def test_no_logprobs_unless_requested(server):
    check_logprobs(server, ["Hm.</think>Yes."], include=[])


@pytest.mark.since("0.27.0")
@pytest.mark.parametrize(
    ("segments", "finish", "fields"),
    [
        ([f"response{K3_START}", "response", K3_END], "stop", {}),
        ([f"Yes.{K3_START}", "Yes. 天🎉 <", K3_CALL + format_close_tag("message")], "stop", {}),
        ([f"Hm.{K3_START}", "a <\0|close|> b", K3_END], "stop", {}),
        ([f"Hm.{K3_START}", "A ST b", f"STOP c{K3_END}"], "stop", {"stop": ["STOP"]}),
        (["", "First, 天 add"], "length", {}),
    ],
)
def test_k3_content(server, segments, finish, fields):
    check_logprobs(server, segments, finish, {"k3": {}}, **fields)
