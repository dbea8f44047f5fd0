"""Test K3 responses, requests and round trips through vLLM's real handlers."""

import json
import random

import pytest

from kpatch.patches.kimi.checks.harness import asgi_client
from kpatch.patches.kimi.checks.harness.builders import (
    ALL_TOKENS,
    APIS,
    build_normalized_response,
    build_tool,
    build_user_message,
)
from kpatch.patches.kimi.checks.harness.k3_builders import (
    CONTROL_TOKENS,
    EOS,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from tests.patches.kimi.conftest import SERVED_RELEASES
from tests.patches.kimi.conversations import agent
from tests.support import get_warm_python, run_kpatch

from .conftest import DEFAULT_OUTPUT, DRIVER
from .test_properties import generate_arguments, generate_output, generate_text

pytestmark = pytest.mark.parametrize(
    "version",
    [
        pytest.param(release, marks=pytest.mark.xdist_group(f"kimi-{release}"))
        for release in SERVED_RELEASES
        if tuple(map(int, release.split("."))) >= (0, 27)
    ],
    indirect=True,
)

K3_SETTINGS = {"k3": {}}
THINK_START, RESPONSE_START = format_open_tag("think"), format_open_tag("response")
CLOCK = build_tool("clock", utc={"type": "boolean"})


def get_parsed_response(k3_server, api, output, finish="stop", **fields):
    """Return the reasoning, content, tool calls and finish reason for `output`.

    Assert that they are the same for streaming and non-streaming requests.
    """
    results = []
    for step in (None, 1, 4):
        response = k3_server.post_request(
            api, agent.build_first_request(api, **fields), output, finish, step
        )
        assert response.status == 200, response.body
        parsed = asgi_client.normalize_response(api, response.body)
        calls = [(tool_call["name"], tool_call["arguments"]) for tool_call in parsed["tool_calls"]]
        calls = [
            (name, json.dumps(value) if isinstance(value, dict) else value) for name, value in calls
        ]
        results.append((parsed["reasoning"], parsed["content"], calls, parsed["finish_reason"]))
    assert results == [results[0]] * 3
    return results[0]


def render_message(role, content):
    return format_open_tag("message", role=role) + content + format_close_tag("message") + EOS


def test_messages_incomplete_json_call_ends_turn(k3_server):
    arguments = (
        format_open_tag("json", type="object")
        + '{"utc": true, "zone": "Os'
        + format_close_tag("json")
    )
    output = format_turn(
        "Hm.",
        "",
        format_open_tag("call", tool="clock", index=1) + arguments + format_close_tag("call"),
    )
    for step in (None, 4):
        response = k3_server.post_request(
            "messages", agent.build_first_request("messages"), output, step=step
        )
        assert response.body["content"][-1]["type"] == "tool_use"
        assert response.body["stop_reason"] == "end_turn"


@pytest.mark.parametrize("api", APIS)
def test_tags_are_matched_by_token_id(k3_server, api):
    quoted = format_turn("a", "b", format_call("weather")).replace("\0", "")
    actual = get_parsed_response(
        k3_server, api, format_turn(quoted, quoted, format_call("weather", text=quoted))
    )
    assert actual == (quoted, quoted, [("weather", json.dumps({"text": quoted}))], "tool_calls")


@pytest.mark.parametrize("api", APIS)
def test_truncated_reasoning_is_flushed(k3_server, api):
    assert get_parsed_response(k3_server, api, "Hm.", "length") == ("Hm.", "Hm.", [], "length")


def test_truncated_value_finishes_with_stop(k3_server):
    output = format_turn("Hm.", "", format_call("weather", city="Oslo")).partition("slo")[0]
    assert get_parsed_response(k3_server, "chat", output) == (
        "Hm.",
        None,
        [("weather", '{"city": "O')],
        "stop",
    )


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_reasoning_tokens_are_counted(k3_server, api):
    usage = k3_server.post_request(api, agent.build_first_request(api)).body["usage"]
    details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
    assert details["reasoning_tokens"] == len(
        k3_server.server.call_worker("encode_text", settings=k3_server.settings, text="Hm.")
    )


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"thinking": {"type": "disabled"}}),
        ("chat", {"reasoning_effort": "none"}),
        ("responses", {"reasoning": {"effort": "none"}}),
        ("messages", {"thinking": {"type": "disabled"}}),
    ],
)
def test_request_fields_disable_thinking(k3_server, api, fields):
    assert k3_server.post_request(api, agent.build_first_request(api, **fields)).prompt.endswith(
        RESPONSE_START
    )
    assert get_parsed_response(k3_server, api, format_turn(None, "Hi."), **fields) == (
        None,
        "Hi.",
        [],
        "stop",
    )


