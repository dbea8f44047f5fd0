"""The `kimi_k2` reasoning parser. It returns the text after the reasoning unchanged."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import exists, real

from ...parsing.interface import BaseStreamParser
from ...parsing.parts import ParserOptions, StartState, join_delta_text
from ...server_config import TEMPLATE_FORMAT, KpatchParser
from ...surface.parsers import PerChoiceReasoningParser, ReasoningParser
from ..parser_options import prepare_request
from ..protocol import build_merged_delta
from .streams import ParserPool

_BaseParser: Any = real(ReasoningParser)
_PARSER_OPTIONS = ParserOptions(parses_calls=False, forwards_content=True)


class ReasoningEnd(NamedTuple):
    offset: int
    implicit: bool  # the token at `offset` opens a call, so the grammar must receive it


class KimiK2ReasoningParser(KpatchParser, _BaseParser):  # type: ignore[misc]
    engine_based_streaming = exists(PerChoiceReasoningParser)
    reasoning_start_str = TEMPLATE_FORMAT.markers.think_begin
    reasoning_end_str = TEMPLATE_FORMAT.markers.think_end

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._tokenizer = tokenizer
        self._scanner = TEMPLATE_FORMAT.create_token_scanner(tokenizer)
        self._pool = ParserPool(self._scanner.stop_ids, shared=not self.engine_based_streaming)
        self._start_state = get_default_start_state(kwargs.get("chat_template_kwargs"))

    @property
    def reasoning_end_token_ids(self) -> frozenset[int]:
        return self._scanner.reasoning_end_ids

    @property
    def implicit_reasoning_end_token_ids(self) -> frozenset[int]:
        return self._scanner.opener_ids

    def adjust_request(self, request: Any) -> Any:
        prepare_request(request, self._tokenizer)
        return request

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._start_state = self._scanner.get_start_state(prompt_token_ids)

    adjust_initial_state_from_prompt = set_prompt_token_ids

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        has_ended = self._scanner.has_reasoning_ended(input_ids)
        return self._start_state == "content" if has_ended is None else has_ended

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        # Prefer the parsed text, which lags behind the token ids if there are stop strings.
        if self._pool.latest_parser:
            return self._pool.latest_parser.has_reasoning_ended
        step_ids, scanner = list(delta_ids), self._scanner
        if not scanner.reasoning_end_ids.isdisjoint(step_ids):
            return True
        previous_index = len(input_ids) - len(step_ids) - 1
        opens_turn = (
            bool(step_ids)
            and previous_index >= 0
            and input_ids[previous_index] == scanner.turn_header_end_id
        )
        return opens_turn and step_ids[0] != scanner.think_id

    def has_engine_confirmed_reasoning_end(self) -> bool:
        return bool(self._pool.latest_parser and self._pool.latest_parser.has_reasoning_ended)

    def find_reasoning_end(self, token_ids: Sequence[int]) -> ReasoningEnd:
        offset = self._scanner.find_reasoning_end(token_ids)
        return ReasoningEnd(
            offset, offset < len(token_ids) and token_ids[offset] in self._scanner.opener_ids
        )

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        offset, implicit = self.find_reasoning_end(input_ids)
        if self._start_state == "content":
            return input_ids
        return input_ids[offset if implicit else offset + 1 :]

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return (
            TEMPLATE_FORMAT.get_codec(self._tokenizer)
            .create_reasoning_counter(self._start_state)
            .count_tokens(token_ids)
        )

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        deltas = self._create_stream_parser().finish("stop", model_output)
        return join_delta_text(deltas, "reasoning"), join_delta_text(deltas, "content")

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> Any:
        return build_merged_delta(
            self._pool.feed_delta(
                self._create_stream_parser, previous_text, current_text, delta_text, delta_token_ids
            )
        )

    def finish_streaming(self) -> Any:
        return build_merged_delta(self._pool.finish_stream())

    def _create_stream_parser(self) -> BaseStreamParser:
        return TEMPLATE_FORMAT.create_text_parser(_PARSER_OPTIONS, self._start_state)


def get_default_start_state(template_arguments: Any) -> StartState:
    """Return the parser's start state for callers that do not provide the prompt."""
    return "content" if (template_arguments or {}).get("thinking") is False else "reasoning"
