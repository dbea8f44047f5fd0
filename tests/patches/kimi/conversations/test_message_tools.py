"""Test tools that are declared in a chat message, on K2."""

import pytest

from kpatch.patches.kimi.checks.harness.asgi_client import normalize_response
from kpatch.patches.kimi.checks.harness.builders import build_tool

from .agent import GREETING, TOOLS, build_first_request, post_request
from .test_history import make_call_message, make_tool_result

CLOCK = build_tool("clock", utc={"type": "boolean"})
CLOCK_CALL = 'Hm.</think>[S][C]functions.clock:9[A]{"utc": "true"}[/C][/S]'


def assert_clock_is_callable(server, body, definition_count=1):
    for step in (None, 3):
        response = post_request(server, "chat", body, CLOCK_CALL, step=step)
        assert response.status == 200, response.body
        assert response.prompt.count('"clock"') == definition_count
        (call,) = normalize_response("chat", response.body)["tool_calls"]
        assert (call["name"], call["arguments"]) == ("clock", '{"utc": true}')
    return response


@pytest.mark.parametrize("request_fields", [{}, {"tools": TOOLS}, {"tools": [CLOCK]}])
@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant"])
def test_message_tools_are_rendered_once(server, role, request_fields):
    tools_message = {"role": role, "content": "New.", "tools": [CLOCK, CLOCK]}
    body = {"messages": [tools_message, GREETING, tools_message, GREETING], **request_fields}
    assert assert_clock_is_callable(server, body).prompt.count("New.") == 2


def test_tool_turn_without_text_is_preserved(server):
    turn = [make_call_message("chat", "{}"), {**make_tool_result("chat"), "content": ""}]
    response = assert_clock_is_callable(
        server, {"messages": [GREETING, *({**message, "tools": [CLOCK]} for message in turn)]}
    )
    assert response.turns == post_request(server, "chat", {"messages": [GREETING, *turn]}).turns


def test_last_tool_definition_is_used(server):
    messages = [{"role": "developer", "content": "", "tools": [CLOCK]}, GREETING]
    body = {"messages": messages, "tools": [build_tool("clock", utc={"type": "string"})]}
    assert assert_clock_is_callable(server, body, definition_count=2).turns == ["user: Hi"]


@pytest.mark.parametrize(
    "tools",
    [
        CLOCK,
        [{"type": "function", **CLOCK["function"]}],
        [{"name": "clock", "input_schema": CLOCK["function"]["parameters"]}],
        [{"function": {**CLOCK["function"], "description": 7}}],
        [7, {"type": "web_search"}, {"function": {"name": 7}}, CLOCK],
    ],
)
def test_other_tool_formats_are_rendered(server, tools):
    assert_clock_is_callable(server, {"messages": [{**GREETING, "tools": tools}]})


@pytest.mark.parametrize("tools", ["clock", 7, [{}], [], None])
def test_unnamed_tools_are_ignored(server, tools):
    body = build_first_request("chat", messages=[{**GREETING, "tools": tools}])
    assert (
        post_request(server, "chat", body).prompt
        == post_request(server, "chat", build_first_request("chat")).prompt
    )


def test_tools_are_rendered_without_tool_parser(server):
    body = {"messages": [{**GREETING, "tools": [CLOCK]}]}
    response = post_request(server, "chat", body, settings={"tool": None})
    assert response.status == 200, response.body
    assert '"clock"' in response.prompt
