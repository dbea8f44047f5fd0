"""The entry point of the chat handler, and non-streaming chat responses."""

from collections.abc import Sequence
from typing import Any

from kpatch.api.hooks.declared import Call, around

from ...parsing.parts import ParserDelta, join_delta_text
from ...surface.apis import ChatChoice, ChatMessage, ChatRequest
from ...surface.engine import ChoiceOutput
from ..handler_hooks import call_handler
from ..protocol import add_fields, build_tool_calls
from .generator import PARSED_PARTS, ChatAdapter, Results, restore_finish_reason, run_generator


@around
async def wrap_handler(create: Call) -> Any:
    """Decorate `create_chat_completion`."""
    return await call_handler(create)


@around
def wrap_response(generate: Call) -> Any:
    """Decorate vLLM's non-streaming generator, which also calls `fill_choices`."""
    return run_generator(generate, parse_last_result)


def fill_choices(
    request: ChatRequest, choices: Sequence[ChatChoice], outputs: Sequence[ChoiceOutput]
) -> None:
    """Put the parts that were parsed from each output into the message of its choice."""
    for choice, output in zip(choices, outputs, strict=False):
        parts = PARSED_PARTS.get(output, None)
        if parts is None:
            restore_finish_reason(request, choice, output, output.text)
        else:
            fill_message(choice.message, parts)


def fill_message(message: ChatMessage, parts: list[ParserDelta]) -> None:
    """Replace the reasoning, the content and the tool calls of `message` with `parts`."""
    reasoning = message.reasoning = join_delta_text(parts, "reasoning")
    if reasoning:
        add_fields(message, reasoning_content=reasoning)
    message.content = join_delta_text(parts, "content")
    message.tool_calls = build_tool_calls(parts)


async def parse_last_result(adapter: ChatAdapter, results: Results) -> Results:
    """Yield only the last of `results`, after setting the `PARSED_PARTS` of its outputs."""
    last_result = None
    async for result in results:
        last_result = result
    if last_result is not None:
        adapter.state.choice_parts = []
        for output in last_result.outputs:
            parser = adapter.create_choice_parser(
                last_result.request_id, last_result.prompt_token_ids
            )
            parts = parser.parse_output(output)
            PARSED_PARTS.set(output, parts)
            adapter.state.choice_parts.append(parts)
            adapter.finish_choice(parser, output)
        yield last_result
