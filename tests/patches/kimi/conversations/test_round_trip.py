"""Test that every response is valid as history, in seeded random conversations."""

import json
import random

import pytest

from tests.harness.serving import ALL_TOKENS, APIS, expand_markers

from .agent import build_first_request, build_next_request, post_request

CONVERSATION_COUNT, TURN_COUNT = 8, 4
WORDS = ["Plan", "so", " ", "\n", "é", "天气", "🙂", '"', "\\", "{", "}", "<", "a b", "1.50", "."]
FRAGMENTS = [
    *("[S]", "[/S]", "[C]", "[A]", "[/C]", "<think>", "</think>", "</think>", "[C]call_1[A]"),
    *("[S][C]functions.weather:0[A]", "[C]functions.other:9[A]", "[C]weather[A]", "{}", "[1]"),
    *('{"a": NaN}', '{"a": "\\ud83d"}', '{"a": 1e999}', '{"a": ', '"{}"', "null", *WORDS),
]


def generate_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(0, 4))) + "x"


def generate_value(rng, depth=0):
    generators = [generate_text, lambda rng: rng.choice([0, -7, 1.5, True, None])]
    if depth < 2:
        generators.append(
            lambda rng: [generate_value(rng, depth + 1) for _ in range(rng.randint(0, 2))]
        )
    return rng.choice(generators)(rng)


def generate_arguments(rng, api):
    """Return random tool call arguments as JSON text.

    /v1/messages carries arguments as objects, so only the chat template's own JSON formatting
    survives a round trip through that API.
    """
    styles = [{"separators": (",", ":")}, {"indent": 2}, {"ensure_ascii": True}]
    style = rng.choice([{}, *styles]) if api != "messages" else {}
    values = {f"k{9 - n}": generate_value(rng) for n in range(rng.randint(0, 3))}
    return json.dumps(values, **{"ensure_ascii": False, **style})


def generate_valid_turn(rng, api, call_indexes):
    names = rng.choices(["weather", "fs.read-file"], k=rng.randint(1, 3))
    calls = (
        f"[C]functions.{name}:{next(call_indexes)}[A]{generate_arguments(rng, api)}[/C]"
        for name in names
    )
    reasoning, content = (
        rng.choice(["", generate_text(rng), generate_text(rng)]) for _ in range(2)
    )
    return f"{reasoning}</think>{content}[S]{''.join(calls)}[/S]"


def generate_malformed_turn(rng, api):
    """Return random fragments, or a valid turn that is truncated at a random offset."""
    if rng.random() < 0.5:
        return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12)))
    valid_turn = generate_valid_turn(rng, api, iter(range(3)))
    return valid_turn[: rng.randint(1, len(valid_turn))]


def continue_conversation(rng, api, body, response):
    """Return the next request. For Responses, it may refer to history that the server stores."""
    next_body = build_next_request(api, body, response)
    history_mode = (
        rng.choice(["items", "references", "previous"]) if api == "responses" else "items"
    )
    if history_mode == "items":
        return next_body
    new_items = next_body["input"][len(body["input"]) + len(response["output"]) :]
    if history_mode == "previous":
        return {**body, "previous_response_id": response["id"], "input": new_items}
    references = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    return {**body, "input": [*body["input"], *references, *new_items]}


@pytest.mark.parametrize("api", APIS)
def test_valid_turn_extends_previous_prompt(server, api):
    for seed in range(CONVERSATION_COUNT):
        rng, call_indexes = random.Random(seed), iter(range(99))
        body, expected_prefix = build_first_request(api), ""
        for _ in range(TURN_COUNT):
            output = generate_valid_turn(rng, api, call_indexes)
            response = post_request(
                server, api, body, output, step=rng.choice([None, 3, ALL_TOKENS])
            )
            assert response.status == 200, (seed, response.body)
            assert response.prompt[: len(expected_prefix)] == expected_prefix, seed
            expected_prefix = f"{response.prompt}{expand_markers(output)}<|im_end|>"
            body = continue_conversation(rng, api, body, response.body)


@pytest.mark.parametrize("api", APIS)
def test_any_response_is_accepted_as_history(server, api):
    for seed in range(2 * CONVERSATION_COUNT):
        rng, body = random.Random(seed), build_first_request(api)
        for _ in range(TURN_COUNT):
            output, finish = generate_malformed_turn(rng, api), rng.choice(["stop", "length"])
            response = post_request(
                server, api, body, output, finish, rng.choice([None, 3, ALL_TOKENS])
            )
            assert response.status == 200, (seed, output, response.body)
            assert "assistant: <think></think>" not in response.turns, seed
            body = continue_conversation(rng, api, body, response.body)
