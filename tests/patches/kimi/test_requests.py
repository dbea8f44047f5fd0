"""Test the request fields and server flags that cases.jsonl does not cover."""

import json

import pytest

from tests.harness.serving import (
    ALL_TOKENS,
    APIS,
    build_expected_response,
    build_user_message,
    expand_markers,
)

WEATHER_CALL = ("functions.get_weather:0", '{"city": "Oslo"}')
TIME_CALL = ("functions.get_time:1", "{}")
TWO_CALLS = "[S][C]{}[A]{}[/C][C]{}[A]{}[/C][/S]".format(*WEATHER_CALL, *TIME_CALL)
JSON_FORMAT = {"type": "json_object"}
parametrize_api = pytest.mark.parametrize("api", APIS)


def serialize_arguments(choice):
    """Convert the arguments in `choice` to JSON text, because /v1/messages returns objects."""
    for call in choice["tool_calls"]:
        if isinstance(call["arguments"], dict):
            call["arguments"] = json.dumps(call["arguments"])
    return choice


@parametrize_api
def test_outer_whitespace_is_preserved(server, api):
    assert server.get_response("\n a \n</think>\n\n b \n", api=api) == build_expected_response(
        "\n a \n", "\n\n b \n"
    )


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_parallel_calls_can_be_disabled(server, api):
    actual = server.get_response(f"Hm.</think>{TWO_CALLS}", api=api, parallel_tool_calls=False)
    assert actual == build_expected_response("Hm.", calls=[WEATHER_CALL])


@parametrize_api
def test_required_calls_match_under_both_grammars(server, api):
    json_prefix = (
        '[{"name": "get_weather", "parameters": {"city": "Oslo"}}, {"parameters": {}, "name": '
    )
    case = {
        "output": expand_markers(f"Hm.</think>{TWO_CALLS}"),
        "output_json": f'Hm.</think>{json_prefix}"get_time"}}]',
        "finish": "stop",
    }
    actual = server.get_response(case, api=api, tool_choice="required")
    assert serialize_arguments(actual) == build_expected_response(
        "Hm.", calls=[WEATHER_CALL, TIME_CALL]
    )


@pytest.mark.parametrize(("api", "finish"), [("chat", "stop"), ("messages", "tool_calls")])
def test_named_call_finish_reason(server, api, finish):
    tool_choice = {"type": "function", "function": {"name": "get_weather"}}
    actual = server.get_response(f"Hm.</think>{WEATHER_CALL[1]}", api=api, tool_choice=tool_choice)
    assert serialize_arguments(actual) == build_expected_response(
        "Hm.", calls=[WEATHER_CALL], finish_reason=finish
    )


@parametrize_api
def test_stop_string_flushes_buffered_text(server, api):
    actual = server.get_response("Hm.</think>a <|tool HALT b", api=api, stop=[" HALT"])
    assert actual == build_expected_response("Hm.", "a <|tool")


def test_choices_have_independent_state(server):
    case = {
        "output": [expand_markers(f"A.</think>{TWO_CALLS}"), "B.</think>b <", "C."],
        "finish": "length",
    }
    expected = [
        build_expected_response("A.", calls=[WEATHER_CALL, TIME_CALL], finish_reason="length"),
        build_expected_response("B.", "b <", finish_reason="length"),
        build_expected_response("C.", "C.", finish_reason="length"),
    ]
    for step in (None, 1, ALL_TOKENS):
        assert server.send_request(case, n=3, step=step)["choices"] == expected


@pytest.mark.parametrize("step", [None, 1, ALL_TOKENS])
def test_token_ids_logprobs_and_usage_are_complete(server, step):
    output = f"One two.</think>Now.{TWO_CALLS}Done.<|im_end|>"
    token_ids = server.call_worker("encode_text", settings={}, text=expand_markers(output))
    actual = server.send_request(
        output.removesuffix("<|im_end|>"),
        step=step,
        logprobs=True,
        top_logprobs=1,
        return_token_ids=True,
        stream_options={"include_usage": True} if step else None,
    )
    assert actual["choices"] == [
        build_expected_response("One two.", "Now.Done.", [WEATHER_CALL, TIME_CALL])
    ]
    chunks = actual["events"] or [actual["final"]]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [token for choice in choices for token in choice.get("token_ids") or []] == token_ids
    assert sum(
        len(choice["logprobs"]["content"]) for choice in choices if choice.get("logprobs")
    ) == len(token_ids)
    assert [choice["finish_reason"] for choice in choices if choice.get("finish_reason")] == [
        "tool_calls"
    ]
    usage = chunks[-1]["usage"]
    assert usage["completion_tokens"] == len(token_ids)
    if server.version >= (0, 28):
        reasoning = server.call_worker("encode_text", settings={}, text="One two.")
        assert usage["completion_tokens_details"]["reasoning_tokens"] == len(reasoning)


