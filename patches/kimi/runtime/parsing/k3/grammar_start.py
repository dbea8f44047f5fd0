"""Decides at which token of a K3 response a grammar starts, and what it receives first.

vLLM's grammars expect the text after `<|close|>think<|sep|>`. The model can also leave its
reasoning through each other tag that ends reasoning in the parser. vLLM's tool grammar then
receives the tags that the model omitted, and a response format starts after the tag.
"""

from collections.abc import Callable

from ..interface import GrammarStep
from .states import Event
from .tags import CLOSE, OPEN
from .tokens import K3Tokens

_TokenIds = tuple[int, ...]
_REASONING_TEXT = GrammarStep(())


class K3GrammarStart:
    """The transitions of one request, from its reasoning to the start of its grammar.

    A state is a tuple of token ids. In the reasoning it is the incomplete tag, which is usually
    empty. After the reasoning it is `_REASONING_END`, followed by the part of the optional
    `response` tag that the model has generated.
    """

    _REASONING_END = (-1,)

    def __init__(
        self,
        tokens: K3Tokens,
        can_begin: Callable[[_TokenIds], bool],
        eos_id: int,
        is_structural_tag: bool,
    ) -> None:
        """`can_begin` returns whether the grammar accepts its argument as the first tokens."""

        def select_prefix(*candidates: _TokenIds) -> _TokenIds:
            # Any other grammar, such as the regex `.+`, would accept a tag as part of its value.
            return next(filter(can_begin, candidates), ()) if is_structural_tag else ()

        self._tokens = tokens
        self._response_tag = response = tokens.encode_tag(OPEN, "response")
        response_end = tokens.encode_tag(CLOSE, "response")
        tools, call = tokens.encode_tag(OPEN, "tools"), tokens.encode_tag(OPEN, "call")[:-1]
        empty_response = (response_end, response + response_end)
        turn_end = select_prefix(*((*prefix, eos_id) for prefix in empty_response))
        self.can_end_turn = bool(turn_end) or can_begin((eos_id,))
        self._call_prefix = select_prefix(
            *(prefix + tools + call for prefix in (*empty_response, ())), call
        )

        def build_exit(prefix: _TokenIds) -> GrammarStep:
            if prefix or select_prefix(response[:1]):
                return GrammarStep(None, prefix)
            return GrammarStep(self._REASONING_END)

        self._exits = {
            Event.THINK_END: build_exit(()),
            Event.RESPONSE: GrammarStep(None, select_prefix(response)),
            Event.RESPONSE_END: build_exit(select_prefix(*empty_response)),
            Event.MESSAGE: build_exit(turn_end[:-1]),
        }
        # If the grammar allows calls, it starts at `call`, so that a stray `tools` forces none.
        if not self._call_prefix:
            self._exits |= dict.fromkeys((Event.TOOLS, Event.CALL), build_exit(()))

    def is_reasoning(self, state: _TokenIds) -> bool:
        return state[:1] != self._REASONING_END

    def get_tag_token(self, state: _TokenIds) -> tuple[int, bool]:
        return self._response_tag[len(state) - 1], state != self._REASONING_END

    def read_token(self, state: _TokenIds, token_id: int) -> GrammarStep | None:
        if self.is_reasoning(state):
            return self._read_reasoning(state, token_id)
        expected_id, is_forced = self.get_tag_token(state)
        if token_id != expected_id:
            return None if is_forced else GrammarStep(None, (token_id,))
        return GrammarStep((*state, token_id) if len(state) < len(self._response_tag) else None)

    def _read_reasoning(self, tag_ids: _TokenIds, token_id: int) -> GrammarStep:
        tokens = self._tokens
        if token_id in tokens.tag_starts_by_id:
            return GrammarStep((token_id,))
        if not tag_ids:
            return _REASONING_TEXT
        if token_id == tokens.separator_id:
            tag = tokens.decode_tag(tag_ids)
            return self._exits.get(tag.event, _REASONING_TEXT) if tag else _REASONING_TEXT
        tag_ids = (*tag_ids, token_id)
        if not tokens.is_tag_prefix(tag_ids):
            return _REASONING_TEXT
        # The tool's name is an attribute, so the grammar must start inside this tag.
        if self._call_prefix and tokens.is_call_start(tag_ids):
            return GrammarStep(None, self._call_prefix)
        return GrammarStep(tag_ids)
