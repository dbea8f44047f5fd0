"""Test how the API server of each release renders the history that agents send."""

import pytest

from tests.harness.serving import APIS, build_user_message

from .agent import GREETING, build_first_request, build_next_request, post_request

CALL_ID_0, CALL_ID_1 = "functions.weather:0", "functions.weather:1"
ARGUMENTS = '{"city": "Oslo"}'
CALL = f"[S][C]{CALL_ID_0}[A]{ARGUMENTS}[/C][/S]"
RESULT = f"tool: ## Return of {CALL_ID_0}\nok"
TURN = f"assistant: <think>Plan it.</think>Right now.{CALL}"
HERMES_SETTINGS = {"reasoning": None, "tool": "hermes"}


def render_turns(server, api, *history, **fields):
    """Render `history` after an initial user message, and return the turns that follow it."""
    key = "input" if api == "responses" else "messages"
    rendered = post_request(
        server, api, build_first_request(api, **{key: [GREETING, *history]}, **fields)
    ).turns
    assert rendered[0] == "user: Hi"
    return rendered[1:]


def make_assistant_message(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def make_tool_calls(arguments=ARGUMENTS, call_id=CALL_ID_0):
    function = {"name": "weather", "arguments": arguments}
    return [{"id": call_id, "type": "function", "function": function}]


def make_call_item(arguments=ARGUMENTS, call_id=CALL_ID_0, **fields):
    call = {"call_id": call_id, "name": "weather", "arguments": arguments}
    return {"type": "function_call", **call, **fields}


def make_tool_use(arguments, call_id=CALL_ID_0):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": arguments}


def make_parts(part_type, *texts, key="text"):
    return [{"type": part_type, key: text} for text in texts]


def make_reasoning_item(*texts, **fields):
    return {"type": "reasoning", "content": make_parts("reasoning_text", *texts), **fields}


def make_tool_result(api, call_id=CALL_ID_0):
    return {
        "chat": {"role": "tool", "tool_call_id": call_id, "content": "ok"},
        "responses": {"type": "function_call_output", "call_id": call_id, "output": "ok"},
        "messages": build_user_message(
            [{"type": "tool_result", "tool_use_id": call_id, "content": "ok"}]
        ),
    }[api]


def make_call_message(api, arguments, call_id=CALL_ID_0):
    return {
        "chat": make_assistant_message(tool_calls=make_tool_calls(arguments, call_id)),
        "responses": make_call_item(arguments, call_id),
        "messages": make_assistant_message([make_tool_use(arguments, call_id)]),
    }[api]


THINKING_BLOCKS = make_parts("thinking", "Plan ", "it.", key="thinking")
TOOL_USE = make_tool_use({"city": "Oslo"})
SPLIT_TURNS = {
    "chat": [
        [make_assistant_message("Right now.", reasoning="Plan it.", tool_calls=make_tool_calls())],
        [
            make_assistant_message(
                "Right now.", reasoning_content="Plan it.", tool_calls=make_tool_calls()
            )
        ],
        [
            make_assistant_message(
                "Right now.",
                reasoning="",
                reasoning_content="Plan it.",
                tool_calls=make_tool_calls(),
            )
        ],
        [
            make_assistant_message(
                "Right now.",
                reasoning="Plan it.",
                reasoning_content="Plan it.",
                tool_calls=make_tool_calls(),
            )
        ],
        [
            make_assistant_message(
                "Right now.", thinking_blocks=THINKING_BLOCKS, tool_calls=make_tool_calls()
            )
        ],
        [
            make_assistant_message(
                [*THINKING_BLOCKS, *make_parts("text", "Right", " now.")],
                tool_calls=make_tool_calls(),
            )
        ],
        [
            make_assistant_message(reasoning="Plan it."),
            make_assistant_message("Right now."),
            make_assistant_message(tool_calls=make_tool_calls()),
        ],
        [
            make_assistant_message("Right", reasoning="Plan it.", tool_calls=make_tool_calls()),
            make_assistant_message(" now.", tool_calls=[]),
        ],
        [
            make_assistant_message(
                "Right now.", reasoning="Plan it.", tool_calls=make_tool_calls({"city": "Oslo"})
            )
        ],
        [
            make_assistant_message(
                "Right now.", reasoning="Plan it.", tool_calls=make_tool_calls()
            ),
            make_assistant_message("", tool_calls=None),
        ],
    ],
    "responses": [
        [make_reasoning_item("Plan it."), make_assistant_message("Right now."), make_call_item()],
        [
            make_reasoning_item("Plan ", "it."),
            make_assistant_message(make_parts("output_text", "Right", " now.")),
            make_call_item(),
        ],
        [
            make_reasoning_item("Plan "),
            make_reasoning_item("it.", id="rs_1", status=None),
            make_call_item(),
            make_assistant_message("Right now."),
        ],
        [
            make_reasoning_item("Plan it."),
            make_assistant_message("Right"),
            make_call_item(id=None, status=None),
            make_assistant_message(" now."),
        ],
        [
            make_reasoning_item("Plan it.", encrypted_content="x"),
            make_assistant_message("Right now.", id="msg_1"),
            make_call_item(),
        ],
        [
            make_reasoning_item(summary=make_parts("summary_text", "Plan it.")),
            make_assistant_message("Right now."),
            make_call_item(),
        ],
        [
            make_reasoning_item("Plan it."),
            make_assistant_message(make_parts("input_text", "Right now."), type="message"),
            make_call_item(),
        ],
        [
            *(
                make_reasoning_item(),
                make_reasoning_item("Plan it."),
                {"type": "reasoning", "encrypted_content": "x"},
            ),
            *(
                make_assistant_message([], type="message"),
                make_assistant_message("Right now."),
                make_call_item({"city": "Oslo"}),
            ),
        ],
    ],
    "messages": [
        [make_assistant_message([*THINKING_BLOCKS, *make_parts("text", "Right now."), TOOL_USE])],
        [
            make_assistant_message(
                [
                    *THINKING_BLOCKS,
                    *make_parts("text", "Right"),
                    TOOL_USE,
                    *make_parts("text", " now."),
                ]
            )
        ],
        [
            make_assistant_message(THINKING_BLOCKS),
            make_assistant_message("Right now."),
            make_assistant_message([]),
            make_assistant_message([TOOL_USE]),
        ],
    ],
}


@pytest.mark.parametrize("api", APIS)
def test_split_turn_is_merged(server, api):
    for messages in SPLIT_TURNS[api]:
        assert render_turns(server, api, *messages, make_tool_result(api)) == [TURN, RESULT], (
            messages
        )


@pytest.mark.parametrize("api", APIS)
def test_empty_turns_are_dropped(server, api):
    reasoning_only = {
        "chat": make_assistant_message(reasoning="Plan."),
        "responses": make_reasoning_item("Plan."),
        "messages": make_assistant_message(THINKING_BLOCKS),
    }[api]
    for empty_message in (
        make_assistant_message(""),
        make_assistant_message([]),
        make_assistant_message("\n"),
        reasoning_only,
    ):
        assert render_turns(server, api, empty_message, build_user_message("So?")) == [
            "user: So?"
        ], empty_message
        assert render_turns(server, api, empty_message) == [], empty_message


def test_turns_with_different_names_are_not_merged(server):
    history = [
        make_assistant_message("Yes.", name="ann"),
        make_assistant_message("No.", name="bo"),
        GREETING,
    ]
    assert render_turns(server, "chat", *history)[:2] == [
        "ann: <think></think>Yes.",
        "bo: <think></think>No.",
    ]


def test_unfinished_final_turn_is_continued(server):
    chat_flags = {"continue_final_message": True, "add_generation_prompt": False}
    for api, fields in (
        (
            "chat",
            {
                "messages": [
                    GREETING,
                    make_assistant_message("One, "),
                    make_assistant_message("two"),
                ],
                **chat_flags,
            },
        ),
        (
            "responses",
            {"input": [GREETING, make_assistant_message("One, two", status="incomplete")]},
        ),
    ):
        assert post_request(server, api, build_first_request(api, **fields)).prompt.endswith(
            "</think>One, two"
        )


@pytest.mark.parametrize("api", APIS)
def test_non_object_arguments_render_as_empty_object(server, api):
    invalid_arguments = ['{"city": "Os', "[1]", "", " ", "null", '"{}"', "7", None, [1], 7]
    for arguments in (*invalid_arguments, "[" * 5000, '{"n": ' + "1" * 5000 + "}"):
        rendered = render_turns(
            server, api, make_call_message(api, arguments), make_tool_result(api)
        )
        assert rendered == [f"assistant: <think></think>[S][C]{CALL_ID_0}[A]{{}}[/C][/S]", RESULT]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a":1,"b":"é"}', '{"a": 1, "b": "é"}'),  # JSON.stringify
        ('{"a": 1, "b": "\\u00e9"}', '{"a": 1, "b": "é"}'),  # json.dumps
        ('{\n  "a": 1.50\n}', '{\n  "a": 1.50\n}'),
        ('{"a": "\\ud83d"}', '{"a": "\\ud83d"}'),
    ],
)
def test_reserialized_arguments_are_normalized(server, api, arguments, expected):
    assert (
        f"[A]{expected}[/C]"
        in render_turns(server, api, make_call_message(api, arguments), make_tool_result(api))[0]
    )