def test_hidden_reasoning_is_not_streamed(server):
    actual = server.send_request(f"Secret.</think>{TWO_CALLS}", step=2, include_reasoning=False)
    assert actual["choices"] == [build_expected_response(calls=[WEATHER_CALL, TIME_CALL])]
    assert "Secret" not in json.dumps(actual["events"])


def test_repaired_call_streams_incrementally(server):
    schemas = {"read": ["path"], "write": ["path", "text"]}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
        for name, keys in schemas.items()
        for properties in [{key: {"type": "string"} for key in keys}]
    ]
    arguments = json.dumps({"path": "a", "text": " word" * 6200})
    actual = server.send_request(
        f"Hm.</think>[S][C]write:3[A]{arguments}[/C][/S]", step=64, tools=tools
    )
    assert actual["choices"] == [
        build_expected_response("Hm.", calls=[("functions.write:0", arguments)])
    ]
    deltas = [event["choices"][0]["delta"] for event in actual["events"]]
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert max(len(call["function"]["arguments"]) for call in calls) <= 64 * len(" word")
    assert [set(call) for call in calls if "id" in call] == [{"id", "type", "index", "function"}]
    assert all(set(call) == {"index", "function"} for call in calls[1:])


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("The capital", build_expected_response(content=" is.</think>Oslo")),
        ("Write <think> and", build_expected_response(content=" is.</think>Oslo")),
        ("<think>The capital", build_expected_response(" is.", "Oslo")),
    ],
)
def test_continued_message_sets_initial_state(server, prefix, expected):
    messages = [build_user_message("Hi"), {"role": "assistant", "content": prefix}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert server.get_response(" is.</think>Oslo", messages=messages, **flags) == expected


def test_echo_precedes_content(server):
    messages = [build_user_message("Hi"), {"role": "assistant", "content": "It is"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    assert server.get_response(" Oslo.", messages=messages, **flags) == build_expected_response(
        content="It is Oslo."
    )


def test_unused_template_argument_has_no_effect(server):
    actual = server.get_response("Hm.</think>Yes.", chat_template_kwargs={"use_thinking": False})
    assert actual == build_expected_response("Hm.", "Yes.")


@parametrize_api
def test_think_tags_in_history_have_no_effect(server, api):
    messages = [
        build_user_message("prefill off"),
        {"role": "assistant", "content": "<think>"},
        build_user_message("<think>"),
    ]
    assert server.get_response("Yes.", api=api, messages=messages) == build_expected_response(
        content="Yes."
    )


def test_structured_output_preserves_marker_text(server):
    content = expand_markers('{"tags": "</think>[S][C]"}')
    assert server.get_response(
        f"Hm.</think>{content}", response_format=JSON_FORMAT
    ) == build_expected_response("Hm.", content)


def test_structured_output_disables_length_flush(server):
    schema = {"type": "json_schema", "name": "answer", "schema": {"type": "object"}}
    expected = build_expected_response("Hm.", finish_reason="length")
    assert server.get_response("Hm.", finish="length", response_format=JSON_FORMAT) == expected
    assert (
        server.get_response("Hm.", finish="length", api="responses", text={"format": schema})
        == expected
    )


@pytest.mark.parametrize("step", [None, 1, ALL_TOKENS])
def test_text_after_call_keeps_position(server, step):
    output = "Hm.</think>Before.[S][C]{}[A]{}[/C][/S]After.".format(*WEATHER_CALL)
    blocks = server.send_request(output, api="messages", step=step)["final"]["content"]
    assert [block.get("text", block["type"]) for block in blocks] == [
        *("thinking", "Before.", "tool_use", "After.")
    ]
    items = server.send_request(output, api="responses", step=step)["final"]["output"]
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call", "message"]


def test_messages_wraps_invalid_json_arguments(server):
    actual = server.send_request("Hm.</think>[C]functions.write:0[A]{oops}[/C]", api="messages")
    assert actual["choices"][0]["tool_calls"][0]["arguments"] == {"INVALID_JSON": "{oops}"}


@pytest.mark.parametrize("step", [1, ALL_TOKENS])
def test_response_events_match_final_items(server, step):
    output = f'Hm.</think>Now.{TWO_CALLS}[C]functions.write:2[A]{{"a": "b'
    actual = server.send_request(output, api="responses", step=step, finish="length")
    events, items = actual["events"], actual["final"]["output"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [item["status"] for item in items] == [*["completed"] * 4, "incomplete"]
    for index, item in enumerate(items):
        first, *middle, last = (event for event in events if event.get("output_index") == index)
        assert (first["type"], first["item"]["id"]) == ("response.output_item.added", item["id"])
        assert last["type"] == "response.output_item.done"
        assert {event["item_id"] for event in middle} == {last["item"]["id"]} == {item["id"]}
        text = "".join(event.get("delta", "") for event in middle)
        assert text == (item.get("arguments") or item["content"][0]["text"])


@pytest.mark.parametrize("step", [None, 2])
def test_responses_reasoning_tokens_and_logprobs(server, step):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    final = server.send_request("One two.</think>Yes.", api="responses", step=step, **options)[
        "final"
    ]
    reasoning = server.call_worker("encode_text", settings={}, text="One two.")
    assert final["usage"]["output_tokens_details"]["reasoning_tokens"] == len(reasoning)
    logprobs = final["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs) == "Yes."


def test_call_ids_continue_after_stored_response(server):
    first = server.send_request(f"Hm.</think>{TWO_CALLS}", api="responses", store=True)["final"]
    actual = server.get_response(
        "Hm.</think>[C]write[A]{}[/C]", api="responses", previous_response_id=first["id"]
    )
    assert actual == build_expected_response("Hm.", calls=[("functions.write:2", "{}")])


@pytest.mark.parametrize("step", [None, 2])
def test_responses_preserve_tool_types(server, step):
    item_types, names = ["function_call"], ["write"]
    tools = [{"type": "function", "name": "write", "parameters": {}}]
    if server.version >= (0, 35):
        tools += [{"type": "custom", "name": "shell"}]
        item_types, names = [*item_types, "custom_tool_call"], [*names, "shell"]
    output = "".join(f'[C]{name}[A]{{"input": "ls"}}[/C]' for name in names)
    items = server.send_request(output, api="responses", step=step, tools=tools)["final"]["output"]
    assert [(item["type"], item["name"]) for item in items] == list(
        zip(item_types, names, strict=True)
    )
    assert all(item["input"] == "ls" for item in items[1:])


def test_tool_parser_only_leaves_reasoning_in_content(server):
    for api in APIS:
        output = f"Hm.</think>Now.{TWO_CALLS}"
        actual = server.get_response(output, api=api, settings={"reasoning": None})
        assert serialize_arguments(actual) == build_expected_response(
            None, "Hm.</think>Now.", [WEATHER_CALL, TIME_CALL]
        )


def test_reasoning_parser_only_leaves_calls_in_content(server):
    options = {"settings": {"tool": None}, "tools": None}
    for api in APIS:
        assert server.get_response(
            f"Hm.{TWO_CALLS}", api=api, **options
        ) == build_expected_response("Hm.", expand_markers(TWO_CALLS))
        actual = server.get_response("Hm <", api=api, finish="length", **options)
        assert actual == build_expected_response("Hm <", "Hm <", finish_reason="length")


def test_tool_parser_with_other_reasoning_parser(server):
    settings = {"reasoning": "deepseek_r1"}
    case = {"output": [expand_markers(f"Hm.</think>Now.{TWO_CALLS}")] * 2, "finish": "stop"}
    actual = server.get_response(case, settings=settings, steps=[1], n=2)
    assert actual == build_expected_response("Hm.", "Now.", [WEATHER_CALL, TIME_CALL])


def test_reasoning_parser_with_other_tool_parser(server):
    output = 'Hm.</think><tool_call>{"name": "write", "arguments": {"a": 1}}</tool_call>'
    for step in (None, 1):
        (actual,) = server.send_request(output, settings={"tool": "hermes"}, step=step)["choices"]
        (call,) = actual["tool_calls"]
        assert (actual["reasoning"], call["name"], call["arguments"]) == (
            "Hm.",
            "write",
            '{"a": 1}',
        )


def test_server_default_disables_length_flush(server):
    flags = ["--default-chat-template-kwargs", '{"force_nonempty_content": false}']
    options = {"settings": {"flags": flags}, "finish": "length"}
    for api in APIS:
        assert server.get_response("Hm.", api=api, **options)["content"] is None
    template_kwargs = {"force_nonempty_content": True}
    assert (
        server.get_response("Hm.", chat_template_kwargs=template_kwargs, **options)["content"]
        == "Hm."
    )
