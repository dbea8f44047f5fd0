"""Test that the patches do not change the responses of other models' parsers."""

import pytest

from tests.harness.serving import ALL_TOKENS, APIS, Server, build_user_message
from tests.patches.kimi.conftest import SERVED_RELEASES
from tests.support import copy_release

CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
OTHER_PARSERS = [
    ({"reasoning": "qwen3", "tool": "hermes"}, f"Hm.</think>Now.<tool_call>{CALL}</tool_call>"),
    ({"reasoning": "deepseek_r1", "tool": "pythonic"}, 'Hm.</think>[get_weather(city="Oslo")]'),
]
PREVIOUS_CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "write", "arguments": "{}"},
}
HISTORY = [
    build_user_message("Hi"),
    {"role": "assistant", "content": "", "tool_calls": [PREVIOUS_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "done"},
]


def iter_responses(server):
    """Yield the prompt and the parsed choice of each request, or "failed" if the request fails.

    Tool call ids are omitted, because vLLM generates them randomly.
    """
    for settings, output in OTHER_PARSERS:
        for api in APIS:
            for text, finish in ((output, "stop"), ("Hm.", "length")):
                for step in (None, 1, ALL_TOKENS):
                    options = {"api": api, "step": step, "finish": finish, "messages": HISTORY}
                    try:
                        response = server.send_request(text, settings=settings, **options)
                    except AssertionError:
                        yield "failed"
                        continue
                    (choice,) = response["choices"]
                    calls = [(call["name"], call["arguments"]) for call in choice["tool_calls"]]
                    yield response["prompt"], {**choice, "tool_calls": calls}


@pytest.mark.parametrize(
    "version",
    [
        pytest.param(release, marks=pytest.mark.xdist_group(f"kimi-{release}"))
        for release in SERVED_RELEASES[:1]
    ],
    indirect=True,
)
def test_other_parsers_match_stock(server, version, tmp_path):
    with Server(version, copy_release(version, tmp_path)) as stock:
        expected = list(iter_responses(stock))
    prompt, first_choice = expected[0]
    assert "call_1" in prompt
    assert first_choice["tool_calls"] == [("get_weather", '{"city": "Oslo"}')]
    assert list(iter_responses(server)) == expected
