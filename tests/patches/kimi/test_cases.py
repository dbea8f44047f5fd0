"""Test the model outputs in cases.jsonl through each API of the real server."""

import json
from pathlib import Path

import pytest

from kpatch.paths import PATCHES
from tests.harness.serving import ALL_TOKENS, APIS, build_user_message

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()
]
MESSAGE_FOR_KWARGS = {'{"thinking": false}': "thinking off", '{"prefill": false}': "prefill off"}
# The objects that the /v1/messages client parses from truncated arguments.
PARSED_TRUNCATED_ARGUMENTS = {'{"city": "Par': {}, '{"station": "Ghent}': {}}


def build_case_request(api, case):
    """Return the request fields of `case` for `api`.

    Return None if the case needs a field that only the chat API has in every release.
    """
    request = dict(case["request"])
    if api == "chat":
        return request
    if first_message := MESSAGE_FOR_KWARGS.get(json.dumps(request.get("chat_template_kwargs"))):
        del request["chat_template_kwargs"]
        request["messages"] = [
            build_user_message(first_message),
            *request.get("messages", [None])[1:],
        ]
    return None if {"n", "include_reasoning", "chat_template_kwargs"} & set(request) else request


def assert_matches(expected, actual, exact):
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            assert_matches(value, actual[key], exact)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), actual
        for pair in zip(expected, actual, strict=True):
            assert_matches(*pair, exact)
    elif isinstance(actual, dict):
        assert actual == (
            PARSED_TRUNCATED_ARGUMENTS[expected]
            if expected in PARSED_TRUNCATED_ARGUMENTS
            else json.loads(expected)
        )
    elif expected != "*":
        assert actual == expected or (
            not exact and (actual or "").strip() == (expected or "").strip()
        )


def assert_case_passes(server, api, case, steps, settings=None, exact=True):
    """Assert that `case` gives its expected result without streaming and with each of `steps`.

    If `exact` is false, leading and trailing whitespace is ignored, and a streamed value may differ
    from the non-streaming value where the expected value is "*".
    """
    options = {"api": api, "settings": settings, **build_case_request(api, case)}
    expected = case["expect"] if isinstance(case["expect"], list) else [case["expect"]]
    if api == "messages" and case["name"] == "unclosed-string-in-arguments":
        expected = [{**expected[0], "finish_reason": "stop"}]  # its client would run `{}`
    non_streaming = server.send_request(case, **options)
    assert_matches(expected, non_streaming["choices"], exact)
    assert all(text in non_streaming["prompt"] for text in case.get("prompt_has", []))
    assert not any(text in non_streaming["prompt"] for text in case.get("prompt_lacks", []))
    for step in steps:
        step = max(step, len(case["output"]) // 400)  # the clients are slow on many chunks
        streamed_choices = server.send_request(case, step=step, **options)["choices"]
        assert_matches(expected, streamed_choices, exact)
        assert streamed_choices == non_streaming["choices"] or not exact, step


@pytest.mark.parametrize(
    ("api", "case"),
    [
        pytest.param(api, case, id=f"{api}-{case['name']}")
        for api in APIS
        for case in CASES
        if build_case_request(api, case) is not None
    ],
)
def test_case_passes(server, api, case):
    assert_case_passes(server, api, case, (1, 5, ALL_TOKENS) if api == "chat" else (2, ALL_TOKENS))


def test_cases_pass_with_fast_tokenizer(server):
    for case in CASES:
        assert_case_passes(server, "chat", case, (8,), {"slow": False})


@pytest.mark.reference
@pytest.mark.long
def test_cases_pass_with_reference_tokenizer(server, kimi_model):
    """Use the fake chat template, which can also let the model open the think block."""
    template = PATCHES / "kimi/checks/harness/template.jinja"
    settings = {"tokenizer": str(kimi_model), "flags": ["--chat-template", str(template)]}
    for case in CASES:
        assert_case_passes(server, "chat", case, (3,), settings)