def test_tojson_template_receives_argument_objects(server):
    template = "{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    body = build_first_request(
        "chat", messages=[GREETING, make_call_message("chat", '{ "a":1 }')], chat_template=template
    )
    settings = {"flags": ["--trust-request-chat-template"]}
    assert post_request(server, "chat", body, settings=settings).prompt == '{"a": 1}'


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_system_message_keeps_position(server, api, role):
    part_type = "input_text" if api == "responses" else "text"
    for content in ("Be brief.", make_parts(part_type, "Be brief.")):
        history = [
            make_assistant_message("Yes."),
            {"role": role, "content": content},
            build_user_message("So?"),
        ]
        assert render_turns(server, api, *history) == [
            *("assistant: <think></think>Yes.", "system: Be brief.", "user: So?")
        ]


def test_only_billing_header_line_is_removed(server):
    line = "x-anthropic-billing-header: cch=1"
    assert render_turns(server, "messages", {"role": "system", "content": line}) == []
    for system in (
        f"{line}\nOne.\nTwo.",
        make_parts("text", line, "One.", "Two."),
        make_parts("text", f"{line}\nOne.\n{line}\nTwo."),
    ):
        inline = {"role": "system", "content": system}
        body = build_first_request("messages", system=system, messages=[GREETING, inline])
        assert post_request(server, "messages", body).turns[::2] == ["system: One.\nTwo."] * 2


