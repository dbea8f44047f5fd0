"""Test the serialized fields and events that specific clients require."""

import json

import pytest

from kpatch.patches.kimi.checks.harness.builders import build_user_message

from .test_finish_reasons import BODIES, DRIVER, PATHS, post_raw_request

PATCH_TEXT = '*** Begin\n"é\\" 🎉 \n*** End'
CUSTOM_TOOL = {"type": "custom", "name": "patch", "format": {"type": "text"}}
NAMESPACE_TOOL = {
    "type": "namespace",
    "name": "editor",
    "description": "Edits.",
    "tools": [CUSTOM_TOOL],
}
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def test_chat_returns_both_reasoning_fields(server):
    _, non_streaming = post_raw_request(server, "chat", "One two three four.</think>Yes.")
    _, chunks = post_raw_request(server, "chat", "One two three four.</think>Yes.", stream=True)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for name in ("reasoning", "reasoning_content"):
        assert non_streaming["choices"][0]["message"][name] == "One two three four."
        assert "".join(delta.get(name, "") for delta in deltas) == "One two three four."


@parametrize_stream
def test_messages_call_ids_round_trip(server, stream):
    names = ["a.b", "a_b", "天气"]
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in names]
    output = "".join(f"[C]functions.{name}:7[A]{{}}[/C]" for name in names)
    _, body = post_raw_request(server, "messages", output, tools=tools, stream=stream)
    tool_uses = (
        [event["content_block"] for event in body if "content_block" in event]
        if stream
        else body["content"]
    )
    assert [tool_use["id"] for tool_use in tool_uses] == [
        "functions_a_b_7",
        "functions_a_b_1",
        "functions____7",
    ]
    results = [
        {"type": "tool_result", "tool_use_id": tool_use["id"], "content": "ok"}
        for tool_use in tool_uses
    ]
    history = [
        build_user_message("Hi"),
        {"role": "assistant", "content": tool_uses},
        build_user_message(results),
    ]
    assert post_raw_request(server, "messages", "Hm.", tools=tools, messages=history)[0] == 200
    prompt = server.run_in_server(DRIVER, "get_last_prompt")
    assert all(f"functions.{suffix}<|" in prompt for suffix in ("a.b:7", "a_b:1", "天气:7"))


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize(
    ("tool", "name"),
    [
        pytest.param(CUSTOM_TOOL, "patch", marks=pytest.mark.since("0.32.0")),
        pytest.param(NAMESPACE_TOOL, "editor__patch", marks=pytest.mark.since("0.36.0")),
    ],
)
def test_custom_tool_call_has_raw_input(server, tool, name, ensure_ascii):
    arguments = json.dumps({"input": PATCH_TEXT}, ensure_ascii=ensure_ascii)
    output = f"[S][C]functions.{name}:0[A]{arguments}[/C][/S]"
    _, non_streaming = post_raw_request(server, "responses", output, tools=[tool])
    _, events = post_raw_request(server, "responses", output, tools=[tool], stream=True)
    for (item,) in (non_streaming["output"], events[-1]["response"]["output"]):
        assert (item["type"], item["name"], item["input"]) == (
            "custom_tool_call",
            "patch",
            PATCH_TEXT,
        )
        assert item.get("namespace") == ("editor" if tool is NAMESPACE_TOOL else None)
    deltas = [event["delta"] for event in events if "delta" in event]
    assert "".join(deltas) == PATCH_TEXT
    assert len(deltas) > 5


@pytest.mark.since("0.32.0")
def test_truncated_custom_call_is_incomplete(server):
    output = '[S][C]functions.patch:0[A]{"input": "rm -r /srv'
    (item,) = post_raw_request(server, "responses", output, tools=[CUSTOM_TOOL])[1]["output"]
    assert (item["status"], item["input"]) == ("incomplete", '{"input": "rm -r /srv')


@parametrize_stream
@pytest.mark.parametrize("store", [False, True])
def test_responses_have_open_responses_fields(server, stream, store):
    output = "Hm.</think>Now.[C]functions.write:0[A]{}[/C]"
    _, body = post_raw_request(server, "responses", output, stream=stream, store=store)
    events = body if stream else [{"response": body}]
    responses = [event["response"] for event in events if "response" in event]
    for response in responses:
        assert (response["error"], response["store"], response["top_logprobs"]) == (None, store, 0)
        assert response["text"] == {"format": {"type": "text"}}
        assert (response["completed_at"] is None) == (response["status"] != "completed")
    items = responses[-1]["output"] + [event["item"] for event in events if "item" in event]
    parts = [part for item in items for part in item.get("content", ())]
    parts += [event["part"] for event in events if "part" in event]
    assert len(items) >= 3
    assert not any(None in element.values() for element in (*items, *parts))


@pytest.mark.since("0.29.0")
def test_idle_streams_send_keep_alives(server):
    bodies = {PATHS[api]: body for api, body in BODIES.items()}
    assert server.run_in_server(DRIVER, "detect_keep_alives", bodies=bodies) == dict.fromkeys(
        bodies, True
    )


@pytest.mark.parametrize(("word_count", "status"), [(1, 200), (300_000, 400)])
def test_rewritten_response_decrements_server_load(server, word_count, status):
    body = {"input": "a " * word_count}
    assert server.run_in_server(
        DRIVER, "get_load_after_request", path=PATHS["responses"], body=body
    ) == [
        status,
        0,
    ]
