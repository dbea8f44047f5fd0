"""The grammar of a response that has either tool calls or content in the response format."""

import itertools
from typing import Any, NamedTuple

import numpy

from ...surface.grammar import Grammar
from ..bitmask import BitmaskRows, set_allowed
from .vocabulary import MaskVocabulary

_MAX_SKIPPED_TOKENS = 16  # without a limit, a model could generate whitespace until max_tokens


class _Step(NamedTuple):
    grammar: Grammar | None
    """The grammar that receives `token_id`, or None for skipped whitespace."""
    token_id: int
    is_selected: bool
    """Whether `grammar` also receives all later tokens."""


class CallsOrContentGrammar:
    """Select `calls` or `content` at the first token that is not whitespace.

    JSON permits leading whitespace, but most backends mask it, so with `is_json` it is skipped
    here. In any other format whitespace is part of the value, and `content` must accept it.
    """

    def __init__(
        self, calls: Grammar, content: Grammar, vocabulary: MaskVocabulary, *, is_json: bool
    ) -> None:
        """`calls` must force a tool call, so that it allows no text."""
        self._calls, self._content = calls, content
        self._vocabulary, self._is_json = vocabulary, is_json
        self._opener_ids = (vocabulary.section, vocabulary.call)
        self._skip_limit = _MAX_SKIPPED_TOKENS if is_json else 0
        self._steps: list[_Step] = []  # one for each accepted token
        self._rows = BitmaskRows()

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for accepted_count, step in enumerate(self._route_tokens(tokens)):
            if step.grammar and not step.grammar.accept_tokens(request_id, [step.token_id]):
                self.rollback(accepted_count)
                return False
            self._steps.append(step)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if selected := self._get_selected_grammar():
            return selected.validate_tokens(tokens)
        valid_count = 0
        # The steps of each grammar are contiguous, so no grammar has to advance.
        for _, group in itertools.groupby(self._route_tokens(tokens), lambda s: id(s.grammar)):
            steps = list(group)
            grammar, token_ids = steps[0].grammar, [step.token_id for step in steps]
            valid_ids = grammar.validate_tokens(token_ids) if grammar else token_ids
            valid_count += len(valid_ids)
            if len(valid_ids) < len(token_ids):
                break
        return tokens[:valid_count]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            if grammar := self._steps.pop().grammar:
                grammar.rollback(1)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        if selected := self._get_selected_grammar():
            selected.fill_bitmask(bitmask, batch_index)
            return
        self._content.fill_bitmask(bitmask, batch_index)
        row = self._rows.get_row(bitmask, batch_index)
        if self._is_json:
            bits = numpy.unpackbits(row.view(numpy.uint8), bitorder="little")
            allowed = bits[self._vocabulary.stripped_ids]
            if len(self._steps) < self._skip_limit:
                allowed[list(self._vocabulary.whitespace_ids)] = 1
            bits[: len(allowed)] = allowed
            row[:] = numpy.packbits(bits, bitorder="little").view(numpy.uint32)
        set_allowed(row, self._opener_ids)

    def _get_selected_grammar(self) -> Grammar | None:
        return self._steps[-1].grammar if self._steps and self._steps[-1].is_selected else None

    def _route_tokens(self, tokens: list[int]) -> list[_Step]:
        """Assign each of the next tokens to a grammar, without changing any state."""
        selected, steps = self._get_selected_grammar(), []
        for index, token_id in enumerate(tokens, len(self._steps)):
            if selected:
                step = _Step(selected, token_id, is_selected=True)
            else:
                step = self._route_leading_token(token_id, index)
                selected = step.grammar if step.is_selected else None
            steps.append(step)
        return steps

    def _route_leading_token(self, token_id: int, index: int) -> _Step:
        if token_id in self._opener_ids:
            return _Step(self._calls, token_id, is_selected=True)
        if token_id in self._vocabulary.whitespace_ids:
            grammar = None if index < self._skip_limit else self._content
            return _Step(grammar, token_id, is_selected=False)
        if self._is_json and self._vocabulary.is_text(token_id):
            token_id = int(self._vocabulary.stripped_ids[token_id])
        return _Step(self._content, token_id, is_selected=True)
