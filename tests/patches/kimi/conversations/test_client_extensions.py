"""Test the non-standard request fields of Moonshot's clients, Codex and Claude Code."""

from pathlib import Path

import pytest

from kpatch.patches.kimi.checks import harness
from kpatch.patches.kimi.checks.harness.asgi_client import normalize_response
from tests.harness.serving import APIS, build_expected_response, build_user_message

from .agent import GREETING, build_first_request, post_request
from .test_history import (
    make_assistant_message,
    make_call_message,
    make_parts,
    make_tool_calls,
    render_turns,
)

PREVIOUS_TURN = {
    "chat": make_assistant_message("Yes.", reasoning_content="Plan."),
    "messages": make_assistant_message(
        [*make_parts("thinking", "Plan.", key="thinking"), *make_parts("text", "Yes.")]
    ),
}
SMALL_CONTEXT = {"flags": ["--max-model-len", "200"]}


def make_clear_thinking_fields(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


@pytest.mark.parametrize(
    ("api", "fields", "expected_reasoning"),
    [
        ("chat", {"thinking": {"type": "enabled", "keep": "all"}}, "Plan."),
        ("chat", {"thinking": {"keep": "all"}}, "Plan."),
        ("chat", {"thinking": {"type": "enabled", "keep": None}}, ""),
        (
            "chat",
            {"thinking": {"keep": "all"}, "chat_template_kwargs": {"preserve_thinking": False}},
            "",
        ),
        ("messages", make_clear_thinking_fields("all"), "Plan."),
        ("messages", make_clear_thinking_fields({"type": "all"}), "Plan."),
        ("messages", make_clear_thinking_fields({"type": "thinking_turns", "value": 1}), ""),
    ],
)
def test_request_preserves_reasoning(server, api, fields, expected_reasoning):
    assert (
        render_turns(server, api, PREVIOUS_TURN[api], GREETING, **fields)[0]
        == f"assistant: <think>{expected_reasoning}</think>Yes."
    )


def test_k2_7_template_always_preserves_reasoning(server):
    base_template = Path(harness.__file__).with_name("template.jinja").read_text()
    template = "{%- set thinking, preserve_thinking = true, true -%}" + base_template
    history = [
        GREETING,
        PREVIOUS_TURN["chat"],
        GREETING,
        make_assistant_message("Cut", reasoning="Cut"),
        GREETING,
    ]
    body = build_first_request(
        "chat", messages=history, chat_template=template, thinking={"type": "disabled"}
    )
    response = post_request(
        server, "chat", body, settings={"flags": ["--trust-request-chat-template"]}
    )
    assert response.turns[1::2] == [
        *("assistant: <think>Plan.</think>Yes.", "assistant: <think>Cut</think>")
    ]
    assert normalize_response("chat", response.body) == build_expected_response("Hm.", "Fine.")


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize(
    ("api", "last_message"),
    [
        ("chat", make_assistant_message("One, ", partial=True)),
        ("messages", make_assistant_message("One, ")),
        ("messages", make_assistant_message(make_parts("text", "One, "))),
    ],
)
def test_final_assistant_message_is_continued(server, api, last_message, step):
    response = post_request(
        server, api, build_first_request(api, messages=[GREETING, last_message]), "two", step=step
    )
    assert response.prompt.endswith("assistant<|im_middle|><think></think>One, ")
    assert normalize_response(api, response.body) == build_expected_response(None, "two")


def test_partial_message_with_only_name(server):
    body = build_first_request(
        "chat", messages=[GREETING, make_assistant_message("", name="Ann", partial=True)]
    )
    assert post_request(server, "chat", body).prompt.endswith("Ann<|im_middle|><think></think>")


def test_other_final_messages_are_closed(server):
    for api, last_message in (
        ("chat", make_assistant_message("One.")),
        ("messages", make_call_message("messages", {})),
    ):
        prompt = post_request(
            server, api, build_first_request(api, messages=[GREETING, last_message])
        ).prompt
        assert prompt.endswith("<|im_end|><|im_assistant|>assistant<|im_middle|><think>")


def test_anthropic_call_id_is_restored(server):
    tool_use = {"type": "tool_use", "id": "functions_fs_read-file_7", "name": "fs.read-file"}
    result_message = build_user_message(
        [{"type": "tool_result", "tool_use_id": tool_use["id"], "content": "ok"}]
    )
    for turn in render_turns(
        server, "messages", make_assistant_message([tool_use]), result_message
    ):
        assert "functions.fs.read-file:7" in turn


@pytest.mark.parametrize("api", APIS)
def test_context_overflow_error_format(server, api):
    def post_words(word_count, step=None):
        history = {
            "input" if api == "responses" else "messages": [
                build_user_message(" word" * word_count)
            ]
        }
        body = {**history, "max_tokens": 1} if api == "messages" else history
        return post_request(server, api, body, "", "length", step, settings=SMALL_CONTEXT)

    usage = post_words(1).body["usage"]
    overflow_count = 201 - usage.get("input_tokens", usage.get("prompt_tokens"))
    assert post_words(overflow_count - 1).status == 200
    for word_count in (overflow_count, overflow_count + 1, 50_000):
        for step in (None, 1):
            response = post_words(word_count, step)
            error = response.body["error"]
            code = error["details"]["error_code"] if api == "messages" else error["code"]
            assert (response.status, code) == (400, "context_length_exceeded")
            assert error["message"].startswith("prompt is too long")


@pytest.mark.parametrize("strict", ["false", 0, "yes"])
def test_strict_is_coerced_to_boolean(server, strict):
    json_schema = {"name": "n", "schema": {"type": "object"}, "strict": strict}
    tool = {"name": "f", "parameters": {"type": "object"}, "strict": strict}
    for api, fields in (
        ("chat", {"response_format": {"type": "json_schema", "json_schema": json_schema}}),
        ("chat", {"tools": [{"type": "function", "function": tool}]}),
        ("responses", {"text": {"format": {"type": "json_schema", **json_schema}}}),
        ("responses", {"tools": [{"type": "function", **tool}]}),
        ("messages", {"tools": [{"name": "f", "strict": strict, "input_schema": {}}]}),
    ):
        response = post_request(server, api, build_first_request(api, **fields))
        assert response.status == 200, (fields, response.body)


def test_results_without_id_match_calls_in_order(server):
    call_ids = [f"functions.weather:{index}" for index in range(3)]
    function = {"name": "weather", "arguments": "{}"}
    turn = make_assistant_message(
        tool_calls=[{"id": call_id, "function": function} for call_id in call_ids]
    )
    results = [
        {"role": "tool", "content": "b"},
        {"role": "tool", "content": "a", "tool_call_id": call_ids[0]},
        {"role": "tool", "content": "c", "tool_call_id": None},
    ]
    assert sorted(render_turns(server, "chat", turn, *results)[1:]) == [
        f"tool: ## Return of {call_id}\n{text}"
        for call_id, text in zip(call_ids, "abc", strict=True)
    ]
    assert render_turns(server, "chat", results[0]) == ["tool: ## Return of \nb"]


def test_inapplicable_partial_flag_is_ignored(server):
    for last_message in (GREETING, make_assistant_message(tool_calls=make_tool_calls())):
        assert render_turns(server, "chat", {**last_message, "partial": True}) == render_turns(
            server, "chat", last_message
        )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([build_user_message(["Hi"])], "user: Hi"),
        (
            [GREETING, make_assistant_message("Yes.", function_call={})],
            "assistant: <think></think>Yes.",
        ),
        ([GREETING, {"role": "function", "name": "f", "content": None}], "f: ## Return of f\n"),
        ([make_assistant_message("")], "assistant: <think></think>"),
        ([make_assistant_message("", reasoning="Plan.")], "assistant: <think></think>"),
    ],
)
def test_renders_unusual_messages_that_stock_accepts(server, messages, expected):
    assert post_request(server, "chat", {"messages": messages}).turns[-1] == expected


def test_rejects_invalid_max_tokens(server):
    response = post_request(server, "chat", build_first_request("chat", max_tokens=0))
    assert response.status == 400
    assert "max_tokens" in response.body["error"]["message"]
