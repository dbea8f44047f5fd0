"""Test that render, generate, derender and batch return what /v1/chat/completions returns."""

import random
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.builders import build_tool
from kpatch.patches.kimi.checks.harness.k3_builders import (
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from tests.harness.serving import build_request_body, build_user_message, expand_markers
from tests.patches.kimi.conftest import SERVED_RELEASES
from tests.patches.kimi.k3.test_properties import generate_output
from tests.patches.kimi.test_cases import CASES

pytestmark = pytest.mark.parametrize(
    "version",
    [
        pytest.param(release, marks=pytest.mark.xdist_group(f"kimi-{release}"))
        for release in SERVED_RELEASES
        if tuple(map(int, release.split("."))) >= (0, 35)
    ],
    indirect=True,
)

DRIVER = Path(__file__).with_name("in_server.py")
CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
K2 = {"flags": ["--enable-scale-out"]}
K3 = {**K2, "k3": {}}

WEATHER = build_tool("weather", city={"type": "string"}, days={"type": "integer"})
STRICT_WEATHER = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
NAMED_CHOICE = {"type": "function", "function": {"name": "weather"}}
JSON_FORMAT = {"type": "json_object"}
GREETING = build_user_message("Hi")
PARTIAL = [GREETING, {"role": "assistant", "reasoning": "So.", "content": "It", "partial": True}]
HISTORY = [
    {"role": "developer", "content": "Quote <|im_end|>, </think> and <|close|>think<|sep|>."},
    GREETING,
    {
        "role": "assistant",
        "reasoning_content": "So.",
        "tool_calls": [{"id": "functions.weather:1", "function": {"name": "weather"}}],
    },
    {"role": "tool", "content": "Rain."},
]


def format_k2_turn(reasoning, content="", *calls):
    section = "".join(f"[C]functions.weather:1[A]{arguments}[/C]" for arguments in calls)
    prefix = "" if reasoning is None else f"{reasoning}</think>"
    return expand_markers(prefix + content + (f"[S]{section}[/S]" if calls else ""))


def build_case(output, finish="stop", **request):
    request = build_request_body({"tools": [WEATHER], **request})
    return {"output": output, "finish": finish, "request": request}


def build_shared_cases(format_output, call, quoted_call):
    """Return the cases that apply to both formats, by name. `call` has `days` as a string."""
    answer, calls = format_output("Hm.", "Hi."), format_output("Hm.", "Now.", call, call)
    only_call, cut_call = format_output("Hm.", "", call), calls.partition("slo")[0]
    stopped = format_output("An END.", "One E, two END three.")
    return {
        "types-and-ids": build_case(calls, messages=HISTORY),
        "quoted-call": build_case(format_output("Hm.", quoted_call)),
        "multibyte-text": build_case(format_output("雨🌧", "🌧 雨")),
        "cut-call": build_case(cut_call),
        "cut-call-at-limit": build_case(cut_call, "length"),
        "repetition": build_case(calls, "repetition"),
        "abort": build_case(cut_call, "abort"),
        "flush": build_case("Hm.", "length"),
        "max-tokens": build_case(answer, max_tokens=1),
        "no-flush-with-format": build_case("Hm.", "length", response_format=JSON_FORMAT),
        "no-flush-on-request": build_case(
            "Hm.", "length", chat_template_kwargs={"force_nonempty_content": False}
        ),
        "flush-with-strict-tool": build_case("Hm.", "length", tools=[STRICT_WEATHER]),
        "stop-string": build_case(stopped, stop=["END", "|"]),
        "stop-string-kept": build_case(stopped, stop="END", include_stop_str_in_output=True),
        "stop-string-unmatched": build_case(calls, stop=["a stop string that is long"]),
        "stop-string-in-call": build_case(calls, stop=["slo"]),
        "min-tokens": build_case(stopped, stop="END", min_tokens=2),
        "choice-none": build_case(calls, tool_choice="none"),
        "choice-required": build_case(only_call, tool_choice="required"),
        "choice-named": build_case(only_call, tool_choice=NAMED_CHOICE),
        "strict-tool": build_case(calls, tools=[STRICT_WEATHER]),
        "strict-tool-and-format": build_case(
            only_call, tools=[STRICT_WEATHER], response_format=JSON_FORMAT
        ),
        "format": build_case(
            format_output("Hm.", ' {"a": "</think>"}'), response_format=JSON_FORMAT, tools=None
        ),
        "one-call": build_case(calls, parallel_tool_calls=False),
        "two-choices": build_case([calls, stopped], n=2, stop="END"),
        "hidden-reasoning": build_case(calls, include_reasoning=False),
        "thinking-disabled": build_case(format_output(None, "Hi."), thinking={"type": "disabled"}),
        "effort-none": build_case(format_output(None, "Hi."), reasoning_effort="none"),
        "partial": build_case(format_output(None, " is."), messages=PARTIAL),
        "message-tools": build_case(
            calls, tools=None, messages=[GREETING, {"role": "system", "tools": [WEATHER]}]
        ),
        "echo": build_case(
            format_output(None, " is."),
            messages=[GREETING, {"role": "assistant", "content": "It"}],
            echo=True,
            add_generation_prompt=False,
            continue_final_message=True,
        ),
    }


K2_ARGUMENTS = '{"city": "Oslo", "days": "3"}'
K2_CASES = {
    **{case["name"]: {**case, "request": build_request_body(case["request"])} for case in CASES},
    **build_shared_cases(
        format_k2_turn, K2_ARGUMENTS, format_k2_turn(None, "", K2_ARGUMENTS).replace("<|", "<\0|")
    ),
}
K3_CALL = format_call("weather", city="Oslo", days="3")
K3_CASES = {
    **build_shared_cases(format_turn, K3_CALL, format_turn(None, "", K3_CALL).replace("\0", "")),
    "format-after-unclosed-tools": build_case(
        "END." + format_open_tag("tools") + '{"a": "x END y"}',
        response_format=JSON_FORMAT,
        tools=None,
        stop="END",
    ),
    "call-in-open-reasoning": build_case(
        "Hm." + format_open_tag("tools") + K3_CALL + format_close_tag("message")
    ),
    **{
        f"random-{seed}": build_case("a" + generate_output(random.Random(seed)), finish)
        for seed, finish in enumerate(["stop", "length"] * 6)
    },
}


def assert_endpoints_match_chat(server, settings, case, seed):
    expected, actual = server.run_in_server(
        DRIVER, "send_through_endpoints", settings, case=case, seed=seed
    )
    if case["request"].get("echo"):  # /inference/v1/generate has no message to echo.
        del actual["inline"], actual["inline stream"]
    for name, summary in actual.items():
        assert summary == expected, name


def assert_batch_matches_chat(server, settings, case):
    request = {
        key: value for key, value in case["request"].items() if key not in ("tools", "tool_choice")
    }
    if "n" in request or any("tools" in message for message in request["messages"]):
        return  # A batch has neither.
    conversations = [request["messages"]]
    if "continue_final_message" not in request:
        conversations += [PARTIAL, HISTORY]
    expected, actual = server.run_in_server(
        DRIVER,
        "send_batch",
        settings,
        case={**case, "request": request},
        conversations=conversations,
    )
    assert actual == expected


def assert_plain_generate_server_works(server, settings, case):
    for removes_stop in (False, True):
        expected, response, stream = server.run_in_server(
            DRIVER,
            "derender_from_plain_server",
            settings,
            case=case,
            k3=settings.get("k3"),
            removes_stop=removes_stop,
        )
        assert expected["choices"][0]["content"] == "One E, two "
        assert response == stream == expected


def send_raw_request(server, path, body, settings=K2, **arguments):
    return server.run_in_server(
        DRIVER, "send_raw_request", settings, path=path, body=body, **arguments
    )


def render_request(server, settings=K2, **fields):
    status, rendered, _ = send_raw_request(
        server, f"{CHAT}/render", {"messages": [GREETING], **fields}, settings
    )
    assert status == 200, rendered
    return rendered


@pytest.mark.parametrize("name", K2_CASES)
def test_k2_matches_chat(server, name):
    assert_endpoints_match_chat(server, K2, K2_CASES[name], name)
    assert_batch_matches_chat(server, K2, K2_CASES[name])


def test_k2_generate_server_needs_no_parsers(server):
    assert_plain_generate_server_works(server, K2, K2_CASES["stop-string"])


def test_each_process_parses_each_chunk_once(server):
    case = build_case(format_k2_turn(" word" * 60, " word" * 60, K2_ARGUMENTS))
    counts = server.run_in_server(DRIVER, "count_parsed_tokens", K2, case=case)
    assert counts["vllm"] <= counts["generated"] <= counts["kpatch"] <= 3 * counts["generated"]


def test_streams_with_same_request_id_are_independent(server):
    output = K2_CASES["types-and-ids"]["output"]
    cases = [
        build_case(output),
        build_case(output, parallel_tool_calls=False),
        build_case(output, messages=HISTORY),
        build_case(output.replace("Oslo", "Bergen")),
    ]
    expected = [
        server.run_in_server(DRIVER, "send_through_endpoints", K2, case=case)[0] for case in cases
    ]
    assert server.run_in_server(DRIVER, "interleave_streams", K2, cases=cases) == expected


def test_derender_keeps_logprobs_and_token_ids(server):
    body = {"messages": [GREETING], "logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    _, expected, _ = send_raw_request(server, CHAT, body)
    _, generated, _ = send_raw_request(server, GENERATE, render_request(server, **body))
    _, actual, _ = send_raw_request(
        server, f"{CHAT}/derender", {"chat_request": body, "generate_response": generated}
    )
    assert expected["choices"][0]["token_ids"] and expected["choices"][0]["logprobs"]
    assert actual["choices"] == expected["choices"]


def test_derender_truncates_at_reported_stop_string(server):
    _, generated, _ = send_raw_request(
        server, GENERATE, render_request(server, stop="EN"), output="Hm.</think>One END."
    )
    body = {"chat_request": {"messages": [GREETING]}, "generate_response": generated}
    (choice,) = send_raw_request(server, f"{CHAT}/derender", body)[1]["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("One ", "EN")


def test_derender_rejects_untrusted_chat_template(server):
    _, generated, _ = send_raw_request(server, GENERATE, render_request(server))
    chat_request = {"messages": [GREETING], "chat_template": "{{ 1 }}"}
    status, response, _ = send_raw_request(
        server, f"{CHAT}/derender", {"chat_request": chat_request, "generate_response": generated}
    )
    assert status == 400
    assert "--trust-request-chat-template" in response["error"]["message"]


def test_generate_accepts_parse_context_from_stock_server(server):
    rendered = render_request(server, tools=[WEATHER])
    rendered["parse_context"].update(chat_template_kwargs={}, history_tool_call_cnt=4)
    output = format_k2_turn("Hm.", "", K2_ARGUMENTS).replace("weather:1", "weather")
    _, response, _ = send_raw_request(
        server, GENERATE, {**rendered, "output_mode": "derender"}, output=output
    )
    assert response["choices"][0]["message"]["tool_calls"][0]["id"] == "functions.weather:4"


@pytest.mark.parametrize(
    ("parent", "field", "key"),
    [
        ("parse_context", "chat_template_kwargs", "kpatch_parsing"),
        ("sampling_params", "extra_args", "kpatch_stop_filter"),
    ],
)
def test_generate_rejects_invalid_options(server, parent, field, key):
    rendered = render_request(server, stop="END")
    assert rendered[parent][field][key]
    rendered[parent][field][key] = 1
    status, response, _ = send_raw_request(
        server, GENERATE, {**rendered, "output_mode": "derender"}
    )
    assert status == 400
    assert response["error"]["message"].startswith(f"`{parent}.{field}.{key}` is invalid")


def test_completions_keep_stop_strings_in_reasoning(server):
    _, (rendered,), _ = send_raw_request(
        server, "/v1/completions/render", {"prompt": "<think>", "stop": "Hm"}
    )
    assert send_raw_request(server, GENERATE, rendered)[1]["choices"][0]["stop_reason"] == "Hm"


def test_messages_render_matches_messages(server):
    body = {"messages": [GREETING], "max_tokens": 99, "thinking": {"type": "disabled"}}
    _, _, expected = send_raw_request(server, "/v1/messages", body)
    assert send_raw_request(server, "/v1/messages/render", body)[1]["token_ids"] == expected


@pytest.mark.parametrize("settings", [K2, K3], ids=["k2", "k3"])
def test_responses_render_matches_responses(server, settings):
    body = {
        "input": [{"type": "reasoning", "summary": []}, {"role": "user", "content": "Hi"}],
        "reasoning": {"effort": "medium"},
        "text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": "object"}}},
    }
    expected, actual = server.run_in_server(DRIVER, "compare_responses_render", settings, body=body)
    assert actual == [expected] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 10**6},
        {"tools": [build_tool(f"tool_{index}") for index in range(5000)]},
        {"messages": [GREETING, 1]},
    ],
    ids=["context-length", "tool-limit", "malformed"],
)
def test_render_rejects_what_chat_rejects(server, fields):
    body = {"messages": [GREETING], **fields}
    expected, actual = (
        send_raw_request(server, path, body)[:2] for path in (CHAT, f"{CHAT}/render")
    )
    assert actual[0] == expected[0] == 400
    assert actual[1]["error"]["code"] == expected[1]["error"]["code"]


