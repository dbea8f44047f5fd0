"""Check kimi-tokenizer through vLLM's handlers.

Token ids and text must equal those of the slow path, with less tokenizer work. Requests with
different `cache_salt` values must not share cache entries.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from vllm._kpatch.declared import skipped_hooks
from vllm._kpatch.env_flags import is_env_enabled

from .call_counters import TokenizerCounters, count_tokenizer_calls
from .fake_tokenizer.model import write_model
from .harness import asgi_client
from .harness.builders import APIS, Json, build_user_message
from .harness.scripted import ScriptedServer, open_scripted_server, run_coroutine

_ENABLE_VARIABLE = "KPATCH_TOKENIZER"
# The text contains no complete control token, because kimi-requests would encode that as text.
_TEXT = (
    "It's the 你好 🦩 of </think [EOS <|reserved_token_ a\n\n  file: é\t" + "read the file " * 20
)
_PROMPT_LENGTH = 20 * len(_TEXT)
_OUTPUT = "the word " * 40 + "你好 🦩 é" + " the file" * 40


def check() -> str:
    skipped_names = set(skipped_hooks().get("kimi-tokenizer", ()))
    if "quick-prompts" in skipped_names:
        skipped_names.update(("quick-replies", "remember-chats"))  # They depend on quick-prompts.
    is_disabled = not is_env_enabled(_ENABLE_VARIABLE, default=True)
    environment = {_ENABLE_VARIABLE: "1", "KPATCH_TOKENIZER_CACHE_MB": "1"}
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, environment):
        _clear_prompt_cache()
        with open_scripted_server(
            write_model(Path(directory)), reasoning=None, tool=None
        ) as server:
            _send_and_count(server, "chat", _build_history("the first use compares both paths"))
            for api in (*APIS, "tokenize"):
                _check_turns(server, api, skipped_names)
            _check_salts(server)
            _check_response(server, expects_fast_path="quick-replies" not in skipped_names)
        _clear_prompt_cache()
    return (
        "with a Kimi-like tokenizer, each API and /tokenize give the same token ids "
        + (f"without {', '.join(sorted(skipped_names))}" if skipped_names else "with less work")
        + "; each cache_salt has separate cache entries; the response text is unchanged"
        + (
            f"; but {_ENABLE_VARIABLE} switches the patch off in this environment"
            if is_disabled
            else ""
        )
    )


def _clear_prompt_cache() -> None:
    if cache := sys.modules.get("vllm._kpatch.kimi.runtime.tokenizer.cache"):
        cache.get_process_cache.cache_clear()


def _check_turns(server: ScriptedServer, api: str, skipped_names: set[str]) -> None:
    history = _build_history(api)
    first_counters = _send_and_count(server, api, history)
    if first_counters.slow_path_chars >= len(_TEXT) and "quick-prompts" not in skipped_names:
        raise AssertionError(f"{api}: a prompt was encoded on the tokenizer's slow path")
    second_counters = _send_and_count(
        server, api, [*history, {"role": "assistant", "content": "Ok"}, build_user_message("More")]
    )
    if second_counters.encoded_chars >= len(_TEXT) and "remember-chats" not in skipped_names:
        raise AssertionError(f"{api}: on the second turn, the prompt was tokenized from its start")


def _check_salts(server: ScriptedServer) -> None:
    history = _build_history("salted")
    for salt in ({"cache_salt": "one"}, {"cache_salt": "two"}, {}):
        if _send_and_count(server, "chat", history, **salt).encoded_chars < _PROMPT_LENGTH // 2:
            raise AssertionError("a request used a cached prompt that has another cache_salt")


def _check_response(server: ScriptedServer, *, expects_fast_path: bool) -> None:
    for stop in ([], ["never"]):
        with count_tokenizer_calls() as counters:
            content = server.send_request("chat", _OUTPUT, step=4, stop=stop).normalized["content"]
        # vLLM inserts a space after the last marker of the prompt.
        if content.lstrip() != _OUTPUT:
            raise AssertionError(f"the model output {_OUTPUT!r} arrived as {content!r}")
        if expects_fast_path and counters.token_lookups > 40:
            raise AssertionError("a response was decoded by vLLM's slow detokenizer")


def _build_history(name: str) -> list[Json]:
    """Return a conversation with one long user message that is unique to `name`."""
    return [
        build_user_message(
            "".join(
                f"{_TEXT} {name} {index} ".replace(" the", f" {name}{index}") for index in range(20)
            )
        )
    ]


def _send_and_count(
    server: ScriptedServer, api: str, messages: list[Json], **options: Any
) -> TokenizerCounters:
    """Send a request, and return the tokenizer work that it caused.

    Raise AssertionError unless the prompt has the same ids as on the tokenizer's slow path.
    """
    core = server.components.core
    with count_tokenizer_calls() as counters:
        if api == "tokenize":
            _, response_text = run_coroutine(
                asgi_client.send_asgi_request(
                    server.components.app, "/tokenize", {"messages": messages}
                )
            )
            ids = json.loads(response_text)["tokens"]
        else:
            server.send_request(api, "Ok", messages=messages, **options)
            ids = list(core.request.prompt_token_ids)
    tokenizer, prompt = core.llm.renderer.tokenizer, core.decode(ids)
    is_complete = all(message["content"] in prompt for message in messages)
    if not is_complete or ids != tokenizer.convert_tokens_to_ids(tokenizer.tokenize(prompt)):
        raise AssertionError(f"{api}: the prompt's token ids differ from those of the slow path")
    return counters