def test_thinking_effort_overrides_reasoning_effort(k3_server):
    body = {"messages": [agent.GREETING], "thinking": {"effort": "low"}, "reasoning_effort": "high"}
    assert "thinking_effort=low" in k3_server.post_request("chat", body).prompt


@pytest.mark.parametrize("api", APIS)
def test_developer_message_becomes_system_message(k3_server, api):
    messages = [agent.GREETING, {"role": "developer", "content": "Be brief."}, agent.GREETING]
    body = agent.build_first_request(
        api, **{"input" if api == "responses" else "messages": messages}
    )
    assert (
        render_message("system", "Be brief.") + render_message("user", "Hi")
        in k3_server.post_request(api, body).prompt
    )


@pytest.mark.parametrize("fields", [{}, {"tools": agent.TOOLS}, {"tool_choice": "required"}])
def test_system_message_tools_keep_position_and_are_callable(k3_server, fields):
    tools_message = {"role": "system", "content": "New.", "tools": [CLOCK]}
    body = {"messages": [agent.GREETING, tools_message], **fields}
    response = k3_server.post_request(
        "chat", body, format_turn("Hm.", "", format_call("clock", utc="true"))
    )
    before, _, after = response.prompt.partition(render_message("system", "New."))
    assert ("clock" in before, "weather" in before) == (False, "tools" in fields)
    assert after.startswith(format_open_tag("message", role="system", type="tool-declare"))
    assert after.count('"clock"') == 1
    (tool_call,) = asgi_client.normalize_response("chat", response.body)["tool_calls"]
    assert (tool_call["name"], tool_call["arguments"]) == ("clock", '{"utc": true}')


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant"])
def test_message_tools_are_rendered_and_parsed(k3_server, role):
    tools_message = {
        "role": role,
        "content": "New.",
        "tools": [*agent.TOOLS, CLOCK, {"function": {}}],
    }
    body = agent.build_first_request(
        "chat", messages=[agent.GREETING, tools_message, agent.GREETING]
    )
    response = k3_server.post_request(
        "chat", body, format_turn("Hm.", "", format_call("clock", utc="true"))
    )
    assert response.status == 200, response.body
    assert response.prompt.count('"clock"') == response.prompt.count("New.") == 1
    (tool_call,) = asgi_client.normalize_response("chat", response.body)["tool_calls"]
    assert (tool_call["name"], tool_call["arguments"]) == ("clock", '{"utc": true}')


@pytest.mark.parametrize(
    ("thinking", "expected_suffix"),
    [
        (True, THINK_START + "So." + format_close_tag("think") + RESPONSE_START),
        (False, RESPONSE_START),
    ],
)
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_final_assistant_message_is_continued(k3_server, api, thinking, expected_suffix):
    blocks = [{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "It is"}]
    partial_message = {
        "role": "assistant",
        "content": blocks,
        **({"partial": True} if api == "chat" else {}),
    }
    fields = {} if thinking else {"thinking": {"type": "disabled"}}
    body = agent.build_first_request(api, messages=[agent.GREETING, partial_message], **fields)
    response = k3_server.post_request(api, body, format_turn(None, " cold."))
    assert response.prompt.endswith(
        format_open_tag("message", role="assistant") + expected_suffix + "It is"
    )
    assert asgi_client.normalize_response(api, response.body)["content"] == " cold."


def test_stop_strings_match_only_after_reasoning(k3_server):
    stop = ["END", "response", "|", '"']
    output = format_turn("END.", "One", format_call("weather", city="a END b"))
    actual = get_parsed_response(k3_server, "chat", output, stop=stop)
    assert actual == ("END.", "One", [("weather", '{"city": "a ')], "stop")
    actual = get_parsed_response(k3_server, "chat", format_turn("Hm.", "One END two"), stop=stop)
    assert actual == ("Hm.", "One ", [], "stop")


def test_flushed_reasoning_is_rendered_once(k3_server):
    body = agent.build_first_request("chat")
    body = agent.build_next_request(
        "chat", body, k3_server.post_request("chat", body, "Hm.", "length").body
    )
    assert THINK_START + format_turn("Hm.") in k3_server.post_request("chat", body).prompt


