"""Disable one hook in a patched server, and return the error that a check then reports."""

import asyncio
import importlib
from unittest import mock

RESPONSES_MODULE = "entrypoints.openai.responses.serving"
SERVING_PACKAGE = "_kpatch.kimi.runtime.serving"


def patch_out_decorator(module, class_name, *names):
    """Return a patcher that removes the decorator from the first existing method in `names`."""
    target_class = getattr(importlib.import_module(f"vllm.{module}"), class_name)
    name = next(name for name in names if hasattr(target_class, name))
    return mock.patch.object(target_class, name, getattr(target_class, name).__wrapped__)


def patch_attribute(target, replacement):
    return mock.patch(f"vllm.{target}", replacement)


def create_lexer_without_ids(_, **options):
    from vllm._kpatch.kimi.runtime.parsing.k2.lexer import Lexer

    return Lexer(None, **options)


PATCHERS = {
    "chat deltas": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.chat.stream.get_delta", lambda *arguments: arguments[-1]
    ),
    "non-streaming chat": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.chat.response.fill_choices", lambda *_: None
    ),
    "responses stream": lambda: patch_out_decorator(
        RESPONSES_MODULE, "OpenAIServingResponses", "_process_simple_streaming_events"
    ),
    "non-streaming responses": lambda: patch_out_decorator(
        RESPONSES_MODULE, "OpenAIServingResponses", "responses_full_generator"
    ),
    "non-streaming messages": lambda: patch_out_decorator(
        "entrypoints.anthropic.serving", "AnthropicServingMessages", "messages_full_converter"
    ),
    "messages stream": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.messages.stream.wrap_stream", lambda events, _: events
    ),
    "token ids": lambda: patch_attribute(
        "_kpatch.kimi.runtime.parsing.k2.parser.Lexer", create_lexer_without_ids
    ),
    "stop strings": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.choice_parser.get_finish_reason", lambda output: output.finish_reason
    ),
    "stops after reasoning": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.stop_strings.attach_stop_filter", lambda *_, **__: None
    ),
    "types": lambda: patch_attribute(
        "_kpatch.kimi.runtime.parsing.type_coercion.coerce_value", lambda text, _: text
    ),
    "flush": lambda: patch_attribute(
        "_kpatch.kimi.runtime.request_context.allow_reasoning_flush", lambda: None
    ),
    "opting out": lambda: patch_attribute(
        f"{SERVING_PACKAGE}.parser_options._FLUSH_ARGUMENT", "unknown"
    ),
    "server default": lambda: patch_attribute(
        "_kpatch.kimi.runtime.server_config.ServerConfig.template_arguments", {}
    ),
    "history": lambda: patch_attribute(
        "_kpatch.kimi.runtime.prompt.history_ids.rewrite_call_ids", lambda messages: messages
    ),
}


async def get_check_error(server, fix, patch):
    """Run the check of `patch` with `fix` disabled, and return its error message or None."""
    check = importlib.import_module(f"patches.kimi.checks.{patch}").check
    with PATCHERS[fix]():
        try:
            await asyncio.to_thread(check)
        except Exception as error:
            return str(error)
    return None
