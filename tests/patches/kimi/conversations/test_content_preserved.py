"""Test that all content of a request reaches the prompt in a form that the model can read."""

import base64

import pytest

from tests.harness.serving import APIS, build_user_message

from .agent import GREETING, build_first_request, build_next_request, post_request
from .test_history import (
    CALL_ID_0,
    make_assistant_message,
    make_call_item,
    make_call_message,
    make_parts,
    make_reasoning_item,
    make_tool_result,
    render_turns,
)

PRESERVE_THINKING = {"chat_template_kwargs": {"preserve_thinking": True}}
PDF = "JVBERi0xLjQKJSVFT0YK"
PLACEHOLDER_SUFFIX = "was attached here, which this model cannot read.]"


def make_text_message(api, role, *texts):
    part_types = {"user": "input_text", "assistant": "output_text"}
    return {
        "role": role,
        "content": make_parts(part_types[role] if api == "responses" else "text", *texts),
    }


def make_reasoning_message(api, text):
    return {
        "chat": make_assistant_message(reasoning=text),
        "responses": make_reasoning_item(text),
        "messages": make_assistant_message(make_parts("thinking", text, key="thinking")),
    }[api]


def render_tool_result(server, content, **fields):
    result_message = build_user_message(
        [{"type": "tool_result", "tool_use_id": CALL_ID_0, "content": content, **fields}]
    )
    rendered = render_turns(server, "messages", make_call_message("messages", {}), result_message)[
        1
    ]
    return rendered.removeprefix(f"tool: ## Return of {CALL_ID_0}\n")


@pytest.mark.parametrize("api", APIS)
def test_adjacent_texts_are_separated(server, api):
    expected = "assistant: <think></think>12\n34"
    assert (
        render_turns(
            server, api, make_assistant_message("12"), make_assistant_message("34"), GREETING
        )[0]
        == expected
    )
    assert (
        render_turns(server, api, make_text_message(api, "assistant", "12", "", "34"), GREETING)[0]
        == expected
    )
    assert render_turns(server, api, make_text_message(api, "user", "12", "", "34")) == [
        "user: 12\n34"
    ]
    history = [
        make_reasoning_message(api, "12"),
        make_reasoning_message(api, "34"),
        make_call_message(api, {}),
        make_tool_result(api),
    ]
    assert "<think>12\n34</think>" in render_turns(server, api, *history)[0]


def test_text_around_unknown_part_is_preserved(server):
    message = make_assistant_message(
        [*make_parts("output_text", "A"), {"type": "chart"}, *make_parts("output_text", "B")]
    )
    assert render_turns(server, "responses", message, GREETING)[0].endswith(
        'A\n{"type": "chart"}\nB'
    )


def test_refusal_is_rendered_as_text(server):
    for api, message in (
        ("chat", make_assistant_message(refusal="No.")),
        ("chat", make_assistant_message("No.", refusal="No.")),
        ("chat", make_assistant_message(make_parts("refusal", "No.", key="refusal"))),
        ("responses", make_assistant_message(make_parts("refusal", "No.", key="refusal"))),
    ):
        assert render_turns(server, api, message, GREETING)[0] == "assistant: <think></think>No."
    assert render_turns(server, "chat", make_assistant_message("Hm.", refusal="No."), GREETING)[
        0
    ].endswith("Hm.\nNo.")


@pytest.mark.parametrize("api", APIS)
def test_reasoning_only_turn_is_preserved(server, api):
    rendered = render_turns(
        server, api, make_reasoning_message(api, "Plan."), GREETING, **PRESERVE_THINKING
    )
    assert rendered == ["assistant: <think>Plan.</think>", "user: Hi"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [(PRESERVE_THINKING, "<think>Still</think>"), ({}, "<think></think>Still")],
)
def test_flushed_reasoning_is_rendered_once(server, api, fields, expected):
    body = build_first_request(api, **fields)
    response = post_request(server, api, body, "Still", "length").body
    assert (
        post_request(server, api, build_next_request(api, body, response)).turns[1]
        == f"assistant: {expected}"
    )


@pytest.mark.parametrize("api", APIS)
def test_leading_think_tags_become_reasoning(server, api):
    def render_turn(*messages):
        return render_turns(
            server, api, *messages, make_call_message(api, {}), make_tool_result(api)
        )[0].partition("[S]")[0]

    tagged_message = make_assistant_message("<think>Plan.</think>Now.")
    assert render_turn(tagged_message) == "assistant: <think>Plan.</think>Now."
    assert (
        render_turn(make_reasoning_message(api, "Plan."), tagged_message)
        == "assistant: <think>Plan.</think>Now."
    )
    assert render_turn(make_reasoning_message(api, "Hm."), tagged_message).endswith(
        "Hm.</think><think>Plan.</think>Now."
    )


