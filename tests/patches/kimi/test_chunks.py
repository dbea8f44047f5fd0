"""The events that kpatch writes directly have the same bytes as those of vLLM's generators."""

import itertools
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from tests.harness.serving import APIS

SCRIPTS = Path(__file__).with_name("in_server.py")
TEXT = 'One "two" \\ \t\n\x01\x7f\u2028 é 天气 🎉 three four five. '
ARGUMENTS = '{"text": "one \\"two\\" 天气 three four five six seven eight nine"}'
CALLS = "".join(f"[C]functions.write:{index}[A]{ARGUMENTS}[/C]" for index in range(2))
OUTPUT = f"{TEXT}</think>{TEXT}[S]{CALLS}[/S]{TEXT}"
REQUEST = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "write", "parameters": {}}}],
}
USAGE = {"include_usage": True}


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    ("options", "is_serialized"),
    [
        ({}, True),
        ({"stream_options": USAGE}, True),
        ({"stream_options": USAGE, "n": 2}, True),
        ({"stream_options": USAGE, "include_reasoning": False}, True),
        ({"stream_options": USAGE, "stop": ["seven"]}, True),
        ({"echo": True}, True),
        ({"parallel_tool_calls": False}, True),
        ({"stream_options": {**USAGE, "continuous_usage_stats": True}}, True),
        ({"stream_options": {**USAGE, "continuous_usage_stats": True}, "n": 2}, True),
        ({"return_token_ids": True}, False),
        ({"logprobs": True, "stream_options": USAGE}, True),
        ({"logprobs": True, "top_logprobs": 1, "n": 2, "stop": ["seven"]}, True),
        ({"logprobs": True, "return_tokens_as_token_ids": True}, False),
        ({"logprobs": True, "include_reasoning": False}, None),  # only newer releases hide them
    ],
    ids=str,
)
def test_chunks_match_vllm(server, options, is_serialized, step):
    actual, expected, serialized_count = server.run_in_server(
        SCRIPTS,
        "stream_with_and_without_writer",
        api="chat",
        body=REQUEST | options | {"request_id": 'é"%d'},
        output=OUTPUT,
        step=step,
    )
    assert actual == expected
    assert is_serialized is None or (serialized_count > 0) == is_serialized


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize(
    "output",
    [OUTPUT, f"{TEXT}</think>", f"</think>{TEXT}", f"</think>[S]{CALLS}[/S]"],
    ids=["all", "reasoning", "content", "calls"],
)
def test_events_match_vllm(server, api, output, step):
    body = REQUEST_CONVERTERS[api](REQUEST | {"max_tokens": 1000})
    actual, expected, written_count = server.run_in_server(
        SCRIPTS, "stream_with_and_without_writer", api=api, body=body, output=output, step=step
    )
    assert actual == expected
    assert written_count > 0


@pytest.mark.since("0.29.0")
@pytest.mark.parametrize("api", APIS)
def test_active_stream_resets_keep_alive_timer(server, api):
    body = REQUEST_CONVERTERS[api](REQUEST | {"max_tokens": 1000})
    response, reset_times = server.run_in_server(
        SCRIPTS, "stream_with_keep_alives", api=api, body=body, output=f"</think>{TEXT * 3}"
    )
    assert response["content"] == TEXT * 3
    assert max(end - start for start, end in itertools.pairwise(reset_times)) == 5
