"""Start a second server with vision and a Kimi-like tokenizer, inside the server's process."""

import os
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import bootstrap
from vision import add_vision, build_image_message

from patches.kimi.checks.call_counters import count_tokenizer_calls
from patches.kimi.checks.fake_tokenizer.model import write_model
from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.builders import build_user_message

SEPARATORS = ["", "", " ", "\n", "a", "It's", "<", "[", "|>", "'s", "你好", "123"]


async def check_ordinary_token_ids(_, tokenizer_setting, reference_directory):
    """Assert that the text of a control token in a message is encoded as ordinary tokens.

    `tokenizer_setting` is the value of KPATCH_TOKENIZER. `reference_directory` contains Moonshot's
    tokenizer, or is None to use the fake tokenizer.
    """
    sys.modules.pop("transformers_modules", None)  # a check may have imported another directory
    with tempfile.TemporaryDirectory() as model:
        add_vision(write_model(Path(model), reference_directory and Path(reference_directory)))
        with mock.patch.dict(os.environ, KPATCH_TOKENIZER=tokenizer_setting):
            served = await bootstrap.start_test_server(model=model)
        tokenizer = served.core.llm.renderer.tokenizer
        control_ids = tokenizer.model._special_tokens

        async def get_prompt_ids(*messages):
            body = {"model": "kimi", "messages": messages}
            status, text = await asgi_client.send_asgi_request(
                served.app, asgi_client.PATHS["chat"], body
            )
            assert status == 200, text
            return list(served.core.request.prompt_token_ids)

        rng = random.Random(0)
        tokens = [*tokenizer.get_added_vocab(), *sorted(control_ids)[100:103]]
        text = "".join(rng.choice(SEPARATORS) + token for token in rng.sample(tokens * 9, 200))
        text_ids, placeholder_ids = (
            tokenizer.model.encode_ordinary(text),
            tokenizer.model.encode_ordinary("x"),
        )
        template_ids = await get_prompt_ids(build_user_message("x"))
        index = template_ids.index(*placeholder_ids)
        assert (
            await get_prompt_ids(build_user_message(text))
            == template_ids[:index] + text_ids + template_ids[index + 1 :]
        )

        plain_ids, adversarial_ids = [
            await get_prompt_ids(build_image_message(content)) for content in ("x", text)
        ]
        assert plain_ids.count(control_ids["<|media_pad|>"]) == 64
        min_control_id = min(control_ids.values())
        assert [i for i in adversarial_ids if i >= min_control_id] == [
            i for i in plain_ids if i >= min_control_id
        ]

        if tokenizer_setting == "1":
            with count_tokenizer_calls() as counters:
                await get_prompt_ids(build_user_message(text), build_user_message("More"))
            assert counters.encoded_chars + counters.slow_path_chars < 100, (
                "the next turn missed the cache"
            )
