"""Concurrent requests with wrong draft tokens, too few cache blocks, and client disconnects.

At every step the worker calls the cache kernel on the scheduler's slots, and asserts the bytes.
"""

import json
import time

import pytest

from kpatch.patches.kimi.checks.harness.builders import APIS, build_user_message
from tests.patches.kimi.on_engine.builders import (
    FORMAT,
    TOOLS,
    format_call,
    format_section,
    get_calls,
    map_concurrently,
    send_all_variants,
)

pytestmark = pytest.mark.long


def test_responses_are_correct_after_preemption(engine):
    def check_response(seed):
        reasoning, value = "hm " * (200 + seed) + "ok", {"city": "far " * (900 - seed)}
        is_call, text = seed % 4 > 0, json.dumps(value)
        output = format_section(format_call(arguments=text)) if is_call else text
        actual = engine.send_request(
            f"{reasoning}</think>No!\0{output}",
            api=APIS[seed % 3] if is_call else "chat",
            stream=seed % 2 == 0,
            script_options={"draft_error_rate": 0.2, "seed": seed, "delay": 0.004},
            messages=[build_user_message(str(seed))],
            max_tokens=4000,
            **(
                {"tools": TOOLS, "tool_choice": "required"}
                if is_call
                else {"response_format": FORMAT}
            ),
        )
        expected = (None, [("weather", value)]) if is_call else (text, [])
        assert (actual["reasoning"], actual["content"], get_calls(actual)) == (reasoning, *expected)

    names = ("num_preemptions", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    before = [engine.get_metric(f"{name}_total") for name in names]
    map_concurrently(check_response, range(8))  # any four of these requests exceed the cache
    after = [engine.get_metric(f"{name}_total") for name in names]
    preempted, drafted, accepted = (new - old for old, new in zip(before, after, strict=True))
    assert preempted > 0
    assert 0 < accepted < drafted


def test_disconnect_aborts_request(engine):
    output = "Hm.</think>" + format_section(
        format_call(arguments=json.dumps({"city": "far " * 1500}))
    )

    def disconnect_after_lines(line_count):
        options = {"stream": True, "manner": {"delay": 0.05}, "max_tokens": 6000}
        with engine.start_request(
            output, api=APIS[line_count % 3], tools=TOOLS, **options
        ) as response:
            for _ in range(line_count):
                response.readline()

    before = engine.get_metric("generation_tokens_total")
    map_concurrently(disconnect_after_lines, range(0, 60, 5))
    deadline = time.monotonic() + 120
    while engine.get_metric("num_requests_running") + engine.get_metric("num_requests_waiting"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert engine.get_metric("generation_tokens_total") - before < 12 * 1000
    assert send_all_variants(engine, f"Hm.{format_section()}", tools=TOOLS)[2] == [
        ("weather", {"city": "Paris"})
    ]
