"""Check Kimi responses through vLLM's real handlers, in all three APIs, streaming or not."""

from . import k3
from .harness.api_conversion import to_messages_request
from .harness.builders import (
    APIS,
    Json,
    build_expected_response,
    build_tool,
    build_user_message,
    expand_markers,
)
from .harness.scripted import ScriptedServer, open_scripted_server

TOOLS = [
    build_tool("fs.read", path={"type": "string"}),
    build_tool("clock", utc={"type": "boolean"}),
]
CASES = (
    (
        "Add them.</think>It is 4, as 3 <",
        "stop",
        build_expected_response("Add them.", "It is 4, as 3 <"),
    ),
    (
        'Look.</think>Wait.[S][C]functions.fs.read:0[A] {"path": "a"} [/C]'
        "[C]functions.clock:1[A][/C][/S]",
        "stop",
        build_expected_response(
            "Look.",
            "Wait.",
            [("functions.fs.read:0", '{"path": "a"}'), ("functions.clock:1", "{}")],
        ),
    ),
    (
        'Go.[C]1c9f[A]{"path": "[/C] 文"}[/C]</think>',
        "stop",
        build_expected_response(
            "Go.", None, [("functions.fs.read:0", '{"path": "<|tool_call_end|> 文"}')]
        ),
    ),
    (
        'Go.[S]fs.erase:0[A]{"path": "a"}[/C][/S]',
        "stop",
        build_expected_response("Go.", None, [("functions.fs.erase:0", '{"path": "a"}')]),
    ),
    (
        "Go.</think>[S][C]functions.clock:0[A]{}[/C][C]functions.fs",
        "length",
        build_expected_response("Go.", None, [("functions.clock:0", "{}")], "length"),
    ),
    (
        "<\0/think>.</think><\0|tool_call_begin|><think>"
        '[C]functions.clock:0[A]{"utc": "true"}[/C][C]functions.clock:0[A][/C]',
        "stop",
        build_expected_response(
            "</think>.",
            "<|tool_call_begin|><think>",
            [("functions.clock:0", '{"utc": true}'), ("functions.clock:1", "{}")],
        ),
    ),
)


def check() -> str:
    with open_scripted_server() as server:
        for output, finish_reason, expected in CASES:
            server.assert_response(output, expected, finish_reason, tools=TOOLS)
        _check_options(server)
        _check_endings(server)
        _check_events(server)
    summary = f"{len(CASES)} responses through vLLM's handlers for {len(APIS)} APIs"
    return f"{summary}, streaming and non-streaming{k3.check_responses()}"


def _check_options(server: ScriptedServer) -> None:
    """Check the request options and response fields that `CASES` does not cover."""
    output, _, expected = CASES[1]
    server.assert_response(
        output,
        build_expected_response("Look.", "Wait."),
        steps=(None, 5),
        tools=TOOLS,
        tool_choice="none",
    )
    first_call_only = {**expected, "tool_calls": expected["tool_calls"][:1]}
    server.assert_response(
        output, first_call_only, apis=APIS[:2], tools=TOOLS, parallel_tool_calls=False
    )
    server.assert_response(
        "A Too.</think>One. Two.",
        build_expected_response("A Too.", "One."),
        steps=(None, 5),
        stop=[".X", "o.", " T"],
    )
    truncated = server.send_request(
        "messages", 'Hm.[C]functions.fs.read:0[A]{"path": "a", "n', "length", tools=TOOLS
    )
    if (actual := truncated.normalized["tool_calls"][0]["arguments"]) != {"path": "a"}:
        raise AssertionError(
            f"/v1/messages: expected truncated arguments to give {{'path': 'a'}}, got {actual}"
        )
    started_call = build_expected_response("Hm.", None, [("functions.clock:0", "")], "length")
    server.assert_response(
        "Hm.[C]functions.clock:0[A]", started_call, "length", APIS[:2], tools=TOOLS
    )
    without_reasoning = build_expected_response(None, "Yes.")
    server.assert_response(
        "Hm.</think>Yes.", without_reasoning, apis=["chat"], include_reasoning=False, logprobs=True
    )
    with_logprobs: Json = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    server.assert_response(
        "Hm.</think>Yes.",
        build_expected_response("Hm.", "Yes."),
        apis=["responses"],
        **with_logprobs,
    )


def _check_endings(server: ScriptedServer) -> None:
    """Check responses that a stop string or `disable_parallel_tool_use` ends early."""
    output, stop = CASES[1][0], [expand_markers("[/C]")]
    for step in (None, 5):
        bodies = [
            server.send_request(api, output, step=step, tools=TOOLS, stop=stop).body for api in APIS
        ]
        chat, responses, messages = bodies
        actual = (chat["choices"][0]["finish_reason"], messages["stop_reason"])
        _assert_equal("a stop string inside a call", actual, ("stop", "stop_sequence"))
        if not step:
            _assert_equal(
                "a stop string inside a call", responses["output"][-1]["status"], "incomplete"
            )
    body = to_messages_request({"messages": [build_user_message("Hi")], "tools": TOOLS})
    body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
    calls = server.post_body("messages", body, output).normalized["tool_calls"]
    _assert_equal("the number of tool calls with disable_parallel_tool_use", len(calls), 1)


def _check_events(server: ScriptedServer) -> None:
    """Check the stream events and response fields that the official clients require."""
    event_types = [
        event["type"] for event in server.send_request("responses", "Hm.", "length", 5).events
    ]
    actual = (event_types[3], event_types[-1])
    _assert_equal(
        "the events of a truncated /v1/responses stream",
        actual,
        ("response.content_part.added", "response.incomplete"),
    )
    start, block, *_ = server.send_request("messages", "Hm.", step=5).events
    actual = (start["message"].get("role"), "signature" in block["content_block"])
    _assert_equal("the start of a /v1/messages stream", actual, ("assistant", True))
    events = server.send_request("responses", "Hm.", "abort", 5).events
    _assert_equal("the last event of an aborted stream", events[-1]["type"], "response.failed")
    _assert_equal(
        "the error field of a non-streaming response",
        server.send_request("responses", "Hm.").body.get("error", 0),
        None,
    )
    message = server.send_request("chat", "Hm.").body["choices"][0]["message"]
    _assert_equal("reasoning_content", message.get("reasoning_content"), "Hm.")


def _assert_equal(subject: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"{subject}: expected {expected}, got {actual}")
