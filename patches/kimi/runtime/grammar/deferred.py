"""Start a grammar at the end of the reasoning, for a format whose tags have several tokens."""

from typing import Any

from ..parsing.interface import GrammarStart
from ..surface.grammar import Grammar
from .bitmask import BitmaskRows, build_row_excluding, set_allowed


class DeferredGrammar:
    """Passes the tokens of a response to `grammar`, from the token that `start` selects.

    Until then, it masks `eos_id` if `grammar` requires output. `ReasoningGate` applies the mask of
    `eos_id` to the model's own end-of-turn token.
    """

    def __init__(self, grammar: Grammar, start: GrammarStart, eos_id: int) -> None:
        self._grammar = grammar
        self._start = start
        self._masked_ids = frozenset(() if start.can_end_turn else (eos_id,))
        self._rows = BitmaskRows()
        self._state: tuple[int, ...] | None = ()  # None after the grammar has started
        self._previous_states: list[tuple[int, ...]] = []  # one for each token up to that start
        self._prefix_count = 0  # the tokens that `grammar` received when it started
        self._content_count = 0  # the tokens that it received afterwards

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for accepted_count, token_id in enumerate(tokens):
            if not self._accept_token(request_id, token_id):
                self.rollback(accepted_count)
                return False
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        state = self._state
        if state is None:
            return self._grammar.validate_tokens(tokens)
        for index, token_id in enumerate(tokens):
            step = self._start.read_token(state, token_id)
            if step is None or token_id in self._masked_ids:
                return tokens[:index]
            if step.state is None:
                valid_ids = self._grammar.validate_tokens([*step.prefix, *tokens[index + 1 :]])
                extra_count = len(valid_ids) - len(step.prefix)
                return tokens[: index if extra_count < 0 else index + 1 + extra_count]
            state = step.state
        return list(tokens)

    def rollback(self, num_tokens: int) -> None:
        grammar_count = min(num_tokens, self._content_count)
        self._content_count -= grammar_count
        if deferred_count := num_tokens - grammar_count:
            self._state = self._previous_states[-deferred_count]
            del self._previous_states[-deferred_count:]
            grammar_count, self._prefix_count = grammar_count + self._prefix_count, 0
        if grammar_count:
            self._grammar.rollback(grammar_count)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        if self._state is None:
            self._grammar.fill_bitmask(bitmask, batch_index)
            return
        row = self._rows.get_row(bitmask, batch_index)
        if self._start.is_reasoning(self._state):
            row[:] = build_row_excluding(self._masked_ids, len(row))
            return
        token_id, is_forced = self._start.get_tag_token(self._state)
        if is_forced:
            row[:] = 0
        else:
            self._grammar.fill_bitmask(bitmask, batch_index)
        set_allowed(row, [token_id])

    def _accept_token(self, request_id: str, token_id: int) -> bool:
        if self._state is None:
            is_accepted = self._grammar.accept_tokens(request_id, [token_id])
            self._content_count += is_accepted
            return is_accepted
        step = self._start.read_token(self._state, token_id)
        if step is None or (
            step.prefix and not self._grammar.accept_tokens(request_id, list(step.prefix))
        ):
            return False
        self._previous_states.append(self._state)
        self._state, self._prefix_count = step.state, len(step.prefix)
        return True
