"""Compare a server that has the patch enabled with one that has it disabled."""

import asyncio
import json
import os
import random
from unittest import mock

import pytest
from random_text import generate_plain_text, generate_text, get_markers

from patches.kimi.checks.call_counters import count_tokenizer_calls
from patches.kimi.checks.fake_tokenizer.model import write_model
from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import APIS, build_user_message
from patches.kimi.checks.harness.fake_engine import Output
from patches.kimi.checks.harness.scripted import open_scripted_server, run_coroutine

PATHS = {**asgi_client.PATHS, "tokenize": "/tokenize", "completions": "/v1/completions"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started_servers = []
    for enable_value in "01":
        model = write_model(tmp_path_factory.mktemp("model"))
        with (
            mock.patch.dict(os.environ, KPATCH_TOKENIZER=enable_value),
            open_scripted_server(model, reasoning=None, tool=None) as server,
        ):
            server.send_request("chat", "Ok")
            started_servers.append(server)
    return started_servers


def build_request_body(api, text, **options):
    if api == "completions":
        return {"model": "kimi", "prompt": text, **options}
    return {
        "model": "kimi",
        **REQUEST_CONVERTERS.get(api, dict)({"messages": [build_user_message(text)], **options}),
    }


def request_prompt_ids(server, api, text, **options):
    """Send a request, and return its prompt token ids, or the error if it is rejected."""
    server.components.core.set_script(Output("Ok"))
    try:
        status, response_text = run_coroutine(
            asgi_client.send_asgi_request(
                server.components.app, PATHS[api], build_request_body(api, text, **options)
            )
        )
    except ValueError as error:  # older releases re-raise it after sending the response
        return str(error)
    if status != 200:
        return status, json.loads(response_text)["error"]["message"]
    if api == "tokenize":
        return json.loads(response_text)["tokens"]
    return list(server.components.core.request.prompt_token_ids)


@pytest.mark.parametrize("api", PATHS)
def test_fast_path_ids_match_stock(api, servers, stock_tokenizer):
    stock_server, patched_server = servers
    rng = random.Random(api)
    for _ in range(5):
        text = generate_text(rng, get_markers(stock_tokenizer), 200, surrogates=False)
        expected = request_prompt_ids(stock_server, api, text)
        with count_tokenizer_calls() as first_counters:
            assert request_prompt_ids(patched_server, api, text) == expected
        with count_tokenizer_calls() as second_counters:
            assert request_prompt_ids(patched_server, api, text) == expected
        assert len(expected) > 200
        assert first_counters.slow_path_chars < 20 < first_counters.encoded_chars
        assert second_counters.encoded_chars < 20


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_truncation_and_errors_match_stock(api, servers):
    text = generate_plain_text(random.Random(1), 3000)
    for prompt, options in [
        (text, {"truncate_prompt_tokens": 50}),
        (text, {"truncate_prompt_tokens": -1}),
        (text, {"truncate_prompt_tokens": 50, "truncation_side": "left"}),
        (text, {"max_tokens": 262_000}),
        (text, {"add_special_tokens": True}),
        ("a \ud83d b", {}),
    ]:
        expected, actual = (
            request_prompt_ids(server, api, prompt, **options) for server in servers
        )
        assert actual == expected


@pytest.mark.parametrize("api", PATHS)
def test_cache_isolation_matches_engine_cache_salt(api, servers):
    """Some releases' /v1/messages has no `cache_salt`."""
    server, text = servers[1], f"{api} " * 300
    for salt in ("one", "two"):
        with count_tokenizer_calls() as counters:
            request_prompt_ids(server, api, text, cache_salt=salt)
        if api != "messages" or server.components.core.request.cache_salt:
            assert counters.encoded_chars >= len(text)


def test_concurrent_requests_use_separate_salts(servers):
    """Older releases tokenize concurrent requests as one batch."""
    app, text = servers[1].components.app, "together " * 300

    async def send_requests(salts):
        options = {"truncate_prompt_tokens": 9000, "truncation_side": "left"}
        bodies = [build_request_body("chat", text, cache_salt=salt, **options) for salt in salts]
        responses = await asyncio.gather(
            *(asgi_client.send_asgi_request(app, PATHS["chat"], body) for body in bodies)
        )
        assert {status for status, _ in responses} == {200}

    for salts, new_salt_count in [("abc", 3), ("cdab", 1)]:
        with count_tokenizer_calls() as counters:
            run_coroutine(send_requests(salts))
        assert counters.encoded_chars // len(text) == new_salt_count
        assert counters.slow_path_chars < len(text)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("step", [None, 1, 4])
def test_output_text_matches_stock(api, step, servers, stock_tokenizer):
    rng = random.Random(f"{api}{step}")
    output = generate_text(rng, get_markers(stock_tokenizer), 40, surrogates=False).replace(
        "<|im_end|>", ""
    )
    for options in ({}, {"stop": [output[-30:-27]]}, {"skip_special_tokens": False}):
        expected, actual = (
            server.send_request(api, output, step=step, **options) for server in servers
        )
        assert actual.normalized == expected.normalized
        assert actual.normalized["content"]
