"""Test the fields that enable or disable thinking in each API, on each release."""

import json

import pytest

from kpatch.patches.kimi.checks.harness.asgi_client import normalize_response
from tests.harness.serving import APIS, build_expected_response

from .agent import build_first_request, post_request

ENABLE_THINKING_FALSE = {"chat_template_kwargs": {"enable_thinking": False}}
THINKING_FALSE = {"chat_template_kwargs": {"thinking": False}}
DISABLING_FIELDS = {
    "chat": [
        *({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        *(
            {"reasoning": {"effort": "none"}},
            {"enable_thinking": False},
            ENABLE_THINKING_FALSE,
            THINKING_FALSE,
        ),
        {"thinking": {"type": "enabled"}, "reasoning_effort": "none"},
        {"chat_template_kwargs": {"thinking": None, "enable_thinking": False}},
    ],
    "responses": [{"reasoning": {"effort": "none"}}, ENABLE_THINKING_FALSE, THINKING_FALSE],
    "messages": [{"thinking": {"type": "disabled"}}, ENABLE_THINKING_FALSE, THINKING_FALSE],
}


def is_thinking_enabled(server, api, fields, settings=None):
    """Return whether the prompt enables thinking, and assert that the output is parsed to match."""
    body = build_first_request(api, **fields)
    prompt = post_request(server, api, body, settings=settings).prompt
    is_enabled = prompt.endswith("<think>")
    assert is_enabled or prompt.endswith("<think></think>")
    for step in (None, 2):
        output = "Hm.</think>Four." if is_enabled else "Four."
        response = post_request(server, api, body, output, step=step, settings=settings)
        assert normalize_response(api, response.body) == build_expected_response(
            "Hm." if is_enabled else None, "Four."
        )
    return is_enabled


def add_thinking_argument(fields, is_enabled):
    arguments = {**fields.get("chat_template_kwargs", {}), "thinking": is_enabled}
    return {**fields, "chat_template_kwargs": arguments}


def make_default_settings(**arguments):
    return {"flags": ["--default-chat-template-kwargs", json.dumps(arguments)]}


@pytest.mark.parametrize("api", APIS)
def test_template_argument_overrides_disabling_fields(server, api):
    assert is_thinking_enabled(server, api, {})
    for fields in DISABLING_FIELDS[api]:
        assert not is_thinking_enabled(server, api, fields), fields
        assert is_thinking_enabled(server, api, add_thinking_argument(fields, True)), fields


def test_request_field_overrides_server_default(server):
    for api in APIS:
        assert not is_thinking_enabled(
            server, api, DISABLING_FIELDS[api][0], make_default_settings(thinking=True)
        )


@pytest.mark.parametrize("key", ["thinking", "enable_thinking"])
def test_server_default_applies_unless_overridden(server, key):
    settings = make_default_settings(**{key: False})
    for api in APIS:
        assert not is_thinking_enabled(server, api, {}, settings)
        assert is_thinking_enabled(server, api, add_thinking_argument({}, True), settings)
    assert not is_thinking_enabled(server, "chat", {"reasoning_effort": "high"}, settings)
    assert is_thinking_enabled(server, "chat", {"thinking": {"type": "enabled"}}, settings)


def test_other_reasoning_parser_keeps_thinking_enabled(server):
    for api in APIS:
        body = build_first_request(api, **DISABLING_FIELDS[api][0])
        response = post_request(server, api, body, settings={"reasoning": "deepseek_r1"})
        assert response.prompt.endswith("<think>")


def test_template_kwargs_cannot_replace_template(server):
    arguments = {"thinking": False, "chat_template": "replaced"}
    # From 0.22, vLLM itself reads `chat_template_kwargs` in /v1/responses.
    for api in ("messages", "responses") if server.version < (0, 22) else ("messages",):
        response = post_request(
            server, api, build_first_request(api, chat_template_kwargs=arguments)
        )
        assert "replaced" not in (response.prompt or "")
