"""Compares stock and patched handlers of the newest release on random malformed outputs.

KPATCH_DIFFERENTIAL_SEEDS sets the number of outputs for each format.
"""

import itertools
import json
import os
import random
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.builders import APIS, build_tool, build_user_message
from tests.harness.serving import Server
from tests.patches.kimi.conftest import SERVED_RELEASES
from tests.support import copy_release

from .formats import K2, K3, TOOL_NAMES, WORD

pytestmark = pytest.mark.parametrize(
    "version",
    [
        pytest.param(version, marks=pytest.mark.xdist_group(f"kimi-{version}"))
        for version in SERVED_RELEASES[:1]
        if tuple(map(int, version.split("."))) >= (0, 27)
    ],
    indirect=True,
)

IN_SERVER = Path(__file__).with_name("in_server.py")
SEED_COUNT = int(os.environ.get("KPATCH_DIFFERENTIAL_SEEDS", "150"))
FINISH_REASONS = {"stop": 8, "length": 2, "repetition": 3, "abort": 1, "error": 1}  # with weights
SERVER_SETTINGS = {K2: {}, K3: {"k3": {}}}
TOOLS = [build_tool(name, text={"type": "string"}) for name in TOOL_NAMES]


@pytest.fixture(scope="module")
def stock_server(version, tmp_path_factory):
    with Server(version, copy_release(version, tmp_path_factory.mktemp("stock"))) as server:
        yield server


def build_case(model_format, seed):
    rng, numbers = random.Random(seed), itertools.count()

    def get_words():
        return [f" w{next(numbers)}x" for _ in range(rng.randint(1, 3))]

    atoms = model_format.build_atoms(get_words, rng.sample(TOOL_NAMES, rng.randrange(3)))
    for _ in range(rng.randrange(5)):
        insertion = rng.choice(model_format.markers if rng.random() < 0.8 else [" ", "\n", "\n\n"])
        atoms.insert(rng.randint(0, len(atoms)), insertion)
    if rng.random() < 0.4:
        del atoms[rng.randint(1, len(atoms)) :]
    tools = rng.choice([[], TOOLS[:1], TOOLS, TOOLS])
    return {
        "api": rng.choice(APIS),
        "request": {"messages": [build_user_message("Hi")], "max_tokens": 999}
        | ({"tools": tools} if tools else {}),
        "output": "".join(atoms),
        "finish": rng.choices(list(FINISH_REASONS), list(FINISH_REASONS.values()))[0],
        "step": rng.choice([None, None, 1, 3, 8]),
    }


def get_delivered_words(response):
    return set() if "error" in response else set(WORD.findall(json.dumps(response)))


def find_violations(model_format, case, stock, patched):
    output, finish, api = case["output"], case["finish"], case["api"]
    must_fail = finish == "error" or (finish == "abort" and api != "chat")
    if must_fail or "error" in patched:
        if must_fail != ("error" in patched):
            yield "expected an error if and only if the engine failed"
        return

    droppable = model_format.get_droppable_words(output, "tools" in case["request"])
    calls = patched["tool_calls"]
    if (
        api == "messages"
        and not case["step"]
        and calls
        and patched["finish_reason"] != "tool_calls"
    ):
        # The input object of a truncated call has only its complete values.
        droppable |= set(WORD.findall(output[output.index(calls[0]["name"]) :]))
    if missing := get_delivered_words(stock) - get_delivered_words(patched) - droppable:
        yield f"words that only stock delivers: {sorted(missing)}"
    after_reasoning = output.partition(model_format.reasoning_end)[2]
    if model_format is K2 and set(WORD.findall(after_reasoning)) & set(
        WORD.findall(patched["reasoning"] or "")
    ):
        yield "the reasoning continues after its end marker"

    generated_names = iter(model_format.get_generated_names(output))
    if not all(call["name"] in generated_names for call in calls):
        yield "the model did not write this call"
    if finish != "stop" and patched["finish_reason"] != (finish if api == "chat" else "length"):
        yield "the finish reason is not passed on"
    if patched["finish_reason"] == "tool_calls":
        runnable = [call for call in calls if call["id"] not in patched["incomplete_ids"]]
        if not all(model_format.is_complete(output, call) for call in runnable):
            yield "the client is asked to run an incomplete call"


@pytest.mark.parametrize("model_format", [K2, K3])
def test_no_lost_text_or_invented_calls(server, stock_server, model_format):
    cases = [build_case(model_format, seed) for seed in range(SEED_COUNT)]
    stock_responses, patched_responses = (
        instance.run_in_server(
            IN_SERVER, "get_responses", SERVER_SETTINGS[model_format], cases=cases
        )
        for instance in (stock_server, server)
    )
    # Without enough text and calls, the comparison would be vacuous.
    for responses in (stock_responses, patched_responses):
        assert sum(bool(get_delivered_words(response)) for response in responses) > SEED_COUNT / 2
        assert (
            sum(response.get("finish_reason") == "tool_calls" for response in responses)
            > SEED_COUNT / 20
        )
    violations = [
        f"seed {seed}: {violation}: {case} -> {patched}"
        for seed, (case, stock, patched) in enumerate(
            zip(cases, stock_responses, patched_responses, strict=True)
        )
        for violation in find_violations(model_format, case, stock, patched)
    ]
    assert not violations, "\n".join(violations)
