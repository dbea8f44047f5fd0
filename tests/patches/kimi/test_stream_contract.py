"""Test markers, ids, types, finish reasons and events through each API of the real server."""

import json
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.builders import build_tool
from tests.harness.serving import (
    ALL_TOKENS,
    APIS,
    build_expected_response,
    build_user_message,
    expand_markers,
)

DRIVER = Path(__file__).with_name("in_server.py")
WEATHER_CALL = ("functions.get_weather:0", '{"city": "Oslo"}')
CALL = "[C]{}[A]{}[/C]".format(*WEATHER_CALL)
TRUNCATED_CALL = f'Hm.</think>[S][C]{WEATHER_CALL[0]}[A]{{"city": "Os'
NAMED_CHOICE = {"type": "function", "function": {"name": "get_weather"}}
parametrize_api = pytest.mark.parametrize("api", APIS)
parametrize_step = pytest.mark.parametrize("step", [None, 1, ALL_TOKENS])


def get_tool_calls(choice):
    """Return the id and the parsed arguments of each tool call in `choice`."""
    pairs = ((call["id"], call["arguments"]) for call in choice["tool_calls"])
    return [
        (call_id, json.loads(text) if isinstance(text, str) else text) for call_id, text in pairs
    ]


@parametrize_api
@pytest.mark.parametrize("stop", [None, ["A stop string that holds back many characters of text"]])
def test_literal_markers_are_text_when_detokenizer_lags(server, api, stop):
    literal_markers = expand_markers('"</think>[S][C]".').replace("<", "<\0")
    actual = server.get_response(
        f"{literal_markers}</think>{literal_markers}<think>[S]{CALL}[/S]", api=api, stop=stop
    )
    text = literal_markers.replace("\0", "")
    assert (actual["reasoning"], actual["content"]) == (text, text + "<think>")
    assert get_tool_calls(actual) == [(WEATHER_CALL[0], {"city": "Oslo"})]


def test_grammar_forced_literal_markers_are_parsed(server):
    section = {
        "begin": expand_markers("[S]"),
        "content": {"type": "any_text"},
        "end": expand_markers("[/S]"),
    }
    tag = {
        "format": {"type": "triggered_tags", "triggers": [expand_markers("[S]")], "tags": [section]}
    }
    output = "Hm.</think>Now." + expand_markers(f"[S]{CALL}[/S]").replace("<", "<\0")
    actual = server.get_response(output, response_format={"type": "structural_tag", **tag})
    assert actual == build_expected_response("Hm.", "Now.", [WEATHER_CALL])


def test_constrained_content_is_unchanged(server):
    content = expand_markers("yes[/C] or [S]no")
    actual = server.get_response(f"Hm.</think>{content}", structured_outputs={"choice": [content]})
    assert actual == build_expected_response("Hm.", content)


@parametrize_api
@pytest.mark.parametrize("previous_id", [WEATHER_CALL[0], "call_1"])
def test_call_ids_are_not_reused(server, api, previous_id):
    previous_call = {"id": previous_id, "type": "function"}
    previous_call["function"] = {"name": "get_weather", "arguments": "{}"}
    messages = [
        build_user_message("Hi"),
        {"role": "assistant", "content": "", "tool_calls": [previous_call]},
    ]
    messages += [{"role": "tool", "tool_call_id": previous_id, "content": "3 C"}]
    actual = server.get_response(f"Hm.</think>{CALL}{CALL}", api=api, messages=messages)
    assert [call_id for call_id, _ in get_tool_calls(actual)] == [
        f"functions.get_weather:{n}" for n in (1, 2)
    ]


@parametrize_api
def test_values_are_coerced_to_schema_types(server, api):
    tools = [
        build_tool("find", all={"type": "boolean"}, zip={"type": "string"}, n={"type": "integer"})
    ]
    output = '[C]functions.find:0[A]{"all": "false", "zip": 94110, "n": "ten"}[/C]'
    ((_, actual),) = get_tool_calls(server.get_response(output, api=api, tools=tools))
    assert json.dumps(actual) == '{"all": false, "zip": "94110", "n": "ten"}'


@parametrize_step
@pytest.mark.parametrize(
    ("output", "stop", "finish_reason", "stop_reason", "item_status"),
    [
        (f"[S]{CALL}[/S]", "Oslo", "stop", "stop_sequence", "incomplete"),
        (f"[S]{CALL}[/S]", expand_markers("[/C]"), "stop", "stop_sequence", "incomplete"),
        (f"[S]{CALL}[C]functions.write:1[A]{{}}", "write", "stop", "stop_sequence", "completed"),
        (f"[S]{CALL}[/S]One. Two.", "Two", "tool_calls", "tool_use", "completed"),
        ("One. Two.", "Two", "stop", "stop_sequence", "completed"),
    ],
)
def test_stop_string_finish_reasons(
    server, step, output, stop, finish_reason, stop_reason, item_status
):
    actual = {
        api: server.send_request("Hm.</think>" + output, api=api, step=step, stop=[stop])["final"]
        for api in APIS
    }
    assert actual["chat"]["choices"][0]["finish_reason"] == finish_reason
    assert actual["messages"]["stop_reason"] == stop_reason
    assert actual["messages"].get("stop_sequence") == (
        stop if stop_reason == "stop_sequence" else None
    )
    assert actual["responses"]["output"][-1]["status"] == item_status


