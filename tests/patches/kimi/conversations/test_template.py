"""Test that the fake chat template renders the same prompts as Moonshot's template."""

import itertools

import pytest

from .agent import DRIVER, GREETING, TOOLS


def make_tool_calls(arguments):
    return [{"id": f"f:{n}", "function": {"name": "f", "arguments": arguments}} for n in range(2)]


MESSAGES = [
    GREETING,
    {"role": "developer", "content": [{"type": "text", "text": "Be "}] * 2, "name": "ops"},
    {"role": "assistant", "content": " Yes.\n", "reasoning_content": "Easy."},
    {"role": "assistant", "content": None, "tool_calls": make_tool_calls({"b": "é", "a": [1]})},
    {
        "role": "assistant",
        "content": "So",
        "reasoning_content": "\nHm",
        "tool_calls": make_tool_calls("{ }"),
    },
    {"role": "assistant", "content": "", "reasoning": "Unread.", "tool_calls": make_tool_calls({})},
    {"role": "tool", "tool_call_id": "f:0", "content": "ok"},
]
TEMPLATE_ARGUMENTS = [
    {"add_generation_prompt": True, "tools": TOOLS},
    {"add_generation_prompt": True, "thinking": False, "tools": TOOLS, "tools_ts_str": "type f"},
    {"add_generation_prompt": True, "enable_thinking": False},
    {"thinking": True},
]


@pytest.mark.reference
def test_fake_template_matches_reference(server, kimi_model):
    conversations = [
        {"conversation": messages, **arguments}
        for messages in itertools.product(MESSAGES, repeat=3)
        for arguments in TEMPLATE_ARGUMENTS
    ]
    reference_template = kimi_model / "chat_template.jinja"
    actual, expected = server.run_in_server(
        DRIVER,
        "render_conversations",
        template=str(reference_template),
        conversations=conversations,
    )
    assert actual == expected