def test_count_tokens_matches_usage(server):
    body = build_first_request("messages", thinking={"type": "disabled"})
    body["messages"] += [*SPLIT_TURNS["messages"][2], {"role": "system", "content": "Be brief."}]
    count_response = post_request(server, "messages", body, path="/v1/messages/count_tokens").body
    assert (
        count_response["input_tokens"]
        == post_request(server, "messages", body).body["usage"]["input_tokens"]
    )


def test_input_items_accept_ids(server):
    user_item = {"id": "msg_1", "role": "user", "content": make_parts("input_text", "So?")}
    output = make_parts("input_text", "ok")
    result_item = {**make_tool_result("responses"), "id": "fco_1", "status": None, "output": output}
    assert render_turns(server, "responses", make_call_item(), result_item, user_item)[1:] == [
        RESULT,
        "user: So?",
    ]


@pytest.mark.parametrize("api", APIS)
def test_duplicate_call_ids_are_renumbered(server, api):
    arguments = {} if api == "messages" else "{}"
    for call_id in ("x", CALL_ID_0):
        history = [
            *[make_call_message(api, arguments, call_id)] * 2,
            *[make_tool_result(api, call_id)] * 2,
        ]
        assert render_turns(server, api, *history) == [
            f"assistant: <think></think>[S][C]{CALL_ID_0}[A]{{}}[/C][C]{CALL_ID_1}[A]{{}}[/C][/S]",
            *(RESULT, RESULT.replace(CALL_ID_0, CALL_ID_1)),
        ]


@pytest.mark.parametrize("step", [None, 3])
def test_previous_response_restores_history(server, step):
    system = {"role": "system", "content": "Be kind."}
    body = build_first_request("responses", input=[system, GREETING], instructions="Be brief.")
    expected = ["system: Be brief.", "system: Be kind.", "user: Hi"]
    for call_id in (CALL_ID_0, CALL_ID_1, "functions.weather:2"):
        output = f'Plan.</think>Now.[S][C]{call_id}[A]{{"a":1}}[/C][/S]'
        response = post_request(server, "responses", body, output, step=step)
        assert response.turns == expected
        expected += [f"assistant: <think>{output}", RESULT.replace(CALL_ID_0, call_id)]
        body.update(
            previous_response_id=response.body["id"], input=[make_tool_result("responses", call_id)]
        )
    body.update(input="So?", instructions=None)
    assert post_request(server, "responses", body).turns == [*expected[1:-1], "user: So?"]


