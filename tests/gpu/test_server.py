"""`vllm serve` with the real sampler and n-gram drafts. Stock results are printed as a baseline."""

import contextlib
import json
import socket

import pytest

from tests.harness.real_engine.server import PARSERS

from .client import CONSTRAINTS, ChatClient

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.xdist_group("gpu")]

REQUEST_COUNT = 64
# The n-gram proposer copies its drafts from the prompt. These drafts are accepted up to a marker or
# a masked token, and rejected after it.
PROMPT = 'I need the weather. functions.get_weather\n{"city": "Oslo"} Is it cold?'
SPECULATIVE_CONFIG = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def clients(installs, model_directory):
    """A client of the stock server and a client of the patched server."""
    command = [
        *("vllm.entrypoints.cli.main", "serve", model_directory, *PARSERS),
        *("--served-model-name=kimi", "--host=127.0.0.1", "--trust-remote-code"),
        *(f"--kv-cache-memory-bytes={2**30}", "--gpu-memory-utilization=0.05"),
        *(f"--max-num-seqs={REQUEST_COUNT}", "--max-cudagraph-capture-size=80"),
        f"--speculative-config={json.dumps(SPECULATIVE_CONFIG)}",
    ]
    servers, chat_clients = {}, {}
    with contextlib.ExitStack() as stack:
        for name, install in installs.items():
            port = find_free_port()
            server = install.start_module("server", *command, f"--port={port}")
            servers[name] = stack.enter_context(server)
            client = ChatClient(f"http://127.0.0.1:{port}", PROMPT)
            chat_clients[name] = stack.enter_context(contextlib.closing(client))
        for name, server in servers.items():
            server.wait_until(chat_clients[name].is_healthy)
        assert "cache kernels passed their self-check" in servers["patched"].read_log()
        yield chat_clients


@pytest.mark.parametrize("stream", [False, True])
def test_readme_call_is_delivered(clients, stream):
    results = {name: client.request_weather_call(stream=stream) for name, client in clients.items()}
    print(f"\nThe README's call with {stream=}: {results}", end="")
    assert results["patched"] == ("tool_calls", [("get_weather", '{"city": "Oslo"}')])


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_finished_calls_are_valid(clients, constraint):
    outcomes = {}
    for name, client in clients.items():
        outcomes[name] = client.count_outcomes(constraint, REQUEST_COUNT)
        print(f"\n{name}, {constraint} tool calls: {dict(outcomes[name])}", end="")
    assert outcomes["patched"].keys() <= {"valid", "truncated"}
    assert outcomes["patched"]["valid"] > REQUEST_COUNT / 2


def test_drafts_are_accepted_and_rejected(clients):
    client = clients["patched"]
    client.request_weather_call(stream=False)
    draft_count = client.get_metric("spec_decode_num_draft_tokens_total")
    accepted_count = client.get_metric("spec_decode_num_accepted_tokens_total")
    print(f"\npatched: {accepted_count:.0f} of {draft_count:.0f} draft tokens accepted", end="")
    assert 0 < accepted_count < draft_count