def test_earliest_stop_string_is_used(server):
    actual = server.get_response("Hm.</think>One. Two. Three.", stop=["Three", "Two"])
    assert actual == build_expected_response("Hm.", "One. ")


def test_messages_disables_parallel_tool_use(server):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = {"messages": [build_user_message("Hi")], "max_tokens": 999, "tool_choice": choice}
    body["tools"] = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    actual = server.run_in_server(
        DRIVER, "post_request", api="messages", body=body, output=CALL * 2
    )
    assert [block["type"] for block in actual["content"]] == ["tool_use"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": NaN, "b": [-1e999], "c": 1}', {"a": "NaN", "b": ["-Infinity"], "c": 1}),
        *((text, None) for text in (r'{"a": "\ud83d"}', "[1]", '{"a": 1}{"a": 2}')),
        ('{"a": ' + "[" * 300 + "]" * 300 + "}", None),
    ],
    ids=["non-finite", "lone-surrogate", "non-object", "two-objects", "deeply-nested"],
)
def test_non_streaming_messages_handles_invalid_arguments(server, arguments, expected):
    actual = server.send_request(f"[C]functions.write:0[A]{arguments}[/C]", api="messages")["final"]
    assert actual["content"][0]["input"] == (expected or {"INVALID_JSON": arguments})


def test_messages_events_have_node_client_fields(server):
    body = {"messages": [build_user_message("Hi")], "max_tokens": 999, "stream": True}
    events = server.run_in_server(
        DRIVER, "post_request", api="messages", body=body, output="Hm.</think>Yes."
    )
    assert (events[0]["message"]["type"], events[0]["message"]["role"]) == ("message", "assistant")
    assert events[1]["content_block"] == {"type": "thinking", "thinking": "", "signature": ""}
    assert any(event.get("delta", {}).get("signature") for event in events)


@pytest.mark.parametrize("background", [False, True])
def test_responses_event_types(server, background):
    body = {"input": "Hi", "stream": True, "background": background, "store": True}
    options = {"body": body, "output": "Hm.</think>Ye", "finish": "length"}
    events = server.run_in_server(DRIVER, "post_request", api="responses", **options)
    parts = [(event["type"], event["part"]["type"]) for event in events if "part" in event]
    assert parts == [
        (f"response.content_part.{stage}", part_type)
        for part_type in ("reasoning_text", "output_text")
        for stage in ("added", "done")
    ]
    assert events[-1]["type"] == "response.incomplete"


@parametrize_api
@pytest.mark.parametrize("choice", ["required", NAMED_CHOICE])
def test_forced_call_disables_length_flush(server, api, choice):
    actual = server.get_response("Hm.", api=api, finish="length", tool_choice=choice, steps=[2])
    assert actual == build_expected_response("Hm.", finish_reason="length")


def test_responses_hides_reasoning_or_disables_flush(server):
    options = {"api": "responses", "finish": "length"}
    assert server.get_response(
        "Hm.", include_reasoning=False, **options
    ) == build_expected_response(finish_reason="length")
    template_kwargs = {"force_nonempty_content": False}
    assert (
        server.get_response("Hm.", chat_template_kwargs=template_kwargs, **options)["content"]
        is None
    )


@pytest.mark.parametrize(
    ("choice", "content"),
    [
        (NAMED_CHOICE, WEATHER_CALL[1]),
        (NAMED_CHOICE, CALL),
        ("required", f'[{{"name": "get_weather", "parameters": {WEATHER_CALL[1]}}}]'),
    ],
)
def test_responses_forced_call_without_tool_parser(server, choice, content):
    options = {"api": "responses", "settings": {"tool": None}, "tool_choice": choice}
    assert server.get_response(f"Hm.</think>{content}", **options) == build_expected_response(
        "Hm.", calls=[WEATHER_CALL]
    )


@pytest.mark.parametrize("reasoning_parser", ["deepseek_r1", "qwen3"])
def test_truncated_call_with_other_reasoning_parser(server, reasoning_parser):
    options = {"settings": {"reasoning": reasoning_parser}}
    for step in (None, 1):
        for api in ("chat", "messages"):
            (actual,) = server.send_request(
                TRUNCATED_CALL, api=api, step=step, finish="length", **options
            )["choices"]
            assert actual["finish_reason"] == "length"
        (actual,) = server.send_request(
            TRUNCATED_CALL + 'lo"}[/C]', step=step, stop=["Oslo"], **options
        )["choices"]
        assert actual["finish_reason"] == "stop"
        assert (
            server.send_request(TRUNCATED_CALL, step=step, **options)["choices"][0]["finish_reason"]
            == "stop"
        )


def test_deepseek_r1_parses_reasoning_without_prefill(server):
    options = {
        "settings": {"reasoning": "deepseek_r1"},
        "messages": [build_user_message("prefill off")],
    }
    assert server.get_response("Hm.</think>Yes.", **options) == build_expected_response(
        "Hm.", "Yes."
    )
