"""Run vLLM's chat generators on output that kpatch has already parsed.

vLLM has one generator for streaming and one for non-streaming responses. They differ in each
release, and none gives a parser both the prompt and the finish reason. They also contain logic that
must stay in vLLM: usage, logprobs, echo, logging and metrics.

So the generator still runs, with its parsers removed and `tool_choice="none"`, and treats the text
as plain content. Each engine output is parsed before the generator receives it, and stores the
result in `PARSED_PARTS`. A hook in each generator replaces the plain content with those parts.
"""

import copy
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cached_property
from typing import Any

from kpatch.api.hooks.declared import AttachedAttribute, Call, is_a, real

from ...parsing.interface import ReasoningTokenCounter
from ...parsing.json_scanner import INVALID, parse_json
from ...parsing.parts import ParserDelta, ParserOptions
from ...request_context import RequestContext
from ...server_config import TEMPLATE_FORMAT, is_kpatch_parser
from ...surface.apis import ChatRequest, StreamChoice
from ...surface.engine import ChoiceOutput, RequestOutput, Tokenizer
from ...surface.parsers import CombinedParser
from ..choice_parser import ChoiceParser, get_finish_reason
from ..handler_hooks import get_adapter_context, remove_parsers
from ..parser_options import build_parser_options, read_request_fields

Results = AsyncIterator[RequestOutput]

PARSED_PARTS = AttachedAttribute[list[ParserDelta]]("parsed_parts")
"""The parts that were parsed from an engine output. In a stream there is at most one."""

_BaseParser: Any = real(CombinedParser)
_HAS_ONLY_FORMAT = AttachedAttribute[bool]("has_only_format")  # for `ReasoningCountParser`


class ChatAdapter:
    """Creates the choice parsers of one chat request, and writes its `StreamState`."""

    def __init__(
        self,
        context: RequestContext,
        request: ChatRequest,
        tokenizer: Tokenizer,
        parser_options: ParserOptions,
    ) -> None:
        self.options = context.options
        self.state = context.stream_state
        self._request, self._tokenizer, self._parser_options = request, tokenizer, parser_options
        _HAS_ONLY_FORMAT.set(context, parser_options.has_only_format)

    @cached_property
    def generator_request(self) -> ChatRequest:
        """The copy of the request that vLLM's generator receives."""
        return self._request.model_copy(update={"tool_choice": "none", "parallel_tool_calls": True})

    @classmethod
    def from_request(
        cls,
        context: RequestContext,
        request: ChatRequest,
        tokenizer: Tokenizer,
        conversation: Sequence[Any],
    ) -> "ChatAdapter":
        """Create the adapter of `request`, after vLLM has rendered its `conversation`."""
        fields = read_request_fields(request)
        parser_options = build_parser_options(fields, context.options, conversation or None)
        return cls(context, request, tokenizer, parser_options)

    def create_choice_parser(
        self, request_id: str, prompt_token_ids: list[int] | None
    ) -> ChoiceParser:
        parser = ChoiceParser(
            self.options,
            self._request,
            self._parser_options,
            self._tokenizer,
            prompt_token_ids,
            request_id,
        )
        self.state.start_state = parser.start_state
        return parser

    def finish_choice(self, parser: ChoiceParser, output: ChoiceOutput) -> None:
        """Record how the choice ended, and set the finish reason that the generator sends."""
        choice_end = parser.get_choice_end(output)
        self.state.choice_ends.append(choice_end)
        # OpenAI ends a call that `tool_choice` names with "stop".
        if choice_end.kind == "calls" and not self._parser_options.named_tool:
            output.finish_reason = "tool_calls"

    def create_reasoning_counter(self) -> ReasoningTokenCounter:
        """Return a counter for one choice. Call this after `create_choice_parser`."""
        codec = self.options.server.get_codec(self._tokenizer)
        return codec.create_reasoning_counter(
            self.state.start_state, self._parser_options.has_only_format
        )

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """Return the number of reasoning tokens among the `token_ids` of a parsed choice."""
        return self.create_reasoning_counter().count_tokens(token_ids)


def run_generator(generate: Call, parse_results: Callable[[ChatAdapter, Results], Results]) -> Any:
    """Call vLLM's generator, for Kimi without parsers and on the output of `parse_results`."""
    request: ChatRequest = generate["request"]
    if not (context := get_adapter_context(generate["self"], request)):
        return generate()
    adapter = ChatAdapter.from_request(
        context, request, generate["tokenizer"], generate["conversation"]
    )
    results = parse_results(adapter, generate["result_generator"])
    handler = copy.copy(generate["self"])
    counter = ReasoningCountParser(generate["tokenizer"])
    remove_parsers(vars(handler), counter)
    remove_parsers(generate.arguments, counter)
    return generate(
        self=handler,
        request=adapter.generator_request,
        result_generator=results,
    )


def restore_finish_reason(
    request: ChatRequest, choice: StreamChoice, output: ChoiceOutput, text: str
) -> None:
    """Set the finish reason of `choice` to the engine's if `text` was truncated.

    With another model's reasoning parser, vLLM would end a truncated call with "tool_calls".
    """
    context = RequestContext.from_request(request)
    if not (context and is_kpatch_parser(context.options.server.parsers.tool)):
        return
    markers, reason = TEMPLATE_FORMAT.markers, get_finish_reason(output)
    is_in_call = text.rfind(markers.call_begin) > text.rfind(markers.call_end)
    if is_in_call and reason == "stop":
        is_in_call = parse_json(text.rpartition(markers.arguments_begin)[2]) is INVALID
    if is_in_call or reason not in ("stop", "stop-string"):
        choice.finish_reason = output.finish_reason


class ReasoningCountParser(_BaseParser):  # type: ignore[misc]
    """A parser that only counts reasoning tokens. A generator needs one to count or hide them."""

    def __init__(self, tokenizer: object, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._tokenizer = tokenizer
        self._counter: ReasoningTokenCounter | None = None

    def parse_delta(self, *args: Any, **kwargs: Any) -> None:
        if self._counter is None:
            self._start_counter(*args, *kwargs.values())

    def parse(self, *args: Any, **kwargs: Any) -> tuple[None, None, list[Any]]:
        self._start_counter(*args, *kwargs.values())
        return None, None, []

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return self._counter.count_tokens(token_ids) if self._counter else 0

    def _start_counter(self, *arguments: object) -> None:
        requests = (argument for argument in arguments if is_a(argument, ChatRequest))
        if context := next(map(RequestContext.from_request, requests), None):
            codec = context.options.server.get_codec(self._tokenizer)
            self._counter = codec.create_reasoning_counter(
                context.stream_state.start_state, _HAS_ONLY_FORMAT.get(context, False)
            )
