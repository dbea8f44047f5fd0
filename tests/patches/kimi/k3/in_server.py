"""Test helpers that run in the server process."""

import logging
from unittest import mock

import bootstrap
from transformers import AutoTokenizer

from patches.kimi.checks.call_counters import count_tokenizer_calls
from patches.kimi.checks.fake_tokenizer.tokenization_k3 import render_segments
from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.fake_engine import Output


async def request_prompt_ids(components, body, api="chat"):
    components.core.set_script(Output("Hm."))
    status, text = await asgi_client.send_asgi_request(
        components.app, asgi_client.PATHS[api], {"model": "kimi", **body}
    )
    assert status == 200, text
    return list(components.core.request.prompt_token_ids)


async def encode_requests(components, api, cases):
    """Return the server's and the encoder's prompt for each body and encoder arguments."""
    tokenizer = AutoTokenizer.from_pretrained(
        components.config.model_config.model, trust_remote_code=True
    )

    def build_prompt(ids):
        return {"ids": ids, "text": components.core.decode(ids)}

    return [
        (
            build_prompt(await request_prompt_ids(components, body, api)),
            build_prompt(tokenizer.apply_chat_template(**arguments, tokenize=True)),
        )
        for body, arguments in cases
    ]


def render_with_both_encoders(components, cases):
    """Return the text, or the exception's name, from the fake encoder and from the server's."""

    def render_fake(**arguments):
        return "".join(text for text, _ in render_segments(**arguments))

    def render_case(render, arguments):
        try:
            return render(**{"thinking_effort": None, **arguments})
        except Exception as error:
            return type(error).__name__

    render_real = components.core.llm.renderer.tokenizer.apply_chat_template
    return [[render_case(render, case) for render in (render_fake, render_real)] for case in cases]


async def measure_encoding(components, bodies):
    """Return, per request, tiktoken's input character count and whether the ids match stock."""
    from vllm._kpatch.kimi.runtime.tokenizer import segments

    results = []
    for body in bodies:
        with count_tokenizer_calls() as counters:
            ids = await request_prompt_ids(components, body)
        with mock.patch.object(segments, "add_salt_argument", lambda _, params, __: params):
            results.append(
                (counters.encoded_chars, ids == await request_prompt_ids(components, body))
            )
    return results


async def start_with_control_tokens(components, controls):
    """Start a server with the control tokens `controls`, and return its warnings and status."""
    from vllm._kpatch.kimi.runtime.activity import inactive
    from vllm._kpatch.kimi.runtime.server_config import OutputParser, get_server_config

    with mock.patch.object(logging.Logger, "warning") as warning:
        server = await bootstrap.start_test_server(k3={"controls": controls})
    log_messages = [call.args[0] % call.args[1:] for call in warning.call_args_list if call.args]
    return {
        "warnings": [line for line in log_messages if line.startswith("kpatch: this tokenizer")],
        "inactive": inactive(server.app.state.args, server.config),
        "uses_kpatch_parser": get_server_config(server.app.state).mode.output_parser
        is OutputParser.KPATCH,
    }
