"""Test stop strings, truncated tool calls and failures through each API of the real server."""

from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.asgi_client import PATHS
from kpatch.patches.kimi.checks.harness.builders import build_tool
from tests.harness.serving import ALL_TOKENS, APIS, build_expected_response, build_user_message

DRIVER = Path(__file__).with_name("in_server.py")
UNCLOSED_CALL = 'Hm.</think>[S][C]functions.write:0[A]{"path": "/srv", "only": "*.t'
BODIES = {
    "chat": {"messages": [build_user_message("Hi")]},
    "responses": {
        "input": "Hi",
        "tools": [{"type": "function", **build_tool("write")["function"]}],
    },
    "messages": {"messages": [build_user_message("Hi")], "max_tokens": 999},
}
parametrize_api = pytest.mark.parametrize("api", APIS)


def post_raw_request(server, api, output, finish="stop", **fields):
    """Post a request to `api`, and return the HTTP status and the JSON body or the events."""
    body = {**BODIES[api], **fields}
    return server.run_in_server(
        DRIVER, "send_raw_request", path=PATHS[api], body=body, output=output, finish=finish
    )


@parametrize_api
@pytest.mark.parametrize(
    ("output", "stop", "expected"),
    [
        ("A\n\nB</think>C\n\nD", ["\n\n"], build_expected_response("A\n\nB", "C")),
        ("AB</think>CD", ["think", "B</", ">C", "D"], build_expected_response("AB", "C")),
        ("A</think>B<think>C", ["think"], build_expected_response("A", "B<")),
        ("A<\0/think>B</think>C", ["</think>"], build_expected_response("A</think>B")),
    ],
)
def test_stop_strings_match_only_after_reasoning(server, api, output, stop, expected):
    assert server.get_response(output, api=api, stop=stop) == expected


def test_stop_string_does_not_match_inside_marker(server):
    actual = server.get_response(
        "A.[S][C]functions.write:0[A]{}[/C][/S]B call", stop=["call", "|>"]
    )
    assert actual == build_expected_response("A.", "B ", [("functions.write:0", "{}")])


@pytest.mark.parametrize("step", [None, 1, ALL_TOKENS])
def test_reasoning_end_is_tracked_per_choice(server, step):
    case = {"output": ["A;</think>B;C", "A longer one; still;</think>D;E"], "finish": "stop"}
    actual = server.send_request(case, step=step, n=2, stop=[";"])["choices"]
    assert actual == [
        build_expected_response("A;", "B"),
        build_expected_response("A longer one; still;", "D"),
    ]


@pytest.mark.parametrize(
    ("options", "output", "expected"),
    [
        ({"chat_template_kwargs": {"thinking": False}}, "A;B", build_expected_response(None, "A")),
        (
            {"messages": [build_user_message("prefill off")]},
            "A;B",
            build_expected_response(None, "A"),
        ),
        (
            {"messages": [build_user_message("prefill off")]},
            " <think>A;</think>B;C",
            build_expected_response("A;", "B"),
        ),
    ],
)
def test_prompt_determines_stop_string_start(server, options, output, expected):
    assert server.get_response(output, stop=[";"], **options) == expected


@pytest.mark.parametrize("step", [None, 1])
def test_truncated_json_is_not_reported_as_tool_use(server, step):
    actual = {api: server.send_request(UNCLOSED_CALL, api=api, step=step)["final"] for api in APIS}
    assert actual["chat"]["choices"][0]["finish_reason"] == "stop"
    assert actual["messages"]["stop_reason"] == "end_turn"
    assert actual["responses"]["output"][-1]["status"] == "incomplete"


def test_messages_incomplete_json_is_not_reported_as_tool_use(server):
    actual = server.get_response(UNCLOSED_CALL + "[/C][/S]", api="messages")
    assert actual == build_expected_response(
        "Hm.", None, [("functions.write:0", {"path": "/srv"})], "stop"
    )


@pytest.mark.parametrize("finish", ["abort", "error"])
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_non_streaming_failure_returns_500(server, api, finish):
    assert post_raw_request(server, api, UNCLOSED_CALL, finish)[0] == 500


@pytest.mark.parametrize("finish", ["abort", "error"])
def test_messages_stream_failure_sends_error_event(server, finish):
    _, events = post_raw_request(server, "messages", "Hm.</think>The", finish, stream=True)
    assert events[-1]["error"]["type"] == "api_error"
    assert not {"message_delta", "message_stop"} & {event["type"] for event in events}


@pytest.mark.parametrize("finish", ["abort", "error"])
@pytest.mark.parametrize("background", [False, True])
def test_responses_stream_failure_sends_failed_event(server, finish, background):
    _, events = post_raw_request(
        server, "responses", UNCLOSED_CALL, finish, stream=True, background=background
    )
    response = events[-1]["response"]
    assert (events[-1]["type"], response["status"]) == ("response.failed", "failed")
    assert response["error"]["code"] == "server_error"
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done_items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done_items] == ["reasoning"]
    assert server.run_in_server(
        DRIVER, "send_raw_request", path=f"/v1/responses/{response['id']}"
    ) == [
        200,
        response,
    ]


@pytest.mark.parametrize("finish", ["abort", "error"])
def test_background_failure_sets_failed_status(server, finish):
    actual = server.run_in_server(
        DRIVER, "run_background_request", output=UNCLOSED_CALL, finish=finish
    )
    assert (actual["status"], actual["output"]) == ("failed", [])


def test_responses_stream_exception_sends_failed_event(server):
    *_, last_event = server.run_in_server(
        DRIVER, "stream_with_engine_error", body=BODIES["responses"]
    )
    assert last_event["type"] == "response.failed"
    assert "Send the request again" in last_event["response"]["error"]["message"]


@pytest.mark.parametrize("step", [None, 1])
def test_repetition_after_call_is_not_reported_as_tool_use(server, step):
    options = {"output": UNCLOSED_CALL + '"}[/C][/S]', "finish": "repetition", "step": step}
    actual = {api: server.send_request(api=api, **options)["final"] for api in APIS}
    assert actual["chat"]["choices"][0]["finish_reason"] == "repetition"
    assert actual["messages"]["stop_reason"] == "max_tokens"
    assert actual["messages"].get("stop_sequence") is None
    assert actual["responses"]["status"] == "incomplete"


@pytest.mark.parametrize("step", [None, 1])
def test_repetition_with_other_reasoning_parser(server, step):
    options = {"finish": "repetition", "step": step, "settings": {"reasoning": "qwen3"}}
    (choice,) = server.send_request(UNCLOSED_CALL + '"}[/C][/S]', **options)["choices"]
    assert (len(choice["tool_calls"]), choice["finish_reason"]) == (1, "repetition")


@parametrize_api
def test_stop_strings_skip_reasoning_after_stray_marker(server, api):
    actual = server.get_response("A[C] B; C</think>D;E", api=api, stop=[";"])
    assert actual == build_expected_response("A B; C", "D")


def test_aborted_chat_call_finishes_with_abort(server):
    output = UNCLOSED_CALL + '"}[/C][/S]'
    for step in (None, 1):
        assert (
            server.send_request(output, finish="abort", step=step)["choices"][0]["finish_reason"]
            == "abort"
        )
