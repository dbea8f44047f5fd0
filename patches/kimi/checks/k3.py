"""Checks of Kimi-K3 through vLLM's real handlers, with a fake tokenizer."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from ..._lookup import import_definition
from .fake_tokenizer.k3_model import write_model
from .harness.asgi_client import PATHS
from .harness.builders import APIS, Json, build_normalized_response, build_tool, build_user_message
from .harness.k3_builders import (
    EOS,
    FLAGS,
    PARSER,
    format_argument,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from .harness.scripted import ScriptedServer, create_process_directory, open_scripted_server

TOOLS = [build_tool("write", text={"type": "string"}, times={"type": "integer"})]
_WRITE_CALL_TAG = format_open_tag("call", tool="write", index=1)
_QUOTED_TURN = format_turn(None, "", format_call("write", text="a"))
CASES = (
    (
        format_turn(format_close_tag("think"), _QUOTED_TURN),
        build_normalized_response(format_close_tag("think"), _QUOTED_TURN, [], "stop"),
    ),
    (
        format_turn(
            "Hm.",
            "Wait.",
            format_call("write", text=f'"{format_close_tag("argument")}\n文', times=2),
        ),
        build_normalized_response(
            "Hm.",
            "Wait.",
            [("", "write", {"text": f'"{format_close_tag("argument")}\n文', "times": 2})],
            "tool_calls",
        ),
    ),
    (
        "Hm."
        + format_open_tag("tools")
        + _WRITE_CALL_TAG
        + format_argument("times", "2")
        + format_close_tag("message"),
        build_normalized_response("Hm.", None, [("", "write", {"times": 2})], "tool_calls"),
    ),
)


@contextlib.contextmanager
def _open_k3_server() -> Iterator[ScriptedServer]:
    with open_scripted_server(
        _get_model_directory(), reasoning=PARSER, tool=PARSER, flags=FLAGS
    ) as server:
        yield server


@functools.cache
def _get_model_directory() -> Path:
    return write_model(create_process_directory())


def _has_k3() -> bool:
    """Return whether vLLM supports K3. The parser registry is unaffected when modules move."""
    parsers = import_definition("reasoning.abs_reasoning_parsers:ReasoningParserManager")
    return PARSER in parsers.list_registered()


def check_responses() -> str:
    """Check K3's responses, and return a suffix for the result message of the K2 check."""
    if not _has_k3():
        return ""
    with _open_k3_server() as server:
        for output, expected in CASES:
            for api in APIS:
                for step in (None, 1, 5):
                    result = server.send_request(
                        api, output, step=step, tools=TOOLS, stop=["\nNever:"]
                    )
                    if (actual := normalize_tool_calls(result.normalized)) != expected:
                        raise AssertionError(
                            f"{PATHS[api]}: for the K3 output {output!r}, "
                            f"expected {expected}, got {actual}"
                        )
    return f"; {len(CASES)} K3 responses are also correct"


def check_requests() -> str:
    """Check K3's prompts, and return a suffix for the result message of the K2 check."""
    if not _has_k3():
        return ""
    with _open_k3_server() as server:
        # The output is well formed, so that vLLM's own parser can also read it.
        output = format_turn("Hm.", "Wait.", format_call("write", text="文", times=2))
        messages = [
            {"role": "developer", "content": "Be brief.", "tools": TOOLS},
            build_user_message("Hi"),
        ]
        first_result = server.send_request("chat", output, messages=messages)
        if "Be brief." not in first_result.prompt or first_result.prompt.count('"write"') != 1:
            raise AssertionError(
                f"the K3 prompt must contain the developer message and its tool once: "
                f"{first_result.prompt!r}"
            )
        assistant_message = first_result.body["choices"][0]["message"]
        tool_message = {
            "role": "tool",
            "tool_call_id": assistant_message["tool_calls"][0]["id"],
            "content": "ok",
        }
        prompt = server.send_request(
            "chat", output, messages=[*messages, assistant_message, tool_message]
        ).prompt
        if not prompt.startswith(first_result.prompt + output.replace("\0", "") + EOS):
            raise AssertionError(
                f"the second K3 prompt does not start with the first prompt and output: {prompt!r}"
            )
        _check_result_index(server)
    return "; K3 prompts are also correct"


def _check_result_index(server: ScriptedServer) -> None:
    """Check that a result has the index of its call, although the previous call has no result."""
    function = {"name": "write", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in "ab"]
    messages = [
        build_user_message("Hi"),
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "Saved."},
    ]
    prompt = server.send_request("chat", format_turn("Hm.", "Hi."), messages=messages).prompt
    if format_open_tag("message", role="tool", tool="write", index=2) + "Saved." not in prompt:
        raise AssertionError(f"the K3 prompt must have the result of call 2 at index 2: {prompt!r}")


def normalize_tool_calls(response: Json) -> Json:
    """Return `response` with its tool call ids, which are random, cleared and arguments parsed."""
    calls = [{**tool_call, "id": ""} for tool_call in response["tool_calls"]]
    for tool_call in calls:
        with contextlib.suppress(TypeError, ValueError):
            tool_call["arguments"] = json.loads(tool_call["arguments"])
    return {**response, "tool_calls": calls}
