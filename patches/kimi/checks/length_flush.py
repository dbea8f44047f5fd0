"""Check that reasoning truncated by the token limit is returned as content, unless disabled."""

from .harness.builders import build_expected_response, build_tool
from .harness.scripted import open_scripted_server

REASONING = "First, add"


def check() -> str:
    with open_scripted_server() as server:
        server.assert_response(
            REASONING,
            build_expected_response(REASONING, REASONING, finish_reason="length"),
            "length",
        )
        server.assert_response(
            REASONING,
            build_expected_response(REASONING, finish_reason="length"),
            "length",
            apis=["chat"],
            chat_template_kwargs={"force_nonempty_content": False},
        )
        forced_call_options = {"tools": [build_tool("clock")], "tool_choice": "required"}
        server.assert_response(
            REASONING,
            build_expected_response(REASONING, finish_reason="length"),
            "length",
            ["chat"],
            [None],
            **forced_call_options,
        )
    default_flags = ["--default-chat-template-kwargs", '{"force_nonempty_content": false}']
    with open_scripted_server(flags=default_flags) as server:
        server.assert_response(
            REASONING,
            build_expected_response(REASONING, finish_reason="length"),
            "length",
            steps=(None, 5),
        )
    return "truncated reasoning becomes content in each API, unless request or server disables it"
