"""The streaming parser for K2's output. `states` describes how its state machine works."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from ..interface import BaseStreamParser
from ..marker_matching import MarkerVocabulary
from ..parts import ParserDelta, ParserOptions, StartState
from ..transitions import SAME
from . import markers
from .call_ids import extract_tool_name, parse_native_name
from .call_lookahead import MAX_LOOKAHEAD_CHARS, CallLookahead, is_partial_id
from .calls import CallListWriter, CallWriter, K2OutputBuffer
from .lexer import Lexeme, Lexer, Marker, get_text
from .states import (
    CONTENT_START_STATES,
    LITERAL_MARKER_STATES,
    MARKER_EVENTS,
    MISSING_MARKER_TRANSITIONS,
    NO_CALL_MARKER_STATES,
    TRANSITIONS,
    Action,
    Event,
    State,
)
from .string_lookahead import StringLookahead, StringLookaheadResult

_INITIAL_STATES: dict[StartState, State] = {
    "either": State.UNDECIDED,
    "reasoning": State.REASONING,
    "content": State.BEFORE_CONTENT,
}
# These are used for every token, and a global is several times faster than an enum attribute.
_REASONING, _CONTENT, _ARGUMENTS = State.REASONING, State.CONTENT, State.ARGUMENTS
_VERBATIM = State.VERBATIM
_REASONING_STATES = frozenset({State.UNDECIDED, State.REASONING})
_ENCLOSING_STATES = frozenset({State.SECTION, State.AFTER_CALLS})
_THINK_EVENTS = frozenset({Event.THINK, Event.THINK_END})


class K2StreamParser(BaseStreamParser):
    """Parses one choice in K2's format. Without `vocabulary`, markers are matched by text only."""

    def __init__(
        self, options: ParserOptions, start: StartState, vocabulary: MarkerVocabulary | None = None
    ) -> None:
        start = start if options.parses_reasoning else "content"
        self._options = options
        self._lexer = Lexer(
            vocabulary,
            parses_think_tags=options.parses_reasoning,
            allows_literals=options.allows_literal_markers,
        )
        self._buffer: K2OutputBuffer = K2OutputBuffer(options)
        self._state = State.FINISHED
        self._is_think_block_open = start == "reasoning"
        self._enclosing_state = State.AFTER_CALLS
        self._pending = _PendingInput()
        self._lookahead: CallLookahead | None = None
        self._enter_state(_INITIAL_STATES[start])

    @property
    def has_reasoning_ended(self) -> bool:
        return bool(self._lookahead) or self._state not in _REASONING_STATES

    def feed(self, text: str, ids: Sequence[int] = ()) -> list[ParserDelta]:
        if self._lookahead or not self._lexer.is_plain_text(text, ids):
            self._process_lexemes(self._lexer.read_delta(text, ids))
            if self._state is _VERBATIM:
                self._process_lexemes(self._lexer.flush_pending())
        elif not text:
            return []
        # Fast paths: almost every delta is text that does not change the state.
        elif self._state is _REASONING:
            if not self._options.includes_reasoning:
                return []
            if self._options.flushes_reasoning:
                self._buffer.reasoning.append(text)
            return [ParserDelta("reasoning", text)]
        elif self._state is _CONTENT:
            return [ParserDelta("content", text)]
        elif self._state is _ARGUMENTS:
            self._write_arguments(text)
        elif self._state is _VERBATIM:
            self._emit_content(text)
        else:
            self._process_lexemes([text])
        return self._buffer.take_deltas()

    def _end_output(self, reason: str) -> None:
        buffer, pending = self._buffer, self._pending
        self._process_lexemes(self._lexer.flush_pending())
        is_truncated = reason != "stop"
        while pending.string_lookahead or self._lookahead:
            if pending.string_lookahead:
                result = pending.string_lookahead.resolve_at_end(
                    is_truncated=is_truncated, has_grammar=self._options.has_tool_grammar
                )
                self._end_string_lookahead(result)
            elif lookahead := self._lookahead:
                is_call = lookahead.resolve_at_end(is_truncated=is_truncated)
                self._end_call_lookahead(lookahead.lexemes, is_call)
            self._process_lexemes([])
        buffer.has_ended, buffer.is_truncated = True, is_truncated
        if buffer.should_flush_reasoning(reason):
            pending.whitespace.clear()  # it would count as content and prevent the flush
        self._dispatch_event(Event.OUTPUT_END, "")

    # The state machine.

    def _process_lexemes(self, lexemes: list[Lexeme]) -> None:
        """Process `lexemes`, and any lexemes that a lookahead pushes back."""
        stack = self._pending.lexeme_stack
        stack.extend(reversed(lexemes))
        while stack:
            lexeme = stack.pop()
            if lookahead := self._lookahead:
                if (is_call := lookahead.read_lexeme(lexeme)) is not None:
                    is_opener = isinstance(lexeme, Marker) and lexeme.kind in markers.OPENERS
                    if is_opener or not is_call:  # this lexeme may begin another call
                        stack.append(lookahead.lexemes.pop())
                    self._end_call_lookahead(lookahead.lexemes, is_call)
            elif isinstance(lexeme, str):
                self._dispatch_event(self._classify_text(lexeme), lexeme)
            elif self._needs_lookahead(lexeme, event := self._classify_marker(lexeme)):
                self._lookahead = CallLookahead(lexeme, self._options.tools, self._get_filler())
            else:
                self._dispatch_event(event, lexeme)

    def _needs_lookahead(self, marker: Marker, event: Event) -> bool:
        if marker.begins_call is not None or self._state in NO_CALL_MARKER_STATES:
            return False
        if event is Event.UNPARSED and self._state is State.REASONING:
            # A grammar becomes active at the marker's token, and vLLM switches parsers there.
            return not (self._options.has_structured_output or self._options.forwards_content)
        if event is Event.ARGUMENTS:
            return self._state is State.SECTION
        return event in (Event.SECTION, Event.CALL)

    def _get_filler(self) -> str | None:
        """Return the end of the text since the last call, or None outside a section."""
        if self._enclosing_state is not State.SECTION:
            return None
        return "".join(self._pending.id_segments[-MAX_LOOKAHEAD_CHARS:])[-MAX_LOOKAHEAD_CHARS:]

    def _end_call_lookahead(self, lexemes: list[Lexeme], is_call: bool) -> None:
        """Push the buffered `lexemes` back, with `is_call` stored in their undecided markers."""
        self._lookahead = None
        self._pending.lexeme_stack.extend(
            lexeme._replace(begins_call=is_call)
            if isinstance(lexeme, Marker) and lexeme.begins_call is None
            else lexeme
            for lexeme in reversed(lexemes)
        )

    def _dispatch_event(self, event: Event, lexeme: Lexeme) -> None:
        """Run the transition for `event` in the current state."""
        action, next_state = TRANSITIONS[self._state][event]
        if event in _THINK_EVENTS:
            self._is_think_block_open = event is Event.THINK
        if (self._state, event) in MISSING_MARKER_TRANSITIONS:
            self._buffer.repairs.add("missing-marker")
        self._ACTIONS[action](self, lexeme)
        if next_state is not SAME:
            self._enter_state(
                next_state if isinstance(next_state, State) else self._enclosing_state
            )

    def _enter_state(self, state: State) -> None:
        if state in _ENCLOSING_STATES:
            self._enclosing_state = state
        is_forwarded = self._options.forwards_content and state in (
            State.BEFORE_CONTENT,
            State.CONTENT,
        )
        self._state = State.VERBATIM if is_forwarded else state

    # The classification of lexemes.

    def _classify_text(self, text: str) -> Event:
        options = self._options
        if text.isspace():
            return Event.WHITESPACE
        if self._state in CONTENT_START_STATES:
            first_char = text.lstrip()[0]
            if first_char == "{" and options.named_tool:
                return Event.FORCED_OBJECT
            if first_char == "[" and options.requires_call and not options.has_tool_grammar:
                return Event.FORCED_LIST
            if options.has_structured_output:
                return Event.UNPARSED
        if "{" in text and self._state is State.CALL_ID:
            return Event.BRACE
        if "{" in text and self._state is State.SECTION and not self._pending.has_brace:
            self._pending.has_brace = True
            if parse_native_name(self._pending.get_id(text.partition("{")[0])):
                return Event.BRACE
        return Event.TEXT

    def _classify_marker(self, marker: Marker) -> Event:
        state, options, kind = self._state, self._options, marker.kind
        if self._pending.writer and self._pending.writer.in_string:
            ends_call = kind in markers.OPENERS | markers.CLOSERS and not marker.is_literal
            return Event.QUOTED_END if ends_call and state is State.ARGUMENTS else Event.TEXT
        accepts_literal = state in LITERAL_MARKER_STATES or (
            kind == markers.SECTION and state is not State.REASONING
        )
        is_stray = marker.begins_call is False and kind not in markers.THINK_TAGS
        if marker.is_literal and (is_stray or not accepts_literal):
            return self._classify_text(marker.text)
        starts_structured_output = options.has_structured_output and state in CONTENT_START_STATES
        if is_stray:
            return Event.UNPARSED if starts_structured_output else Event.STRAY_MARKER
        if kind == markers.THINK and state is State.UNDECIDED:
            return Event.THINK
        if kind == markers.THINK_END and self._is_think_block_open:
            return Event.THINK_END
        if kind in markers.OPENERS:
            return MARKER_EVENTS[kind] if options.expects_call_markers else Event.UNPARSED
        if starts_structured_output:
            return Event.UNPARSED
        if kind in markers.THINK_TAGS:
            is_text = state is State.AFTER_CALLS and self._buffer.has_content
            return Event.TEXT if is_text else Event.STRAY_THINK_TAG
        is_parsed = options.parses_calls or state is State.REASONING
        return MARKER_EVENTS[kind] if is_parsed else Event.UNPARSED

    # The actions.

    def _skip_lexeme(self, lexeme: Lexeme) -> None:
        pass

    def _drop_lexeme(self, lexeme: Lexeme) -> None:
        if get_text(lexeme).strip():
            self._buffer.repairs.add("dropped-text")

    def _emit_reasoning(self, lexeme: Lexeme) -> None:
        if self._options.includes_reasoning:
            self._buffer.deltas.append(ParserDelta("reasoning", get_text(lexeme)))
            if self._options.flushes_reasoning:
                self._buffer.reasoning.append(get_text(lexeme))

    def _emit_content(self, lexeme: Lexeme) -> None:
        if text := "".join(self._pending.whitespace) + get_text(lexeme):
            self._buffer.add_content(text)
        self._pending.whitespace.clear()

    def _buffer_whitespace(self, lexeme: Lexeme) -> None:
        self._pending.whitespace.append(get_text(lexeme))

    def _discard_pending(self, lexeme: Lexeme) -> None:
        if raw_id := self._pending.get_id():
            self._pending.discarded_id = raw_id if parse_native_name(raw_id) else ""
            is_call = self._state is State.CALL_ID
            self._buffer.repairs.add("dropped-call" if is_call else "dropped-text")
        self._pending.clear_text()

    def _append_id(self, lexeme: Lexeme) -> None:
        self._pending.id_segments.append(get_text(lexeme))

    def _set_writer(self, writer: CallWriter | CallListWriter) -> None:
        self._pending.writer, self._pending.discarded_id = writer, ""
        self._pending.clear_text()

    def _open_call(self, lexeme: Lexeme) -> None:
        raw_id = self._pending.get_id() or self._pending.discarded_id
        self._set_writer(CallWriter(self._buffer, raw_id))

    def _open_call_after_filler(self, lexeme: Lexeme) -> None:
        filler, prefix, suffix = self._pending.get_id().rpartition("functions.")
        if parse_native_name(prefix + suffix):
            self._drop_lexeme(filler)
            self._pending.id_segments = [prefix + suffix]
        self._open_call(lexeme)

    def _open_call_at_brace(self, lexeme: Lexeme) -> None:
        id_suffix, brace, arguments = get_text(lexeme).partition("{")
        raw_id = self._pending.get_id(id_suffix)
        self._set_writer(CallWriter(self._buffer, raw_id, can_infer_name=False))
        self._write_arguments(brace + arguments)

    def _open_named_call(self, lexeme: Lexeme) -> None:
        self._set_writer(CallWriter(self._buffer, None, self._options.named_tool))
        self._write_arguments(lexeme)

    def _open_call_list(self, lexeme: Lexeme) -> None:
        self._set_writer(CallListWriter(self._buffer))
        self._write_arguments(lexeme)

    def _emit_empty_call(self, lexeme: Lexeme) -> None:
        raw_id = self._pending.get_id()
        if parse_native_name(raw_id) or (
            self._state is State.CALL_ID and extract_tool_name(raw_id, self._options.tools)
        ):
            self._buffer.repairs.add("missing-marker")
            self._open_call(lexeme)
            self._close_call(lexeme)
        self._discard_pending(lexeme)

    def _write_arguments(self, lexeme: Lexeme) -> None:
        if self._pending.writer:
            self._pending.writer.write(lexeme if isinstance(lexeme, str) else lexeme.text)

    def _close_call(self, lexeme: Lexeme) -> None:
        if self._pending.writer:
            self._pending.writer.close()
        self._pending.writer = None

    def _truncate_id(self, lexeme: Lexeme) -> None:
        if not self._buffer.is_at_call_limit:
            self._buffer.ends_inside_call = self._buffer.is_truncated
            self._buffer.repairs.add("cut-call")

    def _end_section(self, lexeme: Lexeme) -> None:
        """End a section that was never closed. The text after its last call may be content."""
        text = self._pending.get_id()
        if text and is_partial_id(text, is_truncated=self._buffer.is_truncated):
            self._truncate_id(lexeme)
        elif text:
            self._buffer.repairs.add("missing-marker")
            self._buffer.add_content("".join(self._pending.id_segments))
        else:
            self._discard_pending(lexeme)

    def _start_string_lookahead(self, lexeme: Lexeme) -> None:
        if isinstance(writer := self._pending.writer, CallWriter):
            self._pending.string_lookahead = StringLookahead(lexeme, writer.last_char)

    def _feed_string_lookahead(self, lexeme: Lexeme) -> None:
        lookahead = self._pending.string_lookahead
        if lookahead and (result := lookahead.read_lexeme(lexeme)):
            self._end_string_lookahead(result)

    def _end_string_lookahead(self, result: StringLookaheadResult) -> None:
        pending = self._pending
        pending.string_lookahead = None
        self._dispatch_event(Event.LOOKAHEAD_RESULT, result.text)
        if result.is_unclosed and isinstance(pending.writer, CallWriter):
            pending.writer.end_string()
            # A section or call marker ends the call here, even if it is stray.
            if get_text(result.remaining[0]) in markers.OPENERS:
                self._dispatch_event(Event.CALL_END, "")
                self._buffer.repairs.add("missing-marker")
        pending.lexeme_stack.extend(reversed(result.remaining))

    _ACTIONS: ClassVar[dict[Action, Callable[["K2StreamParser", Lexeme], None]]] = {
        Action.SKIP: _skip_lexeme,
        Action.DROP: _drop_lexeme,
        Action.EMIT_REASONING: _emit_reasoning,
        Action.EMIT_CONTENT: _emit_content,
        Action.BUFFER_WHITESPACE: _buffer_whitespace,
        Action.EMIT_WHITESPACE: _emit_content,
        Action.DISCARD_PENDING: _discard_pending,
        Action.APPEND_ID: _append_id,
        Action.OPEN_CALL: _open_call,
        Action.OPEN_CALL_AFTER_FILLER: _open_call_after_filler,
        Action.OPEN_CALL_AT_BRACE: _open_call_at_brace,
        Action.OPEN_NAMED_CALL: _open_named_call,
        Action.OPEN_CALL_LIST: _open_call_list,
        Action.EMIT_EMPTY_CALL: _emit_empty_call,
        Action.WRITE_ARGUMENTS: _write_arguments,
        Action.CLOSE_CALL: _close_call,
        Action.TRUNCATE_ID: _truncate_id,
        Action.END_SECTION: _end_section,
        Action.START_STRING_LOOKAHEAD: _start_string_lookahead,
        Action.FEED_STRING_LOOKAHEAD: _feed_string_lookahead,
    }


class _PendingInput:
    """The input that the parser has read but not yet emitted."""

    def __init__(self) -> None:
        self.lexeme_stack: list[Lexeme] = []  # unprocessed lexemes; the next one is last
        self.whitespace: list[str] = []
        self.id_segments: list[str] = []  # in SECTION this is filler, unless a call follows
        self.discarded_id = ""  # names the call if a stray marker separates it from its arguments
        self.has_brace = False
        # This is set in ARGUMENTS, STRING_LOOKAHEAD and CALL_LIST.
        self.writer: CallWriter | CallListWriter | None = None
        self.string_lookahead: StringLookahead | None = None

    def get_id(self, suffix: str = "") -> str:
        """Return the buffered id followed by `suffix`, without outer whitespace."""
        return ("".join(self.id_segments) + suffix).strip()

    def clear_text(self) -> None:
        self.whitespace, self.id_segments, self.has_brace = [], [], False