@pytest.mark.parametrize("api", APIS)
def test_valid_turn_extends_previous_prompt(k3_server, api):
    for seed in range(6):
        rng, body, expected_prefix = random.Random(seed), agent.build_first_request(api), ""
        for _ in range(4):
            names = rng.choices(["weather", "fs.read-file"], k=rng.randrange(4))
            calls = [
                format_call(name, n, **generate_arguments(rng)) for n, name in enumerate(names, 1)
            ]
            reasoning, content = (rng.choice(["", "a" + generate_text(rng)]) for _ in range(2))
            output = format_turn(reasoning, content if calls else content + ".", *calls)
            response = k3_server.post_request(
                api, body, output, step=rng.choice([None, 3, ALL_TOKENS])
            )
            assert response.status == 200, (seed, response.body)
            assert response.prompt[: len(expected_prefix)] == expected_prefix, seed
            expected_prefix = response.prompt + output.replace("\0", "") + EOS
            body = agent.build_next_request(api, body, response.body)


@pytest.mark.parametrize("api", APIS)
def test_any_response_is_accepted_as_history(k3_server, api):
    for seed in range(10):
        rng, body = random.Random(seed), agent.build_first_request(api)
        for _ in range(4):
            valid_turn = format_turn(
                generate_text(rng),
                generate_text(rng),
                format_call("weather", **generate_arguments(rng)),
            )
            output = rng.choice(
                ["a" + generate_output(rng), valid_turn[: rng.randint(1, len(valid_turn))]]
            )
            finish, step = rng.choice(["stop", "length"]), rng.choice([None, 3, ALL_TOKENS])
            response = k3_server.post_request(api, body, output, finish, step)
            assert response.status == 200, (seed, output, response.body)
            body = agent.build_next_request(api, body, response.body)


def test_prompt_cache_is_isolated_by_salt(k3_server):
    first_turn = [build_user_message("文 <|open|> word" * 500)]
    histories = [
        first_turn,
        [*first_turn, {"role": "assistant", "content": "a"}, build_user_message("b")],
    ]
    bodies = [{"messages": messages, "cache_salt": "one"} for messages in histories]
    bodies.append({**bodies[0], "cache_salt": "two"})
    uncached, next_turn, other_salt = k3_server.run_function("measure_encoding", bodies=bodies)
    assert uncached[1] and next_turn[1] and other_salt[1]
    assert next_turn[0] < 100 < 7500 < min(uncached[0], other_salt[0])


def test_missing_control_token_falls_back_to_vllm(server):
    actual = server.run_in_server(
        DRIVER, "start_with_control_tokens", K3_SETTINGS, controls=CONTROL_TOKENS[:-1]
    )
    assert not actual["uses_kpatch_parser"]
    assert "it has no token <|sep|>" in actual["warnings"][0]
    assert "it has no token <|sep|>" in actual["inactive"]["kimi-parsers"]


@pytest.mark.parametrize("missing_parser", ["reasoning", "tool"])
def test_single_parser_leaks_no_tags(server, missing_parser):
    settings = {**K3_SETTINGS, missing_parser: None}
    for step in (None, 1, 4):
        response = agent.post_request(
            server,
            "chat",
            {"messages": [agent.GREETING]},
            DEFAULT_OUTPUT,
            step=step,
            settings=settings,
        )
        actual = asgi_client.normalize_response("chat", response.body)
        assert actual == build_normalized_response("Hm.", "Hi.", [], "stop")


def test_python_frontend_is_selected(server):
    if server.version >= (0, 36):
        assert server.call_worker("choose_frontend", tool_call_parser="kimi_k3")[0] == "python"


@pytest.mark.long
def test_replay_supports_k3(server, tmp_path):
    output = (
        "Hm."
        + format_open_tag("tools")
        + format_call("weather", city="Oslo")
        + format_close_tag("message")
    )
    input_path = tmp_path / "replies.jsonl"
    input_path.write_text(
        json.dumps({"output": output, "tools": ["weather"], "start": "reasoning"})
    )
    python = get_warm_python(".".join(map(str, server.version)))
    process = run_kpatch("replay", input_path, "--path", server.root, "--python", python, "--json")
    assert process.returncode == 0, process.stderr
    (actual,) = json.loads(process.stdout)["replies"]
    assert (actual["stock"]["tool_calls"], actual["repairs"]) == ([], ["missing-marker"])
    assert actual["patched"]["tool_calls"][0]["arguments"] == '{"city": "Oslo"}'
