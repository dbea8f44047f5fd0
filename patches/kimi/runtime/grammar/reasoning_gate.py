"""Apply a structured-output grammar from the end of Kimi's reasoning to the end of its turn.

Most releases skip the tokens that follow `</think>` in the same speculative step, so that the
grammar restarts in the middle of the content. No release can wait to see whether the model starts
with `<think>`. With `ignore_eos`, many releases pass the draft tokens after EOS to a finished
grammar, which stops the engine.

The gate splits a response into three segments, and the wrapped grammar receives only the second:

    reasoning, with its end tag | content | trailing tokens: the stop token and all after it
"""

from typing import Any, NamedTuple

from kpatch.api.hooks.declared import real

from ..parsing.interface import TokenScanner
from ..parsing.parts import StartState
from ..surface.grammar import OutermostGrammar
from .bitmask import BitmaskRows, build_row_excluding, is_allowed, set_allowed
from .error_boundary import GrammarErrorBoundary

_GrammarBase: Any = real(OutermostGrammar)


class StopTokens(NamedTuple):
    eos: int
    """The tokenizer's EOS, which grammars expect. Kimi ends its turns with a different token."""
    end_of_turn_ids: frozenset[int]
    all_ids: frozenset[int]
    """All stop token ids, including the ordinary tokens in the request's `stop_token_ids`."""


class ReasoningGate(_GrammarBase):  # type: ignore[misc]
    """Passes only the content tokens of a response to `grammar`."""

    def __init__(
        self,
        grammar: GrammarErrorBoundary,
        tokens: TokenScanner,
        start: StartState,
        stop_tokens: StopTokens,
    ) -> None:
        self._grammar = grammar
        self._tokens = tokens
        self._start = self._state = start
        self._stop_tokens = stop_tokens
        self._rows = BitmaskRows()
        # The number of accepted tokens in each segment.
        self._reasoning_count = self._content_count = self._trailing_count = 0
        self._is_reasoning_closed = False  # the last reasoning token was an end tag
        # Reasoning must not end with a tool call that the grammar rejects, or with a stop token
        # while the grammar still requires content.
        masked_ids = {token for token in tokens.opener_ids if not self._can_begin(token)}
        self._masked_ids = frozenset(
            masked_ids
            if self._can_begin(stop_tokens.eos)
            else masked_ids | stop_tokens.end_of_turn_ids
        )
        self._boundary_ids = self._masked_ids | tokens.reasoning_end_ids
        self._reasoning_row: Any = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._grammar.should_reject_all:
            return False
        if self._state == "reasoning" and self._boundary_ids.isdisjoint(tokens):
            self._reasoning_count += len(tokens)
            return True
        reasoning_count, stop_index = self._split_segments(tokens)
        if not self._accept_content(request_id, tokens[reasoning_count:stop_index]):
            return False
        self._is_reasoning_closed |= (
            reasoning_count > 0 and tokens[reasoning_count - 1] in self._tokens.reasoning_end_ids
        )
        self._update_counts(reasoning_count, stop_index - reasoning_count, len(tokens) - stop_index)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self._trailing_count or (
            self._state == "reasoning" and self._boundary_ids.isdisjoint(tokens)
        ):
            return list(tokens)
        reasoning_count, stop_index = self._split_segments(tokens)
        for index in range(reasoning_count):
            if tokens[index] in self._masked_ids:
                return tokens[:index]
        remaining = tokens[reasoning_count : stop_index + 1]
        if remaining and remaining[-1] in self._stop_tokens.end_of_turn_ids:
            remaining[-1] = self._stop_tokens.eos
        valid_count = len(self._grammar.validate_tokens(remaining)) if remaining else 0
        return (
            list(tokens)
            if valid_count == len(remaining)
            else tokens[: reasoning_count + valid_count]
        )

    def rollback(self, num_tokens: int) -> None:
        if self._state == "reasoning" and num_tokens < self._reasoning_count:
            self._reasoning_count -= num_tokens
            return
        trailing_count = min(num_tokens, self._trailing_count)
        content_count = min(num_tokens - trailing_count, self._content_count)
        reasoning_count = num_tokens - trailing_count - content_count
        if content_count:
            self._grammar.rollback(content_count)
        self._is_reasoning_closed &= not reasoning_count
        self._update_counts(-reasoning_count, -content_count, -trailing_count)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row = self._rows.get_row(bitmask, batch_index)
        if self._state == "reasoning":
            if self._reasoning_row is None:
                self._reasoning_row = build_row_excluding(self._masked_ids, len(row))
            row[:] = self._reasoning_row
            return
        self._grammar.fill_bitmask(bitmask, batch_index)
        set_allowed(
            row, self._stop_tokens.end_of_turn_ids, allowed=is_allowed(row, self._stop_tokens.eos)
        )
        if self._state == "either" and self._tokens.think_id is not None:
            set_allowed(row, [self._tokens.think_id])

    def is_terminated(self) -> bool:
        return self._trailing_count > 0

    def reset(self) -> None:
        self.rollback(self._reasoning_count + self._content_count + self._trailing_count)

    def _can_begin(self, token: int) -> bool:
        return self._start == "content" or bool(self._grammar.validate_tokens([token]))

    def _split_segments(self, tokens: list[int]) -> tuple[int, int]:
        """Return the indexes in `tokens` at which the content and the trailing segment start."""
        if self._trailing_count:
            return 0, 0
        reasoning_count = 0
        if self._state == "reasoning" or (
            self._state == "either" and tokens[:1] == [self._tokens.think_id]
        ):
            reasoning_count = self._tokens.find_reasoning_end(tokens)
            if (
                reasoning_count < len(tokens)
                and tokens[reasoning_count] not in self._tokens.opener_ids - self._masked_ids
            ):
                reasoning_count += 1
        stop_indexes = (
            index
            for index in range(reasoning_count, len(tokens))
            if tokens[index] in self._stop_tokens.all_ids
        )
        return reasoning_count, next(stop_indexes, len(tokens))

    def _accept_content(self, request_id: str, tokens: list[int]) -> bool:
        """Accept all of `tokens` or none of them. Not every backend does this atomically."""
        for accepted_count, token in enumerate(tokens):
            if not self._grammar.accept_tokens(request_id, [token]):
                if accepted_count:
                    self._grammar.rollback(accepted_count)
                return False
        return True

    def _update_counts(self, reasoning_count: int, content_count: int, trailing_count: int) -> None:
        self._reasoning_count += reasoning_count
        self._content_count += content_count
        self._trailing_count += trailing_count
        if self._is_reasoning_closed or self._content_count or self._trailing_count:
            self._state = "content"
        else:
            self._state = "reasoning" if self._reasoning_count else self._start
