"""Tests for rewriting the tool call ids in a conversation's history."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kpatch.patches.kimi.runtime.parsing.k2.call_ids import assign_native_ids
from kpatch.patches.kimi.runtime.prompt.history_ids import rewrite_call_ids
from kpatch.patches.kimi.runtime.prompt.tool_results import get_call, pair_results

USER = {"role": "user", "content": "Hi"}


def make_call_message(*calls):
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name}} for call_id, name in calls
    ]
    return {"role": "assistant", "tool_calls": tool_calls}


def make_tool_result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": ""}


def test_native_ids_are_preserved_and_counted():
    messages = [
        make_call_message(("functions.f:7", "f"), ("x", "g")),
        make_tool_result("x"),
        make_tool_result("functions.f:7"),
    ]
    assert rewrite_call_ids(messages) == [
        make_call_message(("functions.f:7", "f"), ("functions.g:1", "g")),
        make_tool_result("functions.g:1"),
        make_tool_result("functions.f:7"),
    ]


def test_reused_id_maps_to_matching_call():
    messages = [
        make_call_message(("x", "f")),
        make_tool_result("x"),
        make_call_message(("x", "g"), ("x", "h")),
        *[make_tool_result("x")] * 2,
    ]
    assert [message.get("tool_call_id") for message in rewrite_call_ids(messages)] == [
        *(None, "functions.f:0", None, "functions.g:1", "functions.h:2")
    ]


def test_does_not_modify_input():
    messages = [
        {"role": "user", "content": "Hi"},
        make_call_message(("x", "f")),
        make_tool_result("x"),
        make_tool_result("unmatched"),
    ]
    original_messages = copy.deepcopy(messages)
    assert rewrite_call_ids(messages)[3] == make_tool_result("unmatched")
    assert messages == original_messages


def test_lazily_validated_calls_can_be_read_again():
    message = make_call_message(("x", "f"))
    message["tool_calls"] = iter(message["tool_calls"])
    assert (
        rewrite_call_ids([message])
        == rewrite_call_ids([message])
        == [make_call_message(("functions.f:0", "f"))]
    )


def test_turn_split_across_messages():
    messages = [
        make_call_message(("x", "f")),
        make_call_message(("x", "g")),
        make_tool_result("x"),
        make_tool_result("x"),
    ]
    assert rewrite_call_ids(messages)[2:] == [
        make_tool_result("functions.f:0"),
        make_tool_result("functions.g:1"),
    ]


@pytest.mark.parametrize(
    ("history", "expected", "expected_with_inference"),
    [
        # A list is a turn with the ids of calls to "a", "b" and so on. Other items are results.
        ([["x", "y"], "y", "x"], "ba", "ba"),
        ([["x"], USER, ["x"], "x"], "b", "b"),
        ([["x"], USER, ["x"], "x", "x"], "ab", "ab"),
        ([["x"], "x", ["x"], "x", "x"], "abb", "abb"),
        ([["x", "x"], "x", ["y"], "x"], "ab", "ab"),
        ([["x", "y", "z"], None, "x", ""], "bac", "bac"),
        ([["x"], None, ["y"], None, None], "ab-", "ab-"),
        ([["", ""], "", ""], "ab", "ab"),
        ([["x", "y"], {"name": "b"}, {"name": "other"}], "ba", "ba"),
        ([["x", "y"], "p", "q"], "--", "ab"),
        ([["x", "y"], "p"], "-", "-"),
        ([["x", "y"], "p", "y"], "-b", "-b"),
        ([["x"], {"tool_call_id": "p", "name": "other"}], "-", "-"),
        ([["x", "y"], "b:1"], "-", "b"),
        ([["f.a:0", "f.b:1"], "f_b_1", "f_a_0"], "--", "ba"),
    ],
)
def test_pairs_results_with_calls(history, expected, expected_with_inference):
    names, messages = iter("abc"), []
    for item in history:
        if isinstance(item, list):
            messages.append(make_call_message(*zip(item, names, strict=False)))
        else:
            messages.append(
                {"role": "tool", **item} if type(item) is dict else make_tool_result(item)
            )

    def get_paired_names(infers_unknown_ids):
        pairs = pair_results(messages, infers_unknown_ids=infers_unknown_ids)
        return "".join(
            get_call(messages, pairs[index])["function"]["name"] if index in pairs else "-"
            for index, message in enumerate(messages)
            if message["role"] == "tool"
        )

    assert (get_paired_names(False), get_paired_names(True)) == (expected, expected_with_inference)


@pytest.mark.parametrize(
    ("name", "client_ids", "expected_numbers"),
    [
        ("f", ["x", "functions.f:0"], [1, 0]),
        ("f", ["x", "y", "functions.f:0", "functions.f:1"], [2, 3, 0, 1]),
        ("f", ["functions.f:0", "functions.f:0", "functions.f:1"], [0, 2, 1]),
        ("f", ["functions_f_5", "functionsf7", "functions-f-9", "functions.f_4"], [5, 7, 9, 4]),
        ("f", ["x", "functions_f_0"], [1, 0]),
        ("f", ["functions_f_1", "functions.f:1"], [0, 1]),
        ("f", ["functions_f_3", "functions_f_3"], [3, 1]),
        ("f", ["functions_g_3", "call_7"], [0, 1]),
        ("s3.get-v2", ["functions_s3_get-v2_12", "functionss3getv25"], [12, 5]),
    ],
)
def test_assigns_call_numbers(name, client_ids, expected_numbers):
    assert assign_native_ids((call_id, name) for call_id in client_ids) == [
        f"functions.{name}:{n}" for n in expected_numbers
    ]


IDS = st.builds(
    str.format,
    st.sampled_from(["functions.f:{}", "functions.g:{}", "functions_f_{}", "call_{}"]),
    st.integers(0, 6),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(IDS, st.sampled_from("fg")), max_size=8), st.integers(0, 9))
def test_ids_are_unique_and_stable_after_append(calls, number):
    ids = assign_native_ids(calls)
    assert len(set(ids)) == len(calls)
    assert {call_id for call_id, _ in calls if ":" in call_id} <= set(ids)
    if (new_id := f"functions.f:{number}") not in ids:
        assert assign_native_ids([*calls, (new_id, "f")]) == [*ids, new_id]