@pytest.mark.parametrize("step", [None, 3])
def test_item_references_are_resolved(server, step):
    body = build_first_request("responses")
    items = post_request(
        server, "responses", body, f"Plan it.</think>Right now.{CALL}", step=step
    ).body["output"]
    post_request(server, "responses", body)
    for fields in ({"type": "item_reference"}, {}):
        references = [{"id": item["id"], **fields} for item in items]
        assert render_turns(server, "responses", *references, make_tool_result("responses")) == [
            TURN,
            RESULT,
        ]


@pytest.mark.parametrize(
    ("api", "fields", "expected_hint"),
    [
        (
            "responses",
            {"input": [GREETING, {"type": "item_reference", "id": "x"}]},
            "`store: false`",
        ),
        ("responses", {"input": [{"id": "x"}, GREETING]}, "`store: false`"),
        ("responses", {"previous_response_id": "resp_x"}, "VLLM_ENABLE_RESPONSES_API_STORE=1"),
        ("responses", {"conversation": "conv_x"}, "without `conversation`"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "summary"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "x"}}, "`thread`"),
    ],
)
def test_rejects_unavailable_server_state(server, api, fields, expected_hint):
    for step in (None, 1):
        response = post_request(server, api, build_first_request(api, **fields), step=step)
        assert (response.status, response.prompt) == (400, None)
        assert expected_hint in response.body["error"]["message"]


def test_thread_create_succeeds_and_continue_fails(server):
    assert render_turns(server, "messages", thread={"type": "create"}) == []
    error_body = post_request(
        server, "messages", build_first_request("messages", thread={"type": "continue"})
    ).body
    assert error_body["type"] == "error"
    assert error_body["error"]["details"] == {"error_code": "thread_unsupported_request"}


@pytest.mark.parametrize("api", APIS)
def test_malformed_history_returns_400(server, api):
    key = "input" if api == "responses" else "messages"
    system = {"role": "system", "content": "Be brief."}
    malformed = [7, {"content": "x"}, make_assistant_message(7), {"role": "system", "content": 7}]
    if api == "responses":
        malformed += [{"type": "function_call"}, {"type": "novel", "id": "x"}]
    for history in (
        7,
        *([GREETING, system, make_assistant_message("Yes."), message] for message in malformed),
    ):
        assert (
            post_request(server, api, build_first_request(api, **{key: history})).status == 400
        ), history


@pytest.mark.parametrize("api", APIS)
def test_truncated_call_is_accepted_as_history(server, api):
    body = build_first_request(api)
    response = post_request(
        server, api, body, f'Plan.</think>[S][C]{CALL_ID_0}[A]{{"city": "Os', "length"
    ).body
    assert post_request(server, api, build_next_request(api, body, response)).turns[1:] == [
        *(f"assistant: <think>Plan.</think>[S][C]{CALL_ID_0}[A]{{}}[/C][/S]", RESULT)
    ]


def test_other_models_requests_are_unchanged(server):
    def post_to_hermes(api, **fields):
        return post_request(
            server, api, build_first_request(api, **fields), "Fine.", settings=HERMES_SETTINGS
        )

    history = [
        GREETING,
        make_assistant_message(""),
        make_assistant_message("Now."),
        make_call_message("chat", '{ "a":1 }', "x"),
    ]
    response = post_to_hermes("chat", messages=history, thinking={"type": "disabled"})
    assert response.prompt.endswith("<think>")
    assert response.turns[1:] == [
        *("assistant: <think></think>", "assistant: <think></think>Now."),
        'assistant: <think></think>[S][C]x[A]{"a": 1}[/C][/S]',
    ]
    assert post_to_hermes("responses", previous_response_id="resp_x").status == 404
    assert post_to_hermes("responses", reasoning={"effort": "none"}).prompt.endswith("<think>")
    assert post_to_hermes("messages", thread={"type": "continue"}).status == 200