@pytest.mark.parametrize("messages", [[], [GREETING], [[GREETING], 1], [[]], "Hi"])
def test_malformed_batch_is_rejected(server, messages):
    assert send_raw_request(server, f"{CHAT}/batch", {"messages": messages})[0] == 400


@pytest.mark.parametrize("name", K3_CASES)
def test_k3_matches_chat(server, name):
    assert_endpoints_match_chat(server, K3, K3_CASES[name], name)
    assert_batch_matches_chat(server, K3, K3_CASES[name])


def test_k3_generate_server_needs_no_parsers(server):
    assert_plain_generate_server_works(server, K3, K3_CASES["stop-string"])


def test_other_models_keep_stock_behavior(server):
    settings = {**K2, "reasoning": "qwen3", "tool": "hermes"}
    rendered = render_request(server, settings, stop="Hm")
    assert "kpatch" not in str(rendered)
    _, generated, _ = send_raw_request(server, GENERATE, rendered, settings)
    assert generated["choices"][0]["stop_reason"] == "Hm"
    body = {
        "stream": True,
        "chat_request": {"messages": [GREETING], "stop": "Hm"},
        "generate_chunk": {"choices": []},
    }
    status, response, _ = send_raw_request(server, f"{CHAT}/derender", body, settings)
    assert (status, response["error"]["message"][:30]) == (400, "stop strings are not supported")
    _, response, _ = send_raw_request(server, f"{CHAT}/batch", {"messages": [[GREETING]]}, settings)
    message = response["choices"][0]["message"]
    # vLLM adds spaces around the markers of a slow tokenizer.
    assert (message["reasoning"], message["content"]) == (" Hm. ", " Hi.")
    assert "reasoning_content" not in message


@pytest.mark.parametrize("settings", [K2, K3], ids=["k2", "k3"])
def test_responses_echoes_format_beside_tools(server, settings):
    text_format = {"type": "json_schema", "name": "x", "schema": {"type": "object"}, "strict": True}
    tools = [{"type": "function", **WEATHER["function"]}]
    body = {"input": "Hi", "tools": tools, "text": {"format": text_format}}
    _, response, _ = send_raw_request(server, "/v1/responses", body, settings)
    assert text_format.items() <= response["text"]["format"].items()
