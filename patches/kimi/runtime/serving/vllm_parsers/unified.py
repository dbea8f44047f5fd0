"""vLLM's combined `Parser` for `kimi_k2`: one state machine instead of two chained parsers."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kpatch.api.hooks.declared import Call, around

from ...parsing.interface import BaseStreamParser, ReasoningTokenCounter
from ...parsing.parts import join_delta_text
from ...request_context import RequestOptions
from ...server_config import TEMPLATE_FORMAT, ParserClasses, ServerConfig
from ..parser_metrics import record_parser_invocation
from ..parser_options import build_parser_options, prepare_request, read_request_fields
from ..protocol import build_function_calls, build_merged_delta
from .reasoning_parser import KimiK2ReasoningParser, get_default_start_state

if TYPE_CHECKING:
    from vllm.parser.abstract_parser import DelegatingParser as _Base
else:
    _Base = object  # `wrap_parser_factory` supplies the base, which differs between releases

_get_signature = functools.lru_cache(maxsize=8)(inspect.signature)


@around
def wrap_parser_factory(compose: Call) -> Any:
    """Decorate the factory of the combined parser class, to add the mixin for kpatch's parsers."""
    parsers = ParserClasses.from_values([base_class := compose()])
    if not parsers.are_all_kpatch:
        return base_class
    classes = {"reasoning_parser_cls": parsers.reasoning, "tool_parser_cls": parsers.tool}
    return type("KimiK2Parser", (_UnifiedParserMixin, base_class), classes)


class _UnifiedParserMixin(_Base):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._tokenizer, self._scanner = tokenizer, TEMPLATE_FORMAT.create_token_scanner(tokenizer)
        self._start_state = get_default_start_state(kwargs.get("chat_template_kwargs"))
        self._history_call_count = 0
        self._stream_parser: BaseStreamParser | None = None
        self._stream_counter: ReasoningTokenCounter | None = None

    def adjust_request(self, request: Any) -> Any:
        prepare_request(request, self._tokenizer)
        return super().adjust_request(request)

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._start_state = self._scanner.get_start_state(prompt_token_ids)
        for attribute in vars(self).values():
            if isinstance(attribute, KimiK2ReasoningParser):
                attribute.set_prompt_token_ids(prompt_token_ids)

    def set_history_tool_call_count(self, count: int) -> None:
        self._history_call_count = count

    def parse(
        self,
        model_output: str,
        request: Any,
        *_: Any,
        model_output_token_ids: Sequence[int] = (),
        **__: Any,
    ) -> tuple[str | None, str | None, list[Any]]:
        token_ids = model_output_token_ids
        deltas = self._create_stream_parser(request, has_ids=bool(token_ids)).finish(
            "stop", model_output, token_ids
        )
        if self.tool_parser_cls:
            record_parser_invocation(deltas, request, is_streaming=False)
        return (
            join_delta_text(deltas, "reasoning"),
            join_delta_text(deltas, "content"),
            build_function_calls(deltas),
        )

    def parse_delta(self, *args: Any, finished: bool | None = None, **kwargs: Any) -> Any:
        """Parse one delta. Callers pass keywords, so they are bound with vLLM's signature."""
        bound_arguments = _get_signature(super().parse_delta.__func__).bind_partial(
            self, *args, **kwargs
        )
        bound_arguments.apply_defaults()
        _, delta_text, delta_token_ids, request, prompt_token_ids, *_ = bound_arguments.args
        parser = self._stream_parser
        if parser is None:
            if prompt_token_ids is not None:
                self.set_prompt_token_ids(prompt_token_ids)
            parser = self._stream_parser = self._create_stream_parser(
                request, has_ids=bool(delta_token_ids)
            )
            self._stream_counter = self._create_reasoning_counter()
        if finished is None:  # older releases do not pass `finished`
            finished = bool(delta_token_ids) and delta_token_ids[-1] in self._scanner.stop_ids
        step = (delta_text, delta_token_ids)
        deltas = parser.finish("stop", *step) if finished else parser.feed(*step)
        if self.tool_parser_cls and parser.has_reasoning_ended:
            record_parser_invocation(deltas, request, is_streaming=True)
        return build_merged_delta(deltas)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return (self._stream_counter or self._create_reasoning_counter()).count_tokens(token_ids)

    def _create_reasoning_counter(self) -> ReasoningTokenCounter:
        return TEMPLATE_FORMAT.get_codec(self._tokenizer).create_reasoning_counter(
            self._start_state if self.reasoning_parser_cls else "content"
        )

    def _create_stream_parser(self, request: Any, *, has_ids: bool) -> BaseStreamParser:
        parsers = ParserClasses(self.reasoning_parser_cls, self.tool_parser_cls)
        options = build_parser_options(
            read_request_fields(request), RequestOptions(ServerConfig(parsers=parsers))
        )
        placeholder_ids = ("",) * (self._history_call_count - len(options.previous_call_ids))
        options = replace(options, previous_call_ids=options.previous_call_ids + placeholder_ids)
        if has_ids:
            return TEMPLATE_FORMAT.get_codec(self._tokenizer).create_parser(
                options, self._start_state
            )
        return TEMPLATE_FORMAT.create_text_parser(options, self._start_state)
