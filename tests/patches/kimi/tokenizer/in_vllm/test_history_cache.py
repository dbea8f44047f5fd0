"""A server gives the same prompts and errors with the history cache as without it.

KIMI_TOKENIZER, KIMI_K2_6_TEMPLATE and KIMI_K3_TOKENIZER name directories with Moonshot's files,
which replace the fakes. KPATCH_SEED_COUNT sets the number of random conversations.
"""

import contextlib
import json
import logging
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import vllm
from random_chats import TOOLS, generate_requests
from tokenizer_helpers import forbid_log_messages
from vision import add_vision, build_image_message
from vllm._kpatch.kimi.runtime.prompt import message_merging
from vllm._kpatch.kimi.runtime.prompt.history_cache import chunks, locality, rendering
from vllm.renderers.params import TokenizeParams

from patches.kimi.checks.fake_tokenizer import k3_model
from patches.kimi.checks.fake_tokenizer import model as k2_model
from patches.kimi.checks.harness import asgi_client, k3_builders
from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import APIS
from patches.kimi.checks.harness.fake_engine import Output
from patches.kimi.checks.harness.scripted import open_scripted_server, run_coroutine

K2_DIRECTORY, K3_DIRECTORY = map(os.environ.get, ("KIMI_TOKENIZER", "KIMI_K3_TOKENIZER"))
HAS_K3 = Path(vllm.__file__).with_name("renderers").joinpath("kimi_k3.py").exists()
SPLIT_TEMPLATE = Path(__file__).with_name("split_template.jinja").read_text()
MODELS = ["k2.5", "k2.6"] if K2_DIRECTORY else ["k2"]
MODELS += (["k3", "k3.first"] if K3_DIRECTORY else ["k3"]) * HAS_K3


@contextlib.contextmanager
def open_k2_server(directory, name):
    k2_model.write_model(directory, K2_DIRECTORY and Path(K2_DIRECTORY))
    template = directory / "chat_template.jinja"
    digests = locality.REVIEWED_STRUCTURE_DIGESTS
    if name == "k2.6":
        shutil.copy(Path(os.environ["KIMI_K2_6_TEMPLATE"], template.name), template)
    elif name == "k2":
        template.write_text(SPLIT_TEMPLATE)
        digests = {locality.compute_structure_digest(SPLIT_TEMPLATE)}
    with (
        mock.patch.object(locality, "REVIEWED_STRUCTURE_DIGESTS", digests),
        open_scripted_server(add_vision(directory)) as server,
    ):
        yield server


@contextlib.contextmanager
def open_k3_server(directory, name):
    k3_model.write_model(directory, K3_DIRECTORY and Path(K3_DIRECTORY))
    if K3_DIRECTORY:
        for file_name in ("tokenization_kimi.py", "tokenizer_config.json"):
            shutil.copy(Path(K3_DIRECTORY, file_name), directory)
        encoder = Path(K3_DIRECTORY, f"encoding_k3.py{name.removeprefix('k3')}")
        shutil.copy(encoder, directory / "encoding_k3.py")
    parsers = dict.fromkeys(("reasoning", "tool"), k3_builders.PARSER)
    with open_scripted_server(directory, flags=k3_builders.FLAGS, **parsers) as server:
        digests = locality.get_encoder_digests(server.components.core.llm.renderer.tokenizer)
        assert (digests <= locality.REVIEWED_ENCODER_DIGESTS) == bool(K3_DIRECTORY)
        with mock.patch.object(locality, "REVIEWED_ENCODER_DIGESTS", digests):
            yield server


@pytest.fixture(scope="module", params=MODELS)
def server(request, tmp_path_factory):
    open_server = open_k3_server if request.param.startswith("k3") else open_k2_server
    with open_server(tmp_path_factory.mktemp("model"), request.param) as server:
        yield server


@pytest.fixture(autouse=True)
def cache_messages():
    """Start with new caches. A message that a test does not remove is a disabled cache."""
    rendering._get_history_cache.cache_clear()
    with forbid_log_messages(rendering.logger, logging.INFO) as messages:
        yield messages


def send_request(server, api, body):
    """Return the prompt's ids and the response, or the error. Also return the rendered count."""
    server.components.core.set_script(Output("Ok"))
    body = {"model": "kimi", **REQUEST_CONVERTERS[api]({"max_tokens": 20, **body})}
    merge = message_merging.merge_assistant_turns
    with mock.patch.object(message_merging, "merge_assistant_turns", side_effect=merge) as spy:
        try:
            status, text = run_coroutine(
                asgi_client.send_asgi_request(server.components.app, asgi_client.PATHS[api], body)
            )
        except Exception as error:  # older releases re-raise it after sending the response
            status, text = 500, str(error)
    message_count = max((len(call.args[0]) for call in spy.call_args_list), default=0)
    if status != 200:
        return (status, text), message_count
    usage = json.loads(text)["usage"]
    return (list(server.components.core.request.prompt_token_ids), usage), message_count


