"""Locates K2's reasoning in token ids, for prompts, grammars, usage counts and stop strings."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from ..parts import StartState
from . import markers
from .call_lookahead import CallLookahead
from .lexer import Lexeme, Marker

TURN_HEADER_END = "<|im_middle|>"  # ends the header of every turn


class K2Tokens:
    """The token ids of the markers in one tokenizer. A missing marker matches no token."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary = tokenizer.get_vocab()
        self._tokenizer = tokenizer
        self.turn_header_end_id: int | None = vocabulary.get(TURN_HEADER_END)
        self.think_id: int | None = vocabulary.get(markers.THINK)
        self.think_end_id: int | None = vocabulary.get(markers.THINK_END)
        self.opener_ids = frozenset(
            vocabulary[marker] for marker in markers.OPENERS if marker in vocabulary
        )
        self.markers_by_id = {
            vocabulary[marker]: marker for marker in markers.MARKERS if marker in vocabulary
        }
        end_ids = (vocabulary.get(markers.END_OF_MESSAGE), tokenizer.eos_token_id)
        self.stop_ids = frozenset(token_id for token_id in end_ids if token_id is not None)
        self.reasoning_end_ids = self.opener_ids | (
            {self.think_end_id} if self.think_end_id is not None else set()
        )

    @property
    def has_markers(self) -> bool:
        return self.turn_header_end_id is not None and bool(self.opener_ids)

    def get_start_state(self, prompt: Sequence[int]) -> StartState:
        """Return the start state of a response to `prompt`, based on its unfinished last turn."""
        for index in range(len(prompt) - 1, -1, -1):
            token_id = prompt[index]
            if token_id == self.turn_header_end_id or token_id in self.opener_ids:
                break
            if token_id not in (self.think_id, self.think_end_id):
                continue
            is_last = not self._decode_ids(prompt[index + 1 : index + 4]).strip()
            if token_id == self.think_end_id:
                return "content" if is_last else "either"
            # A continued message can end inside its reasoning. A tag inside its content is only
            # text.
            opens_turn = index > 0 and prompt[index - 1] in (
                self.turn_header_end_id,
                self.think_end_id,
            )
            if is_last or (opens_turn and self.turn_header_end_id is not None):
                return "reasoning"
        return "either"

    def has_reasoning_ended(self, ids: Sequence[int]) -> bool | None:
        """Return whether the reasoning of the last turn in `ids` has ended, or None if unknown."""
        for index in range(len(ids) - 1, -1, -1):
            token_id = ids[index]
            if token_id in self.reasoning_end_ids:
                return True
            if token_id == self.think_id:
                return False
            if token_id == self.turn_header_end_id:
                return bool(self._decode_ids(ids[index + 1 : index + 4]).strip())
        return None

    def find_reasoning_end(self, ids: Sequence[int]) -> int:
        """Return the index of the first token that ends reasoning, or `len(ids)`."""
        return next(compress(count(), map(self.reasoning_end_ids.__contains__, ids)), len(ids))

    def is_whitespace(self, token_id: int) -> bool:
        return self._decode_ids([token_id]).isspace()

    def decode_lexeme(self, token_id: int) -> Lexeme:
        marker = self.markers_by_id.get(token_id)
        return Marker(marker, marker) if marker else self._decode_ids([token_id])

    def _decode_ids(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False)) if ids else ""


class _ReasoningTracker:
    """Tracks the reasoning of one response by token id, with the same rules as the parser."""

    def __init__(self, tokens: K2Tokens, start: StartState) -> None:
        self.state = start
        self.lookahead: CallLookahead | None = None  # after a section or call marker in reasoning
        self._tokens = tokens
        self._token_count = self._buffered_count = 0

    @property
    def has_ended(self) -> bool:
        return self.state == "content"

    @property
    def token_count(self) -> int:
        """The number of reasoning tokens if the output is truncated here, without think tags."""
        is_stray = self.lookahead and not self.lookahead.resolve_at_end(is_truncated=True)
        return self._token_count + (self._buffered_count if is_stray else 0)

    def skip_text(self, ids: Sequence[int]) -> int:
        """Consume the plain reasoning at the start of `ids` at once, and return its token count."""
        if self.state != "reasoning" or self.lookahead:
            return 0
        end = self._tokens.find_reasoning_end(ids)
        self._token_count += end - ids[:end].count(self._tokens.think_id)
        return end

    def read_token(self, token_id: int) -> None:
        tokens = self._tokens
        if self.state == "either" and not tokens.is_whitespace(token_id):
            self.state = "reasoning" if token_id == tokens.think_id else "content"
        if self.lookahead and self._read_ahead(self.lookahead, token_id):
            return
        if self.state != "reasoning":
            return
        if token_id in tokens.opener_ids:
            marker = tokens.markers_by_id[token_id]
            self.lookahead, self._buffered_count = CallLookahead(Marker(marker, marker)), 1
        elif token_id == tokens.think_end_id:
            self.state = "content"
        elif token_id != tokens.think_id:
            self._token_count += 1

    def _read_ahead(self, lookahead: CallLookahead, token_id: int) -> bool:
        """Return whether `lookahead` buffers the token."""
        tokens = self._tokens
        if token_id in tokens.stop_ids:
            return True
        if is_call := lookahead.read_lexeme(tokens.decode_lexeme(token_id)):
            self.state = "content"
        elif is_call is False:
            self._token_count += self._buffered_count
        elif token_id == tokens.think_end_id:  # reasoning ends whether or not a call follows
            self.state = "content"
        else:
            self._buffered_count += token_id != tokens.think_id
            return True
        self.lookahead = None
        return False


class ReasoningTokenCounter:
    """Counts the reasoning tokens of one response incrementally, excluding the think tags."""

    def __init__(self, tokens: K2Tokens, start: StartState) -> None:
        self._tracker = _ReasoningTracker(tokens, start)
        self._read_count = 0

    def count_tokens(self, ids: Sequence[int]) -> int:
        """Return the count for `ids`, the response's tokens so far. Only new tokens are read."""
        tracker = self._tracker
        if tracker.has_ended:
            return tracker.token_count
        new_ids, self._read_count = ids[self._read_count :], len(ids)
        for token_id in new_ids[tracker.skip_text(new_ids) :]:
            tracker.read_token(token_id)
            if tracker.has_ended:
                break
        return tracker.token_count


class StopStringFilter:
    """Decides for each token of one response whether its text is searched for stop strings."""

    def __init__(self, tokens: K2Tokens, start: StartState, stop_strings: Sequence[str]) -> None:
        self._tokens = tokens
        self._tracker = _ReasoningTracker(
            tokens, "content" if tokens.think_end_id is None else start
        )
        self._excluded_ids = {
            token_id
            for token_id, text in tokens.markers_by_id.items()
            if not any(text in stop for stop in stop_strings)
        }

    def __call__(self, token_id: int) -> bool:
        tokens, tracker = self._tokens, self._tracker
        if tracker.has_ended:
            return token_id not in self._excluded_ids or token_id in (
                tokens.think_id,
                tokens.think_end_id,
            )
        tracker.read_token(token_id)
        if token_id in tokens.reasoning_end_ids:
            return token_id not in self._excluded_ids
        if tracker.lookahead:  # the decision cannot be delayed, so use the id read so far
            return tracker.lookahead.has_id_prefix and token_id not in self._excluded_ids
        return tracker.state != "reasoning" and token_id not in self._excluded_ids
