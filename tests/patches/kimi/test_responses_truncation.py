"""Test that `truncation: "auto"` drops the oldest turns, and keeps instructions and tools."""

import re
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.builders import build_tool, build_user_message

DRIVER = Path(__file__).with_name("responses_driver.py")
CONTEXT_LENGTH = 4096
FLAGS = ["--max-model-len", str(CONTEXT_LENGTH)]
BODY = {
    "truncation": "auto",
    "instructions": "Answer in Dutch.",
    "tools": [
        {"type": "function", **build_tool("clock")["function"], "description": "Tells the time."}
    ],
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"flags": FLAGS}, id="k2"),
        pytest.param({"flags": FLAGS, "k3": {}}, id="k3", marks=pytest.mark.since("0.27.0")),
    ],
)
def settings(request):
    return request.param


@pytest.fixture
def post_items(server, settings):
    def send_items(items, step=None, **fields):
        body = {**BODY, "input": items, **fields}
        result = server.run_in_server(DRIVER, "post_response", settings, body=body, step=step)
        if result["status"] == 200:
            assert "Answer in Dutch." in result["prompt"]
            assert "Tells the time." in result["prompt"]
        return result

    return send_items


def build_text(label, token_count=0):
    """Return `label` with `token_count` padding characters, each of which is one token."""
    return f"#{label}#" + "\x01" * token_count


def build_turn(index, token_count=0):
    assistant_message = {"role": "assistant", "content": build_text(f"a{index}")}
    return [build_user_message(build_text(f"q{index}", token_count)), assistant_message]


def build_step(index, token_count=0):
    call = {"type": "function_call", "call_id": f"call_{index}", "name": "clock"}
    result = {"type": "function_call_output", "call_id": f"call_{index}"}
    return [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Plan."}]},
        {**call, "arguments": f'{{"label": "#c{index}#"}}'},
        {**result, "output": build_text(f"r{index}", token_count)},
    ]


def get_labels(result):
    assert result["status"] == 200, result["body"]
    return " ".join(re.findall(r"#([a-z]\d*)#", result["prompt"]))


def test_short_request_is_rendered_once_unchanged(post_items):
    items = [*build_turn(0, 1500), *build_turn(1, 1000), build_user_message("#q#")]
    result = post_items(items)
    assert result["render_count"] == 1
    assert result["prompt"] == post_items(items, truncation="disabled")["prompt"]


@pytest.mark.parametrize("fields", [{}, {"step": 1}, {"background": True}])
def test_oldest_turns_are_dropped(post_items, fields):
    items = [*build_turn(0, 2200), *build_turn(1, 2200), build_user_message("#q#")]
    assert get_labels(post_items(items, **fields)) == "q1 a1 q"


def test_system_and_developer_items_are_kept(post_items):
    system, developer = {"role": "system", "content": "#s#"}, {"role": "developer"}
    items = [system, *build_turn(0, 5000), {**developer, "content": "#d#"}, *build_turn(1, 5000)]
    assert get_labels(post_items([*items, build_user_message("#q#")])) == "s d q"


def test_calls_are_dropped_with_their_turn(post_items):
    items = [build_user_message("#q0#"), *build_step(0, 2200), *build_step(1)]
    items += [build_user_message("#q1#"), *build_step(2, 2200), build_user_message("#q#")]
    assert get_labels(post_items(items)) == "q1 c2 r2 q"


def test_tool_loop_keeps_user_message_and_last_steps(post_items):
    steps = [item for index in range(5) for item in build_step(index, 1300)]
    assert (
        get_labels(post_items([*build_turn(0), build_user_message("#q#"), *steps]))
        == "q c3 r3 c4 r4"
    )


def test_parallel_calls_are_dropped_with_results(post_items):
    first, second = build_step(0, 5000), build_step(1)
    items = [build_user_message("#q#"), *first[:2], second[1], first[2], second[2], *build_step(2)]
    assert get_labels(post_items(items)) == "q c2 r2"


def test_result_after_last_user_message_keeps_call(post_items):
    *call, result = build_step(1)
    items = [
        build_user_message("#q0#"),
        *build_step(0, 5000),
        *call,
        build_user_message("#q#"),
        result,
    ]
    assert sorted(get_labels(post_items(items)).split()) == ["c1", "q", "r1"]


def test_previous_response_is_truncated(post_items):
    first = post_items([*build_turn(0, 2200), build_user_message("#q1#")], store=True)
    second = post_items(build_text("q", 2200), previous_response_id=first["body"]["id"])
    assert get_labels(second) == "q1 q"


@pytest.mark.parametrize(
    ("max_output_tokens", "expected"), [(None, 256), (16, 16), (1500, 1500), (4096, 2048)]
)
def test_output_tokens_are_reserved(post_items, max_output_tokens, expected):
    items = [item for index in range(2000) for item in build_turn(index)]
    result = post_items([*items, build_user_message("#q#")], max_output_tokens=max_output_tokens)
    assert expected <= CONTEXT_LENGTH - result["prompt_tokens"] < expected + 150
    assert result["max_tokens"] >= expected
    assert re.fullmatch(r"(q(\d+) a\2 )+q", get_labels(result))
    assert result["render_count"] <= 8


def test_long_last_turn_reduces_reserved_tokens(post_items):
    result = post_items(
        [*build_turn(0, 2000), build_user_message(build_text("q", 3000))], max_output_tokens=2000
    )
    assert get_labels(result) == "q"


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize(
    "items",
    [
        [build_user_message(build_text("q", 5000))],
        [build_user_message("#q#"), *build_step(0, 5000)],
    ],
)
def test_rejects_oversized_last_turn(post_items, items, step):
    result = post_items([*build_turn(0), *items], step)
    assert (result["status"], result["body"]["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("truncation", ["disabled", None])
def test_nothing_is_dropped_unless_requested(post_items, truncation):
    result = post_items([*build_turn(0, 5000), build_user_message("#q#")], truncation=truncation)
    assert (result["status"], result["body"]["error"]["code"]) == (400, "context_length_exceeded")


def test_images_are_counted_and_reach_the_engine(server):
    flags = ["--max-model-len", "512"]
    result = server.run_in_server(DRIVER, "post_with_images", turn_count=10, flags=flags)
    assert result["status"] == 200, result["body"]
    # An image has 64 tokens. Before 0.20 its length is estimated.
    assert result["has_image_data"] == [True] * (7 if server.version >= (0, 20) else 1)
    assert result["prompt"].endswith("Q9.")