def assert_matches_full_rendering(server, api, body):
    """Return the number of messages that were rendered with the cache, and without it."""
    actual, message_count = send_request(server, api, body)
    with mock.patch.object(rendering, "_get_history_cache", return_value=None):
        expected, full_count = send_request(server, api, body)
    assert actual == expected
    return message_count, full_count


def build_body(turn_count, **options):
    messages = [{"role": "user", "content": "Task"}]
    for index in range(turn_count):
        call = {"id": f"call_{index}", "function": {"name": "read", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"},
        ]
    return {"messages": messages, "tools": TOOLS, **options}


@pytest.mark.parametrize("api", APIS)
def test_random_conversations_match_full_rendering(server, api, monkeypatch):
    monkeypatch.setattr(chunks, "MIN_CHUNK_LENGTH", 2)
    render_sections, cached_counts = rendering.HistoryCache._render_sections, []

    async def compare_sections(self, render, *arguments):
        if result := await render_sections(self, render, *arguments):
            (conversation,), (prompt,) = await render()
            is_equal = (result[0], result[1].get("prompt")) == (conversation, prompt.get("prompt"))
            cached_counts.append(result[2] if is_equal else None)
        return result

    monkeypatch.setattr(rendering.HistoryCache, "_render_sections", compare_sections)
    seed_count = int(os.environ.get("KPATCH_SEED_COUNT") or 4)
    for seed in range(seed_count):
        for body in generate_requests(random.Random(f"{api}{seed}"), 15, build_image_message):
            assert_matches_full_rendering(server, api, body)
    assert None not in cached_counts
    assert sum(map(bool, cached_counts)) > 2 * seed_count


@pytest.mark.parametrize("api", APIS)
def test_next_turn_renders_only_new_messages(server, api):
    for turn_count in (100, 101):  # the first use of the cache is compared with the full rendering
        assert min(assert_matches_full_rendering(server, api, build_body(turn_count))) > 200
    assert assert_matches_full_rendering(server, api, build_body(102)) == (15, 205)


def test_cache_salt_separates_tenants(server):
    for salt, is_cached in (
        ("one", False),
        ("one", False),
        ("one", True),
        ("two", False),
        (None, False),
    ):
        _, count = send_request(server, "chat", build_body(40, cache_salt=salt))
        assert (count < 40) == is_cached


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_prompt_tokens": 50},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_apply_to_complete_prompt(server, options):
    for turn_count in (40, 41, 42):
        assert_matches_full_rendering(server, "chat", build_body(turn_count, **options))


def test_echo_does_not_disable_cache_for_other_requests(server, cache_messages):
    for options in ({"echo": True}, {}):
        for turn_count in (40, 41, 42):
            body = build_body(turn_count, **options)
            message_count, _ = assert_matches_full_rendering(server, "chat", body)
    assert message_count < 40
    cache_messages[:] = (message for message in cache_messages if "`echo`" not in message)


def test_length_limit_applies_to_complete_prompt(server, monkeypatch):
    for _ in range(2):
        (ids, _), _ = send_request(server, "chat", build_body(40))
    for excess in (0, 1):
        monkeypatch.setattr(TokenizeParams, "max_input_tokens", len(ids) - excess)
        message_count, _ = assert_matches_full_rendering(server, "chat", build_body(40))
        assert (message_count > 80) == bool(excess)


def test_unreviewed_format_is_rendered_in_full(server, cache_messages, monkeypatch):
    monkeypatch.setattr(locality, "REVIEWED_STRUCTURE_DIGESTS", set())
    monkeypatch.setattr(locality, "REVIEWED_ENCODER_DIGESTS", set())
    for turn_count in (40, 41, 42):
        assert min(assert_matches_full_rendering(server, "chat", build_body(turn_count))) > 80
    assert "does not know" in cache_messages.pop()


def test_cache_is_disabled_if_other_code_reads_all_messages(server, cache_messages, monkeypatch):
    merge = message_merging.merge_assistant_turns

    def merge_and_count(messages, **options):
        first, *others = merge(messages, **options)
        return [{**first, "content": f"{len(messages)} messages"}, *others]

    send_request(server, "chat", build_body(40))
    monkeypatch.setattr(message_merging, "merge_assistant_turns", merge_and_count)
    for turn_count in (41, 42):
        assert min(assert_matches_full_rendering(server, "chat", build_body(turn_count))) > 80
    assert "differs from its complete rendering" in cache_messages.pop()
