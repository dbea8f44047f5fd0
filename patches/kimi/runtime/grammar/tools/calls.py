"""The grammar of a response that may call tools, starting at the end of its reasoning.

The markers are matched here by token id, so ordinary tokens with the same text are not markers.
Between the markers, llguidance matches the call id and the arguments.

    phase       accepts                                 next phase
    text        anything; section or call begin         text; section, id
    required    section or call begin                   section, id
    section     call begin; section end, unless forced  id; text
    id          `functions.NAME:N`, argument begin      arguments
    arguments   JSON by NAME's schema, call end         called, or text if no section is open
    called      call begin; section end; stop token     id; text
    done        stop token

A response with a forced call starts in `required`, and any other in `text`. It moves to `done`
instead of `text` if the call was forced or no further call is allowed. One whitespace token is
allowed between two markers.
"""

from collections import deque
from typing import Any, Literal, NamedTuple

from ..bitmask import BitmaskRow, BitmaskRows, is_allowed, set_allowed
from .compiler import ToolSet
from .matchers import CallMatcher, TimeBudget

Phase = Literal["text", "required", "section", "id", "arguments", "called", "done"]

_MAX_ROLLBACK_TOKENS = 1024  # only the draft tokens of one step are ever rolled back


class _State(NamedTuple):
    phase: Phase
    is_in_section: bool = False
    has_called: bool = False
    is_after_space: bool = False
    matcher: CallMatcher | None = None
    call_id: bytes = b""


class ToolCallGrammar:
    """The grammar of one response. The reasoning gate maps its EOS to the stop tokens."""

    def __init__(self, tools: ToolSet, *, allow_padding: bool) -> None:
        """`allow_padding` allows whitespace at the end, while `min_tokens` masks stop tokens."""
        self._tools = tools
        self._vocabulary = vocabulary = tools.matchers.vocabulary
        self._padding = vocabulary.spaces if allow_padding else frozenset()
        self._rows = BitmaskRows()
        self._time_budget = TimeBudget()
        self._history: deque[_State] = deque(maxlen=_MAX_ROLLBACK_TOKENS)
        self._state = self._initial_state = _State("required" if tools.is_forced else "text")

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        accepted_count = self._consume_tokens(tokens)
        if accepted_count < len(tokens):
            self.rollback(accepted_count)
        return accepted_count == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        matcher = self._state.matcher
        is_all_text = all(map(self._vocabulary.is_text, tokens))
        if matcher and is_all_text and matcher.count_valid_tokens(tokens) == len(tokens):
            return list(tokens)  # fast path for most draft tokens
        accepted_count = self._consume_tokens(tokens)
        self.rollback(accepted_count)
        return tokens[:accepted_count]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            undone_state, self._state = self._state, self._history.pop()
            if undone_state.matcher is not None and undone_state.matcher is self._state.matcher:
                undone_state.matcher.rollback_token()

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row, state = self._rows.get_row(bitmask, batch_index), self._state
        row.fill(0xFFFFFFFF if state.phase == "text" else 0)
        if state.matcher is not None:
            self._fill_from_matcher(state.matcher, row, self._get_end_marker(state))
        elif state.phase != "text":
            set_allowed(row, self._get_allowed_tokens(state))

    def _consume_tokens(self, tokens: list[int]) -> int:
        """Advance by `tokens` until one is rejected, and return the number accepted."""
        for accepted_count, token in enumerate(tokens):
            state = self._get_next_state(self._state, token)
            if state is None:
                return accepted_count
            self._history.append(self._state)
            self._state = state
        return len(tokens)

    def _get_next_state(self, state: _State, token: int) -> _State | None:
        """Return the state after `token`, or None if `token` is not allowed."""
        vocabulary = self._vocabulary
        if state.matcher is not None:
            return self._get_next_state_in_call(state, state.matcher, token)
        if state.phase != "text" and token not in self._get_allowed_tokens(state):
            return None
        if token == vocabulary.section:
            return _State("section", True, state.has_called)
        if token == vocabulary.call:
            matcher = CallMatcher(self._tools.matchers, self._time_budget, "", self._tools.ids)
            return _State("id", state.is_in_section, state.has_called, matcher=matcher)
        if state.phase == "text":
            return state
        if token == vocabulary.section_end:
            return _State(
                "text" if self._can_resume_text(state) else "done", False, state.has_called
            )
        return state._replace(is_after_space=True)

    def _get_allowed_tokens(self, state: _State) -> list[int]:
        """Return the token ids that are allowed in `state`, which is outside a call."""
        vocabulary, tools, phase = self._vocabulary, self._tools, state.phase
        if phase == "done":
            return [vocabulary.eos, *self._padding]
        allowed_ids = [] if state.is_after_space else [*vocabulary.spaces]
        if not (tools.is_single and state.has_called):
            allowed_ids.append(vocabulary.call)
        if phase == "required":
            allowed_ids.append(vocabulary.section)
        elif phase == "called" or not tools.is_forced:
            allowed_ids += [vocabulary.section_end, vocabulary.eos]
        return allowed_ids

    def _can_resume_text(self, state: _State) -> bool:
        return not (self._tools.is_forced or (self._tools.is_single and state.has_called))

    def _get_end_marker(self, state: _State) -> int:
        return self._vocabulary.arguments if state.phase == "id" else self._vocabulary.call_end

    def _fill_from_matcher(self, matcher: CallMatcher, row: BitmaskRow, end_marker: int) -> None:
        """Copy the mask of `matcher` to `row`, with the marker `end_marker` in place of EOS."""
        mask = matcher.compute_mask()[: len(row)]
        row[: len(mask)] = mask
        if is_allowed(row, self._vocabulary.eos):
            set_allowed(row, [self._vocabulary.eos], allowed=False)
            set_allowed(row, [end_marker])

    def _get_next_state_in_call(
        self, state: _State, matcher: CallMatcher, token: int
    ) -> _State | None:
        if token == self._get_end_marker(state) and matcher.is_complete():
            return self._start_arguments(state) if state.phase == "id" else self._finish_call(state)
        if not (self._vocabulary.is_text(token) and matcher.accept_token(token)):
            return None
        if state.phase == "id":
            return state._replace(call_id=state.call_id + self._vocabulary.texts[token])
        return state

    def _start_arguments(self, state: _State) -> _State:
        name = state.call_id.decode().partition(".")[2].rpartition(":")[0]
        matcher = CallMatcher(
            self._tools.matchers, self._time_budget, name, self._tools.arguments[name]
        )
        return state._replace(phase="arguments", matcher=matcher)

    def _finish_call(self, state: _State) -> _State:
        called_state = _State("called", state.is_in_section, has_called=True)
        can_resume_text = not state.is_in_section and self._can_resume_text(called_state)
        return called_state._replace(phase="text") if can_resume_text else called_state
