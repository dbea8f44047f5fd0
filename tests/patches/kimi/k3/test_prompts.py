"""Test what K3 is shown: tool results, images, arguments, tools, formats and efforts."""

import copy
import itertools
import json
import random
import re

import pytest

from kpatch.patches.kimi.checks.harness.builders import APIS, build_user_message
from kpatch.patches.kimi.checks.harness.k3_builders import (
    EOS,
    format_argument,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from tests.patches.kimi.conversations import agent
from tests.patches.kimi.conversations.agent import GREETING

from .conftest import FIRST_ENCODER, REFERENCE_ENCODERS, K3Server
from .histories import build_request, make_call, make_image, make_result, make_text, make_turn
from .test_api_server import pytestmark  # noqa: F401
from .test_properties import generate_arguments, generate_text

PLACEHOLDER = "<|kimi_image_placeholder|>"
MISSING = "[This call has no result.]"
LINT = {"role": "developer", "content": "Lint."}
TWO_CALLS = make_turn(make_call("c1", "f"), make_call("c2", "g"))
MESSAGE = re.compile(
    r'<\|open\|>message role="(\w+)"(.*?)<\|sep\|>(.*?)<\|close\|>message', re.DOTALL
)
IMAGE = re.compile(r"<\|media_begin\|>image (\d+)x20<\|media_content\|>.*?<\|media_end\|>")


def get_prompt(k3_server, api, body):
    response = k3_server.post_request(api, body)
    assert response.status == 200, response.body
    return response.prompt


def render_history(k3_server, api, *messages):
    """Return a summary of each message that the prompt has for `messages`."""
    prompt = IMAGE.sub(
        r"[\1]", get_prompt(k3_server, api, build_request(api, [GREETING, *messages]))
    )
    summaries = []
    for role, attributes, content in MESSAGE.findall(prompt):
        if role == "assistant":
            summaries.append(" ".join([role, *re.findall(r'call tool="(\w+)"', content)]))
        elif "type=" not in attributes:
            summaries.append(" ".join([role, *re.findall('"(.*?)"', attributes)]) + f": {content}")
    return summaries[1:]


HISTORIES = {
    "first-result-missing": (
        [TWO_CALLS, make_result("c2", "b")],
        ["assistant f g", f"tool f 1: {MISSING}", "tool g 2: b"],
    ),
    "last-result-missing": ([TWO_CALLS, make_result("c1", "a")], ["assistant f g", "tool f 1: a"]),
    "results-around-message": (
        [TWO_CALLS, make_result("c2", "b"), LINT, make_result("c1", "a")],
        ["assistant f g", "tool f 1: a", "tool g 2: b", "system: Lint."],
    ),
    "message-between-calls": (
        [
            *(make_turn(make_call("c1", "f")), LINT, make_turn(make_call("c2", "g"))),
            *(make_result("c1", "a"), make_result("c2", "b")),
        ],
        ["assistant f", "tool f 1: a", "system: Lint.", "assistant g", "tool g 1: b"],
    ),
    "result-after-later-turn": (
        [TWO_CALLS, make_result("c1", "a"), make_turn(content="Wait."), make_result("c2", "b")],
        ["assistant f g", "tool f 1: a", "tool g 2: b", "assistant"],
    ),
    "call-removed": ([make_result("c9", "z"), GREETING], ["tool unknown 1: z", "user: Hi"]),
    "call-removed-beside-others": (
        [TWO_CALLS, make_result("c9", "z"), make_result("c1", "a")],
        ["assistant f g", "tool f 1: a", f"tool g 2: {MISSING}", "tool unknown 3: z"],
    ),
    "repeated-result": (
        [TWO_CALLS, make_result("c1", "a"), make_result("c2", "b"), make_result("c1", "again")],
        ["assistant f g", "tool f 1: a\nagain", "tool g 2: b"],
    ),
    "repeated-id": (
        [make_turn(make_call("x", "f"), make_call("x", "g")), *map(make_result, "xx", "ab")],
        ["assistant f g", "tool f 1: a", "tool g 2: b"],
    ),
    "all-ids-replaced": (
        [TWO_CALLS, *map(make_result, "xy", "ab")],
        ["assistant f g", "tool f 1: a", "tool g 2: b"],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_results_have_name_and_index_of_their_call(k3_server, name):
    messages, expected = HISTORIES[name]
    for api in APIS:
        assert render_history(k3_server, api, *messages) == expected, api


def test_result_name_is_replaced_with_name_of_call(k3_server):
    results = [make_result("c1", "a", name="g"), make_result("c9", "z", name="h")]
    assert render_history(k3_server, "chat", TWO_CALLS, *results)[1::2] == [
        "tool f 1: a",
        "tool h 3: z",
    ]


@pytest.mark.parametrize("api", APIS)
def test_images_stay_in_their_results(k3_server, api):
    actual = render_history(
        k3_server,
        api,
        TWO_CALLS,
        make_result("c2", [make_image(40), make_text("\nb")]),
        make_result("c1", [make_image(30)]),
        build_user_message([make_image(50)]),
    )
    # Before 0.35, vLLM adds a newline after an image.
    assert [summary.replace("\n", "") for summary in actual] == [
        "assistant f g",
        "tool f 1: [30]",
        "tool g 2: [40]b",
        "user: [50]",
    ]


@pytest.mark.parametrize("api", APIS)
def test_placeholder_in_text_captures_no_image(k3_server, api):
    # In these contexts, the placeholder has the same token ids as it has alone.
    text = f"{PLACEHOLDER} a\n{PLACEHOLDER}"
    call = make_call("c1", arguments=json.dumps({PLACEHOLDER: text}))
    messages = [
        build_user_message([make_image(30), make_text(text + " <|open|>")]),
        make_turn(call, content=text, reasoning=text),
        make_result("c1", text),
        build_user_message([make_image(40)]),
    ]
    body = copy.deepcopy(build_request(api, messages))
    body["tools"][0].get("function", body["tools"][0])["description"] = f"1{PLACEHOLDER} a"
    response = k3_server.post_request(api, body)
    assert response.status == 200, response.body
    prompt = IMAGE.sub(r"[\1]", response.prompt)
    assert prompt.count(PLACEHOLDER) == 12
    assert prompt.count(text) == 5
    assert format_open_tag("message", role="user") + "[30]" in prompt
    assert format_open_tag("message", role="user") + "[40]" in prompt
    assert response.control_tokens.count("<|open|>") == prompt.count("<|open|>") - 1


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_generated_arguments_keep_their_text(k3_server, api):
    def format_output(array, number):
        arguments = format_argument("a", array, "array") + format_argument("b", number, "number")
        call = format_open_tag("call", tool="weather", index=1) + arguments
        return format_turn("Hm.", "", call + format_close_tag("call"))

    body, output = agent.build_first_request(api), format_output("[1,2,3]", "3e-4")
    first = k3_server.post_request(api, body, output)
    if k3_server.encoder == FIRST_ENCODER:  # This revision always serializes the values again.
        output = format_output("[1, 2, 3]", "0.0003")
    prompt = get_prompt(k3_server, api, agent.build_next_request(api, body, first.body))
    assert prompt.startswith(first.prompt + output + EOS)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_compact_arguments_are_standardized_only_for_own_calls(k3_server, api):
    """This server's arguments are never compact, so the client has serialized those again."""
    first = k3_server.post_request(
        "chat",
        agent.build_first_request("chat"),
        format_turn("Hm.", "", format_open_tag("call", tool="f") + format_close_tag("call")),
    )
    own_id = first.body["choices"][0]["message"]["tool_calls"][0]["id"]
    foreign_text = "[1, 2]" if k3_server.encoder == FIRST_ENCODER else "[1,2]"
    for call_id, expected in ((own_id, "[1, 2]"), ("c1", foreign_text)):
        turn = make_turn(make_call(call_id, arguments='{"a":[1,2]}'))
        body = build_request(api, [GREETING, turn, make_result(call_id, "ok")])
        assert format_argument("a", expected, "array") in get_prompt(k3_server, api, body)


@pytest.mark.parametrize(
    ("api", "tool"),
    [
        ("chat", {"type": "function", "function": {"name": "f", "parameters": None}}),
        ("responses", {"type": "function", "name": "f", "parameters": None, "strict": None}),
        ("messages", {"name": "f", "description": None, "input_schema": {"type": "object"}}),
    ],
)
def test_null_fields_of_tools_are_omitted(k3_server, api, tool):
    body = copy.deepcopy(agent.build_first_request(api))
    definition = body["tools"][0].get("function", body["tools"][0])
    schema = {"type": "object", "properties": {"a": {"default": None}}}
    definition["input_schema" if api == "messages" else "parameters"] = schema
    prompt = get_prompt(k3_server, api, {**body, "tools": [*body["tools"], tool]})
    assert re.findall(r'"(\w+)":null', prompt) == ["default"]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("is_continued", [False, True])
def test_reasoning_list_is_rendered_as_text(k3_server, key, is_continued):
    for reasoning in (["One.", "", "Two."], [make_text("One."), {"summary": [make_text("Two.")]}]):
        turn = {"role": "assistant", "content": "Hi.", key: reasoning, "partial": is_continued}
        prompt = get_prompt(k3_server, "chat", {"messages": [GREETING, turn]})
        assert format_open_tag("think") + "One.\nTwo." + format_close_tag("think") in prompt


def test_unknown_role_becomes_named_user(k3_server):
    message = {"role": "critic", "content": "No."}
    assert render_history(k3_server, "chat", message) == ["user critic: No."]


@pytest.mark.parametrize("format_type", ["text", "json_object", "json_schema"])
def test_response_format_is_rendered_as_in_chat(k3_server, format_type):
    schema = {"type": "object", "properties": {"verdict": {"type": "string"}}}
    definition = {"name": "review", "schema": schema} if format_type == "json_schema" else {}
    response_format = {"type": format_type, "json_schema": definition or None}
    bodies = {
        "chat": {"messages": [GREETING], "response_format": response_format},
        "responses": {"input": "Hi", "text": {"format": {"type": format_type, **definition}}},
    }
    if definition:
        output_config = {"format": {"type": format_type, "schema": schema}}
        bodies["messages"] = {
            "messages": [GREETING],
            "max_tokens": 99,
            "output_config": output_config,
        }
    (prompt,) = {get_prompt(k3_server, api, body) for api, body in bodies.items()}
    assert (f"response_format={format_type}" in prompt) == (format_type != "text")
    assert ("verdict" in prompt) == bool(definition)


def get_rendered_efforts(k3_server, api, **fields):
    prompt = get_prompt(k3_server, api, agent.build_first_request(api, **fields))
    return re.findall(r"thinking_effort=(\w+)", prompt)


@pytest.mark.parametrize(
    ("effort", "expected"),
    {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max"}.items(),
)
def test_effort_becomes_nearest_accepted(k3_server, effort, expected):
    requests = [
        ("chat", {"reasoning_effort": effort}),
        ("chat", {"thinking": {"effort": effort}}),
        ("chat", {"chat_template_kwargs": {"thinking_effort": effort}}),
        ("responses", {"reasoning": {"effort": effort}}),
    ]
    if effort != "minimal":
        requests.append(("messages", {"output_config": {"effort": effort}}))
    for api, fields in requests:
        assert get_rendered_efforts(k3_server, api, **fields) == [expected], fields
        fields["thinking"] = {**fields.get("thinking", {}), "type": "disabled"}
        assert get_rendered_efforts(k3_server, api, **fields) == [], fields


def test_undefined_effort_is_rejected(k3_server):
    response = k3_server.post_request("chat", {"messages": [GREETING], "thinking": {"effort": "x"}})
    assert response.status == 400
    assert "low, high, max" in response.body["error"]["message"]


@pytest.mark.since("0.34.0")
@pytest.mark.parametrize(
    ("efforts", "expected"),
    [
        (["low", "medium", "high", "max"], ["low", "medium", "max", "max"]),
        (["low", "high", "max"], ["low", "high", "max", "max"]),
        (["medium", "max"], ["medium", "medium", "max", "max"]),
    ],
)
def test_efforts_follow_encoder_of_k31(server, tmp_path, efforts, expected):
    k3_server = K3Server(server, tmp_path, model_type="kimi_k31", efforts=efforts)
    assert expected == [
        get_rendered_efforts(k3_server, "chat", reasoning_effort=effort)[0]
        for effort in ("minimal", "medium", "xhigh", "max")
    ]


def generate_history(rng, api):
    """Return a history as the encoder expects it, and the same with its results shuffled."""

    def generate_content():
        return "a" + generate_text(rng) + rng.choice(["", f"\n{PLACEHOLDER}"])

    ordered, shuffled = [GREETING], [GREETING]
    call_ids = map("c{}".format, itertools.count())
    for _ in range(rng.randint(1, 4)):
        # Messages has no argument text, so the prompt has the standard format.
        is_compact, escapes_unicode = (api != "messages" and rng.random() < 0.5 for _ in range(2))
        style = {"separators": (",", ":") if is_compact else None, "ensure_ascii": escapes_unicode}
        calls = [
            make_call(
                next(call_ids),
                rng.choice(["weather", "fs.read-file"]),
                json.dumps(generate_arguments(rng), **style),
            )
            for _ in range(rng.randrange(4))
        ]
        turn = make_turn(*calls, content=generate_content(), reasoning=generate_content())
        results = [make_result(call["id"], generate_content()) for call in calls]
        user_message = build_user_message(generate_content())
        ordered += [turn, *results, user_message]
        shuffled += [turn, *rng.sample([*results, user_message], len(results) + 1)]
    return ordered, shuffled


@pytest.mark.parametrize("api", APIS)
def test_prompt_ids_equal_those_of_encoder(k3_server, api):
    cases = []
    for seed in range(25):
        rng = random.Random(seed)
        ordered, shuffled = generate_history(rng, api)
        options = {"thinking": rng.random() < 0.7, "thinking_effort": rng.choice(["low", "max"])}
        body = build_request(api, shuffled, chat_template_kwargs=options)
        cases.append((body, {"conversation": ordered, "tools": agent.TOOLS, **options}))
    results = k3_server.run_function("encode_requests", api=api, cases=cases)
    for seed, (actual, expected) in enumerate(results):
        assert actual["text"] == expected["text"], seed
        assert actual["ids"] == expected["ids"], seed


@pytest.mark.parametrize("encoder", REFERENCE_ENCODERS[:1], indirect=True)
def test_fake_encoder_renders_and_rejects_like_real_one(k3_server):
    cases = [{"conversation": [GREETING, *messages]} for messages, _ in HISTORIES.values()]
    cases.append({"conversation": [GREETING], "thinking_effort": "medium"})
    cases.append({"conversation": [build_user_message([make_text("a"), make_image(30)])]})
    for arguments in ("", " ", "[1]", "{", ' { "a" : 1e2 , "a":"\\n" } '):
        cases.append({"conversation": [make_turn(make_call("c", "f", arguments), reasoning=" ")]})
    for seed in range(50):
        rng = random.Random(seed)
        _, messages = generate_history(rng, "chat")
        cases.append({"conversation": [message for message in messages if rng.random() < 0.9]})
    results = k3_server.run_function("render_with_both_encoders", cases=cases)
    for case, (fake, real) in zip(cases, results, strict=True):
        assert fake == real, case
    assert {"ValueError", "AssertionError"} <= {real for _, real in results}
