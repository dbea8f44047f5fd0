"""Locates K3's reasoning in token ids, for prompts, usage counts and stop strings."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..parts import StartState
from ..transitions import SAME
from .call_lookahead import CallLookahead
from .states import TRANSITIONS, Event, State
from .tags import CLOSE, CONTROLS, OPEN, SEPARATOR, Tag, format_tag, get_tag_event, is_tag_prefix

_START_STATES: dict[Event | None, StartState] = {
    Event.THINK: "reasoning",
    Event.RESPONSE: "content",
}


class K3Tokens:
    """The ids of the control tokens. The tokenizer must have all of them."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary = tokenizer.get_vocab()
        self._tokenizer = tokenizer
        self._control_ids: dict[str, int] = {name: vocabulary[name] for name in (OPEN, CLOSE)}
        self.tag_starts_by_id = {token_id: name for name, token_id in self._control_ids.items()}
        self.separator_id: int = vocabulary[SEPARATOR]
        self.decode_ids = lru_cache(maxsize=256)(self._decode_uncached)
        self.encode_tag = lru_cache(maxsize=16)(self._encode_tag_uncached)

    def get_start_state(self, prompt: Sequence[int]) -> StartState:
        """Return the start state of a response to `prompt`, based on its last tag."""
        end = None
        for index in range(len(prompt) - 1, -1, -1):
            if prompt[index] == self.separator_id:
                end = index
            elif end is not None and (control := self.tag_starts_by_id.get(prompt[index])):
                event = get_tag_event(control, self.decode_ids(tuple(prompt[index + 1 : end])))
                return _START_STATES.get(event, "either")
        return "either"

    def decode_tag(self, tag_ids: Sequence[int]) -> Tag | None:
        """Return the tag that `tag_ids` and a separator form, or None if it is unknown."""
        control, head = self._split_tag(tag_ids)
        event = get_tag_event(control, head)
        return Tag(event, format_tag(control, head)) if event else None

    def is_tag_prefix(self, tag_ids: Sequence[int]) -> bool:
        return is_tag_prefix(*self._split_tag(tag_ids))

    def is_call_start(self, tag_ids: Sequence[int]) -> bool:
        """Return whether `tag_ids` are an opening `call` tag, up to the end of its name."""
        control, head = self._split_tag(tag_ids)
        return control == OPEN and head.lstrip() == "call"

    def _split_tag(self, tag_ids: Sequence[int]) -> tuple[str, str]:
        """Return the control token and the head of the incomplete tag `tag_ids`."""
        return self.tag_starts_by_id[tag_ids[0]], self.decode_ids(tuple(tag_ids[1:]))

    def _encode_tag_uncached(self, control: str, name: str) -> tuple[int, ...]:
        name_ids = self._tokenizer.encode(name, allow_special_tokens=False)
        return self._control_ids[control], *name_ids, self.separator_id

    def _decode_uncached(self, ids: tuple[int, ...]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False)) if ids else ""


class _ReasoningTracker:
    """Tracks the reasoning of one response, as far as token ids alone determine it."""

    def __init__(self, tokens: K3Tokens, start: StartState, has_only_format: bool) -> None:
        self.state = start
        self._has_only_format = has_only_format
        self._token_count = self._buffered_count = 0
        self._lookahead: CallLookahead | None = None  # after a `tools` or `call` tag in reasoning
        self._tokens = tokens
        self._tag_ids: list[int] = []  # the tokens of the current incomplete tag

    @property
    def token_count(self) -> int:
        """The number of reasoning tokens if the output ends here."""
        is_stray = self._lookahead and not self._lookahead.resolve_at_end()
        return self._token_count + (self._buffered_count if is_stray else 0)

    def read_token(self, token_id: int) -> bool:
        """Consume `token_id`, and return whether it is text and cannot be part of a tag."""
        tokens, tag_ids = self._tokens, self._tag_ids
        if token_id in tokens.tag_starts_by_id:
            self._add_text()
            tag_ids.append(token_id)
            return False
        if tag_ids:
            if token_id != tokens.separator_id:
                if tokens.is_tag_prefix((*tag_ids, token_id)):
                    tag_ids.append(token_id)
                    return False
            elif tag := tokens.decode_tag(tag_ids):
                self._add_tag(tag)
                return False
        tag_ids.append(token_id)
        self._add_text()
        return True

    def _add_tag(self, tag: Tag) -> None:
        self._tag_ids.clear()
        if self._read_ahead(tag):
            return
        event = tag.event
        if self.state == "either" and event is Event.THINK:
            self.state = "reasoning"
        elif self.state == "reasoning" and event in (Event.TOOLS, Event.CALL):
            if self._has_only_format:  # the response format starts after this tag
                self.state = "content"
            else:
                self._lookahead, self._buffered_count = CallLookahead(tag), 0
        elif self.state == "either" or TRANSITIONS[State.REASONING][event][1] is not SAME:
            self.state = "content"

    def _add_text(self) -> None:
        """Count the tokens in `_tag_ids` as text."""
        tag_ids = self._tag_ids
        if (
            self._lookahead
            and tag_ids
            and self._read_ahead(self._tokens.decode_ids(tuple(tag_ids)))
        ):
            self._buffered_count += len(tag_ids)
        elif self.state == "reasoning":
            self._token_count += len(tag_ids)
        elif tag_ids:
            self.state = "content"
        tag_ids.clear()

    def _read_ahead(self, lexeme: str | Tag) -> bool:
        """Return whether a lookahead buffers `lexeme`."""
        if self._lookahead is None:
            return False
        if (is_call := self._lookahead.read_lexeme(lexeme)) is None:
            return True
        self._lookahead = None
        if is_call:
            self.state = "content"
        else:
            self._token_count += self._buffered_count
        return False


class ReasoningTokenCounter:
    """Counts the reasoning tokens of one response incrementally, excluding the tokens of tags."""

    def __init__(self, tokens: K3Tokens, start: StartState, has_only_format: bool = False) -> None:
        self._tracker = _ReasoningTracker(tokens, start, has_only_format)
        self._read_count = 0

    def count_tokens(self, ids: Sequence[int]) -> int:
        """Return the count for `ids`, the response's tokens so far. Only new tokens are read."""
        while self._tracker.state != "content" and self._read_count < len(ids):
            self._tracker.read_token(ids[self._read_count])
            self._read_count += 1
        return self._tracker.token_count


class StopStringFilter:
    """Decides for each token of one response whether its text is searched for stop strings."""

    def __init__(
        self,
        tokens: K3Tokens,
        start: StartState,
        stop_strings: Sequence[str],
        has_only_format: bool = False,
    ) -> None:
        self._tracker = _ReasoningTracker(tokens, start, has_only_format)
        self._searches_tags = any(control in stop for control in CONTROLS for stop in stop_strings)

    def __call__(self, token_id: int) -> bool:
        was_reasoning = self._tracker.state == "reasoning"
        return (self._tracker.read_token(token_id) or self._searches_tags) and not was_reasoning
