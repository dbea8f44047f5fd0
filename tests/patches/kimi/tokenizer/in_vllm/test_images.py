"""Tests for K2.5 and K2.6, whose prompts pass through a multimodal processor."""

import os
import random
from unittest import mock

import pytest
from random_text import generate_plain_text
from vision import add_vision, build_image_message

from patches.kimi.checks.call_counters import count_tokenizer_calls
from patches.kimi.checks.fake_tokenizer.model import write_model
from patches.kimi.checks.harness.builders import build_user_message
from patches.kimi.checks.harness.scripted import open_scripted_server


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started_servers = []
    for enable_value in "01":
        model = add_vision(write_model(tmp_path_factory.mktemp("model")))
        with (
            mock.patch.dict(os.environ, KPATCH_TOKENIZER=enable_value),
            open_scripted_server(model, reasoning=None, tool=None) as server,
        ):
            server.send_request("chat", "Ok")
            started_servers.append(server)
    return started_servers


@pytest.mark.parametrize(
    ("build_message", "placeholder_count"), [(build_user_message, 0), (build_image_message, 64)]
)
def test_fast_path_ids_match_stock(build_message, placeholder_count, servers):
    history = [build_message(generate_plain_text(random.Random(placeholder_count), 5000))]
    for is_first_turn in (True, False):
        for server in servers:
            with count_tokenizer_calls() as counters:
                prompt = server.send_request("chat", "Ok", messages=history).prompt
        expected, actual = (
            list(server.components.core.request.prompt_token_ids) for server in servers
        )
        assert actual == expected
        assert prompt.count("<|media_pad|>") == placeholder_count
        assert counters.slow_path_chars < 100
        assert counters.encoded_chars > 4000 if is_first_turn else counters.encoded_chars < 100
        history += [{"role": "assistant", "content": "Ok"}, build_user_message("More")]


def test_direct_processor_call_uses_fast_path(servers):
    text = generate_plain_text(random.Random(1), 5000)
    stock_processor, patched_processor = (
        server.components.core.llm.renderer.mm_processor.info.get_hf_processor()
        for server in servers
    )
    expected = stock_processor(text=text)["input_ids"]
    patched_processor(text=text)
    with count_tokenizer_calls() as counters:
        assert patched_processor(text=text)["input_ids"] == expected
    assert counters.slow_path_chars == 0
