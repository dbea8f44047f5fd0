"""For seeded random schemas, the mask allows all valid values and only valid values."""

import random

import jsonschema
import pytest

from tests.patches.kimi.on_engine.builders import (
    build_tool,
    format_call,
    format_section,
    get_calls,
    map_concurrently,
)
from tests.patches.kimi.on_engine.random_json import serialize_randomly
from tests.patches.kimi.on_engine.schema_generator import SchemaGenerator

pytestmark = pytest.mark.long

SEEDS = range(80)


def test_random_sampling_gives_valid_calls(engine):
    def check_random_calls(seed):
        schema = SchemaGenerator(seed).make_tool().schema
        request = {"tools": [build_tool(f"f{seed}", schema)], "tool_choice": "required"}
        request["parallel_tool_calls"] = seed % 5 == 0
        for attempt, rate in enumerate((0.75, 0.4)):  # a random walk can reach max_tokens
            script_options = {
                "random_token_rate": rate,
                "draft_error_rate": 0.5,
                "seed": seed * 10 + attempt,
            }
            response = engine.send_request(
                "Hm.</think>", script_options=script_options, max_tokens=400, **request
            )
            is_truncated = response["finish_reason"] == "length"
            finished = response["tool_calls"][: -1 if is_truncated else None]
            for name, arguments in get_calls({"tool_calls": finished}):
                assert name == f"f{seed}"
                jsonschema.Draft202012Validator(schema).validate(arguments)
            if finished:
                return True
        return False

    assert sum(map_concurrently(check_random_calls, SEEDS, thread_count=12)) >= 42
    assert not [seed for seed in SEEDS if f"'f{seed}' is looser" in engine.log]


def test_valid_call_is_not_masked(engine):
    def check_valid_calls(seed):
        schema, make_value = SchemaGenerator(seed).make_tool()
        values = [make_value(), make_value()]
        for value in values:
            jsonschema.Draft202012Validator(schema).validate(value)
        texts = [serialize_randomly(value, random.Random(seed)).strip() for value in values]
        output = "Hm.</think>" + format_section(
            *(format_call(f"f{seed}", t, n) for n, t in enumerate(texts))
        )
        response = engine.send_request(
            output, tools=[build_tool(f"f{seed}", schema, strict=True)], max_tokens=3000
        )
        assert [tool_call["arguments"] for tool_call in response["tool_calls"]] == texts, seed

    map_concurrently(check_valid_calls, SEEDS, thread_count=12)
