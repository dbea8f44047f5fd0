"""Tests of the responses-token-limit patch."""

import pytest

from kpatch.testing import plan
from tests.patches.harness import (
    EQUIVALENT_REWRITES,
    assert_drift,
    make_replacer,
    normalize_source,
    plan_modified_release,
    run_stock_and_patched,
)

PATCH = "responses-token-limit"
HANDLER, LOOP = "entrypoints/openai/responses/serving.py", "entrypoints/openai/engine/serving.py"
# The limit of each turn as (stock, patched), for a context of 1,000 tokens and a prompt of 100.
EXPECTED_LIMITS = {
    "no limit": ([900], [900]),
    "server": ([900], [50]),
    "server above the context": ([900], [900]),
    "request below the server": ([20], [20]),
    "request above the server": ([80], [50]),
    "platform": ([900], [30]),
    "second turn": ([900, 800], [50, 50]),
    "second turn, no limit": ([900, 800], [900, 800]),
}


@pytest.mark.long
def test_engine_receives_lowest_limit(tmp_path):
    results = run_stock_and_patched(
        PATCH, "0.15.1", "responses_limits.py", [HANDLER, LOOP], tmp_path
    )
    assert {
        name: (results["stock"][name], results["patched"][name]) for name in EXPECTED_LIMITS
    } == EXPECTED_LIMITS


@pytest.mark.parametrize(
    ("version", "status"), [("0.11.0", "pending"), ("0.16.0", "upstream"), ("0.36.0", "upstream")]
)
def test_state(version, status):
    assert plan(PATCH, version).status == status


@pytest.fixture(scope="module")
def patched_source():
    return plan(PATCH, "0.15.1").text(HANDLER)


@pytest.mark.parametrize("transform", EQUIVALENT_REWRITES)
def test_ignores_formatting(transform, patched_source, tmp_path):
    planned = plan_modified_release(PATCH, "0.15.1", HANDLER, tmp_path, transform)
    assert normalize_source(planned.text(HANDLER)) == normalize_source(patched_source)


@pytest.mark.parametrize(
    ("path", "transform", "fragments"),
    [
        (
            HANDLER,
            make_replacer("class OpenAIServingResponses(", "class ServingResponses("),
            ["`ServingR"],
        ),
        (HANDLER, make_replacer("= self.max_model_len - len(", "= self.room("), ["self.room("]),
        (HANDLER, make_replacer("available_tools = []", "default_max_tokens = 1"), ["found 2"]),
        (
            LOOP,
            make_replacer("sampling_params.max_tokens =", "limit ="),
            ["_generate_with_builtin_tools"],
        ),
    ],
)
def test_drift(path, transform, fragments, tmp_path):
    assert_drift(
        plan_modified_release(PATCH, "0.15.1", path, tmp_path, transform), path, *fragments
    )