def test_legacy_function_call_is_rendered(server):
    call = make_assistant_message(function_call={"name": "weather", "arguments": '{"a": 1}'})
    assert render_turns(
        server, "chat", call, {"role": "function", "name": "weather", "content": "ok"}
    ) == [
        f'assistant: <think></think>[S][C]{CALL_ID_0}[A]{{"a": 1}}[/C][/S]',
        f"weather: ## Return of {CALL_ID_0}\nok",
    ]


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (
            {"type": "document", "title": "Log", "source": {"type": "text", "data": "A."}},
            "[Document: Log]\nA.\n[End of document]",
        ),
        (
            {
                "type": "document",
                "source": {"type": "content", "content": make_parts("text", "A", "B")},
            },
            "[Document]\nA\nB\n[End of document]",
        ),
        (
            {
                "type": "search_result",
                "title": "T",
                "source": "u",
                "content": make_parts("text", "A."),
            },
            "[Search result: T | u]\nA.\n[End of search result]",
        ),
        (
            {
                "type": "document",
                "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
            },
            f"[A PDF {PLACEHOLDER_SUFFIX}",
        ),
        (
            {"type": "document", "source": {"type": "file", "file_id": "f"}},
            f"[A file {PLACEHOLDER_SUFFIX}",
        ),
        ({"type": "tool_reference", "tool_name": "weather"}, "[Tool available: weather]"),
    ],
)
def test_unsupported_blocks_become_text(server, block, expected):
    assert render_turns(server, "messages", build_user_message([block])) == [f"user: {expected}"]
    assert (
        render_tool_result(server, [*make_parts("text", "Found:"), block]) == f"Found:\n{expected}"
    )


def test_tool_result_keeps_error_flag_and_unknown_blocks(server):
    assert render_tool_result(server, "No.", is_error=True) == "[The tool reported an error.]\nNo."
    assert render_tool_result(server, [{"type": "tab", "n": 2}]) == '{"type": "tab", "n": 2}'


def test_file_becomes_text_or_placeholder(server):
    text = "data:text/plain;base64," + base64.b64encode("é".encode()).decode()
    for name, data, expected in (
        ("a.txt", text, "[File: a.txt]\né"),
        ("a.pdf", f"data:application/pdf;base64,{PDF}", f'[A PDF "a.pdf" {PLACEHOLDER_SUFFIX}'),
    ):
        file = {"filename": name, "file_data": data}
        assert render_turns(
            server, "chat", build_user_message([{"type": "file", "file": file}])
        ) == [f"user: {expected}"]
        file_parts = [{"type": "input_file", **file}]
        assert render_turns(server, "responses", build_user_message(file_parts)) == [
            f"user: {expected}"
        ]
        result_item = {**make_tool_result("responses"), "output": file_parts}
        assert render_turns(server, "responses", make_call_item(), result_item)[1].endswith(
            expected
        )


def test_hosted_tool_becomes_call_and_result(server):
    tool_use = {
        "type": "server_tool_use",
        "id": "srv_1",
        "name": "web_search",
        "input": {"q": "tide"},
    }
    page = {"title": "Tides", "encrypted_content": "xyz"}
    search_result = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [page]}
    item = {"type": "web_search_call", "id": "ws_1", "status": "completed", "q": "tide"}
    for api, history, output in (
        (
            "messages",
            [make_assistant_message([tool_use, search_result, *make_parts("text", "Noon.")])],
            '[{"title": "Tides"}]',
        ),
        ("responses", [item, make_assistant_message("Noon.")], "completed"),
        ("responses", [{**item, "output": "High."}, make_assistant_message("Noon.")], "High."),
        (
            "responses",
            [
                {**item, "call_id": "c"},
                {"type": "web_search_call_output", "call_id": "c", "output": "High."},
                make_assistant_message("Noon."),
            ],
            "High.",
        ),
    ):
        assert render_turns(server, api, *history, GREETING) == [
            'assistant: <think></think>[S][C]functions.web_search:0[A]{"q": "tide"}[/C][/S]',
            f"tool: ## Return of functions.web_search:0\n{output}",
            *("assistant: <think></think>Noon.", "user: Hi"),
        ]


def test_agent_message_becomes_user_message(server):
    content = [*make_parts("input_text", "Task:"), {"type": "encrypted_content"}]
    content[1]["encrypted_content"] = "Count."
    item = {"type": "agent_message", "author": "a", "recipient": "b", "content": content}
    assert render_turns(server, "responses", item) == ["user: Task:\nCount."]


@pytest.mark.since("0.36.0")
def test_custom_tools_and_calls_are_rendered(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": [patch]}]
    call = {"type": "custom_tool_call", "call_id": "c", "namespace": "fs", "name": "patch"}
    output = {"type": "custom_tool_call_output", "call_id": "c", "output": make_parts("text", "ok")}
    history = [GREETING, {**call, "input": "+é\n", "id": None, "status": "completed"}, output]
    response = post_request(
        server, "responses", build_first_request("responses", tools=tools, input=history)
    )
    assert "start: PATCH" in response.prompt
    assert response.turns[1:] == [
        'assistant: <think></think>[S][C]functions.fs__patch:0[A]{"input": "+é\\n"}[/C][/S]',
        "tool: ## Return of functions.fs__patch:0\nok",
    ]


def test_tool_result_image_needs_no_detail(server):
    image = {"type": "input_image", "image_url": "data:image/png;base64,"}
    history = [GREETING, make_call_item(), {**make_tool_result("responses"), "output": [image]}]
    response = post_request(server, "responses", build_first_request("responses", input=history))
    assert "multimodal" in response.body["error"]["message"]  # the request passed validation


def test_system_message_tools_are_added(server):
    tools = [{"type": "function", "function": {"name": "late_tool"}}]
    history = [GREETING, {"role": "system", "content": "New:", "tools": tools}]
    response = post_request(server, "chat", build_first_request("chat", messages=history))
    assert "late_tool" in response.prompt
    assert response.turns == ["user: Hi", "system: New:"]
