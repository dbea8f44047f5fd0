"""Test helpers that run in the server process."""

import asyncio
import contextlib
import json
from pathlib import Path
from unittest import mock

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.fake_engine import Output
from patches.kimi.checks.requests import check


async def post_request(components, path, body, output, finish, step):
    components.core.request = None
    components.core.set_script(Output(output, finish), step or 10**9)

    async def call_app(*arguments):
        # Older releases respond with status 400, then re-raise these for the server's log.
        with contextlib.suppress(ValueError, TypeError):
            await components.app(*arguments)

    status, text = await asgi_client.send_asgi_request(call_app, path, body)
    request = components.core.request
    added_tokens = {
        token_id: token
        for token, token_id in components.core.llm.renderer.tokenizer.get_added_vocab().items()
    }
    is_stream = step and status == 200
    return {
        "status": status,
        "body": None if is_stream else json.loads(text),
        "events": asgi_client.parse_events(text) if is_stream else None,
        "prompt": request and components.core.decode(request.prompt_token_ids),
        "controls": request
        and [
            added_tokens[token_id]
            for token_id in request.prompt_token_ids
            if token_id in added_tokens
        ],
    }


def render_conversations(components, template, conversations):
    """Render `conversations` with the server's chat template and with the file `template`."""
    apply = components.core.llm.renderer.tokenizer.apply_chat_template
    return [
        [apply(**arguments, chat_template=text, tokenize=False) for arguments in conversations]
        for text in (None, Path(template).read_text(encoding="utf-8"))
    ]


async def run_check_with_stub(components, function_name):
    """Return the result of the kimi-requests check with `function_name` replaced by a stub."""
    stubs = {
        "prompt.message_merging.merge_assistant_turns": lambda messages, **_: messages,
        "prompt.arguments.wrap_apply_chat_template": lambda conversation, _: conversation,
    }
    stub = stubs.get(function_name, lambda *_: None)
    with mock.patch(f"vllm._kpatch.kimi.runtime.{function_name}", stub):
        try:
            return await asyncio.to_thread(check)
        except Exception as error:
            return f"failed: {error}"
