"""The streaming parser for K3's output. `states` describes how its state machine works."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from ..interface import BaseStreamParser
from ..json_scanner import StringScanner
from ..marker_matching import MarkerVocabulary
from ..output_buffer import OutputBuffer
from ..parts import ParserDelta, ParserOptions, StartState
from ..transitions import SAME
from .call_lookahead import CallLookahead
from .calls import CallWriter
from .lexer import Lexeme, Lexer, get_text
from .states import (
    LEAVE_ACTIONS,
    LITERAL_EVENTS,
    LITERAL_SUCCESSORS,
    TRANSITIONS,
    Action,
    Event,
    State,
)
from .tags import Tag

_INITIAL_STATES: dict[StartState, State] = {
    "either": State.BEFORE_CONTENT,
    "reasoning": State.REASONING,
    "content": State.CONTENT,
}
# These are used for every token, and a global is several times faster than an enum attribute.
_REASONING, _CONTENT, _VALUE = State.REASONING, State.CONTENT, State.VALUE


class K3StreamParser(BaseStreamParser):
    """Parses one choice in K3's format."""

    def __init__(
        self, options: ParserOptions, start: StartState, vocabulary: MarkerVocabulary
    ) -> None:
        self._options = options
        self._lexer = Lexer(vocabulary, allows_literals=options.allows_literal_markers)
        self._buffer = OutputBuffer(options)
        self._state = _INITIAL_STATES[start]
        self._enclosing_state = State.BETWEEN_ELEMENTS
        self._whitespace: list[str] = []
        self._filler: list[str] = []  # the text in TOOLS since the last call
        self._lookahead: CallLookahead | None = None
        self._call: CallWriter | None = None
        self._pending_literal: Tag | None = None  # the next lexeme decides whether it is text
        self._first_char = ""  # the first non-whitespace character of the open content or value
        self._string_scanner: StringScanner | None = None  # set if that is constrained JSON

    @property
    def has_reasoning_ended(self) -> bool:
        return bool(self._lookahead) or self._state is not _REASONING

    def feed(self, text: str, ids: Sequence[int] = ()) -> list[ParserDelta]:
        if self._pending_literal or self._lookahead or not self._lexer.is_plain_text(text, ids):
            self._process_lexemes(self._lexer.read_delta(text, ids))
        elif not text:
            return []
        # Fast paths: almost every delta is text that does not change the state.
        elif self._state is _REASONING:
            self._buffer.reasoning.append(text)
            return [ParserDelta("reasoning", text)] if self._options.includes_reasoning else []
        elif self._state is _CONTENT:
            self._emit_content(text)
        elif self._state is _VALUE:
            self._write_value(text)
        else:
            self._process_lexemes([text])
        return self._buffer.take_deltas()

    def _end_output(self, reason: str) -> None:
        self._buffer.is_truncated = reason != "stop"
        self._process_lexemes(self._lexer.flush_pending(is_truncated=self._buffer.is_truncated))
        if lookahead := self._lookahead:
            self._process_lexemes(
                self._end_lookahead(lookahead.lexemes, lookahead.resolve_at_end())
            )
        self._resolve_pending_literal(None)
        self._dispatch_event(Event.OUTPUT_END, "")

    # The state machine.

    def _process_lexemes(self, lexemes: list[Lexeme]) -> None:
        for lexeme in lexemes:
            if lookahead := self._lookahead:
                if (is_call := lookahead.read_lexeme(lexeme)) is not None:
                    # If this lexeme is not part of a call, it may begin another call.
                    undecided = [] if is_call else [lookahead.lexemes.pop()]
                    decided = self._end_lookahead(lookahead.lexemes, is_call)
                    self._process_lexemes(decided + undecided)
                continue
            self._resolve_pending_literal(lexeme)
            if isinstance(lexeme, str):
                self._dispatch_event(Event.WHITESPACE if lexeme.isspace() else Event.TEXT, lexeme)
            elif self._is_text(lexeme):
                self._dispatch_event(Event.TEXT, lexeme)
            elif (
                lexeme.is_literal
                and lexeme.event in LITERAL_SUCCESSORS
                and self._state in LITERAL_EVENTS
            ):
                self._pending_literal = lexeme
            elif self._needs_lookahead(lexeme):
                self._lookahead = CallLookahead(lexeme)
            else:
                self._dispatch_event(self._classify_tag(lexeme), lexeme)

    def _classify_tag(self, tag: Tag) -> Event:
        event = Event.STRAY_TAG if tag.begins_call is False else tag.event
        if self._state is _REASONING and self._options.has_structured_output:
            # The response format starts after these tags, so its content follows them.
            starts_format = event is Event.RESPONSE_END or (
                event is Event.STRAY_TAG and self._options.has_only_format
            )
            if starts_format:
                self._buffer.repairs.add("missing-marker")
                return Event.THINK_END
        return event

    def _needs_lookahead(self, tag: Tag) -> bool:
        if tag.begins_call is not None or tag.event not in (Event.TOOLS, Event.CALL):
            return False
        is_inside_tools = self._state in (State.TOOLS, State.CALL, State.VALUE)
        return not (is_inside_tools and tag.get_attribute("tool"))

    def _end_lookahead(self, lexemes: list[Lexeme], is_call: bool) -> list[Lexeme]:
        """Return the buffered `lexemes`, with `is_call` stored in their tags."""
        self._lookahead = None
        return [
            lexeme if isinstance(lexeme, str) else lexeme._replace(begins_call=is_call)
            for lexeme in lexemes
        ]

    def _resolve_pending_literal(self, next_lexeme: Lexeme | None) -> None:
        """Process a pending literal closing tag, as a tag or as text depending on `next_lexeme`.

        `next_lexeme` is None at the end of the output.
        """
        tag, self._pending_literal = self._pending_literal, None
        if tag is None:
            return
        is_tag = next_lexeme is None
        if isinstance(next_lexeme, Tag):
            is_call_forced = self._options.requires_call or self._options.named_tool
            is_quoted_call = (
                next_lexeme.event is Event.TOOLS and next_lexeme.is_literal and not is_call_forced
            )
            is_tag = next_lexeme.event in LITERAL_SUCCESSORS[tag.event] and not is_quoted_call
        if is_tag:  # the model may have intended text, which the grammar then truncated
            self._buffer.repairs.add("dropped-text")
        self._dispatch_event(tag.event if is_tag else Event.TEXT, tag)

    def _dispatch_event(self, event: Event, lexeme: Lexeme) -> None:
        """Run the transition for `event` in the current state."""
        action, next_state = TRANSITIONS[self._state][event]
        if action is Action.OPEN_CALL:
            is_inside_tools = self._state is State.TOOLS
            self._enclosing_state = State.TOOLS if is_inside_tools else State.BETWEEN_ELEMENTS
            if not is_inside_tools:
                self._buffer.repairs.add("missing-marker")
        if next_state is not SAME and not isinstance(lexeme, str) and event is not Event.TEXT:
            self._first_char, self._string_scanner = "", None
        self._ACTIONS[action](self, lexeme)
        if next_state is not SAME:
            self._state = next_state if isinstance(next_state, State) else self._enclosing_state
        if action in LEAVE_ACTIONS:
            self._buffer.repairs.add("missing-marker")
            self._dispatch_event(event, lexeme)

    def _is_text(self, tag: Tag) -> bool:
        state, scanner = self._state, self._string_scanner
        if scanner and scanner.in_string and (tag.is_literal or state is _CONTENT):
            return True
        if tag.is_literal:
            return state in LITERAL_EVENTS and tag.event not in LITERAL_EVENTS[state]
        has_content = state is _CONTENT and bool(self._first_char)
        return has_content and tag.event in (Event.THINK, Event.THINK_END)

    def _track_json_strings(self, text: str, *, has_grammar: bool) -> None:
        """Track whether `text` ends inside a JSON string, where a grammar allows any tag."""
        if not self._first_char:
            self._first_char = text.lstrip()[:1]
            if has_grammar and self._first_char in ("{", "[", '"'):
                self._string_scanner = StringScanner()
        if self._string_scanner:
            self._string_scanner.scan_text(text)

    # The actions.

    def _skip_lexeme(self, lexeme: Lexeme) -> None:
        pass

    def _drop_lexeme(self, lexeme: Lexeme) -> None:
        self._buffer.repairs.add("dropped-text")

    def _emit_reasoning(self, lexeme: Lexeme) -> None:
        self._buffer.reasoning.append(text := get_text(lexeme))
        if self._options.includes_reasoning:
            self._buffer.deltas.append(ParserDelta("reasoning", text))

    def _emit_content(self, lexeme: Lexeme) -> None:
        text = get_text(lexeme)
        self._track_json_strings(text, has_grammar=self._options.has_structured_output)
        if self._whitespace:
            text, self._whitespace = "".join(self._whitespace) + text, []
        self._buffer.add_content(text)

    def _buffer_whitespace(self, lexeme: Lexeme) -> None:
        self._whitespace.append(get_text(lexeme))

    def _discard_whitespace(self, lexeme: Lexeme) -> None:
        self._whitespace.clear()

    def _buffer_filler(self, lexeme: Lexeme) -> None:
        self._filler.append(get_text(lexeme))

    def _take_filler(self) -> str:
        """Remove and return the buffered filler. Return "" if it is only whitespace."""
        filler, self._filler = "".join(self._filler), []
        return "" if filler.isspace() else filler

    def _drop_filler(self, lexeme: Lexeme) -> None:
        if self._take_filler():
            self._drop_lexeme(lexeme)

    def _emit_filler(self, lexeme: Lexeme) -> None:
        if filler := self._take_filler():
            self._buffer.repairs.add("missing-marker")
            self._buffer.add_content(filler)

    def _repeat_reasoning(self, lexeme: Lexeme) -> None:
        self._buffer.repairs.add("missing-marker")
        if self._buffer.reasoning:
            self._buffer.add_content("".join(self._buffer.reasoning))

    def _open_call(self, lexeme: Lexeme) -> None:
        self._discard_whitespace(lexeme)
        self._drop_filler(lexeme)
        self._call = CallWriter(self._buffer, _get_attribute(lexeme, "tool"))

    def _open_argument(self, lexeme: Lexeme) -> None:
        value_type = _get_attribute(lexeme, "type") or "string"
        if value_type == "string":
            self._first_char = '"'  # the value is raw text, so it is never scanned as JSON
        if call := self._call:
            key = _get_attribute(lexeme, "key") or ""
            call.write(call.arguments.open_argument(key, value_type))

    def _open_json(self, lexeme: Lexeme) -> None:
        if self._call:
            self._call.arguments.open_json()

    def _write_value(self, lexeme: Lexeme) -> None:
        text = get_text(lexeme)
        self._track_json_strings(text, has_grammar=self._options.allows_literal_markers)
        if call := self._call:
            call.write(call.arguments.write(text))

    def _close_value(self, lexeme: Lexeme) -> None:
        if call := self._call:
            call.write(call.arguments.close_value())

    def _close_call(self, lexeme: Lexeme) -> None:
        if self._call:
            self._call.close()
        self._call = None

    def _truncate_call(self, lexeme: Lexeme) -> None:
        if self._call:
            self._call.close_at_output_end()
        self._call = None

    def _truncate_call_tag(self, lexeme: Lexeme) -> None:
        if not self._buffer.is_at_call_limit:
            self._buffer.record_call_end(is_truncated=True)

    _ACTIONS: ClassVar[dict[Action, Callable[["K3StreamParser", Lexeme], None]]] = {
        Action.SKIP: _skip_lexeme,
        Action.DROP: _drop_lexeme,
        Action.EMIT_REASONING: _emit_reasoning,
        Action.EMIT_CONTENT: _emit_content,
        Action.BUFFER_WHITESPACE: _buffer_whitespace,
        Action.DISCARD_WHITESPACE: _discard_whitespace,
        Action.BUFFER_FILLER: _buffer_filler,
        Action.DROP_FILLER: _drop_filler,
        Action.EMIT_FILLER: _emit_filler,
        Action.REPEAT_REASONING: _repeat_reasoning,
        Action.OPEN_CALL: _open_call,
        Action.OPEN_ARGUMENT: _open_argument,
        Action.OPEN_JSON: _open_json,
        Action.WRITE_VALUE: _write_value,
        Action.CLOSE_VALUE: _close_value,
        Action.CLOSE_CALL: _close_call,
        Action.TRUNCATE_CALL: _truncate_call,
        Action.TRUNCATE_CALL_TAG: _truncate_call_tag,
        Action.LEAVE_TEXT: _skip_lexeme,
        Action.LEAVE_VALUE: _close_value,
        Action.LEAVE_CALL: _close_call,
        Action.LEAVE_TOOLS: _emit_filler,
    }


def _get_attribute(lexeme: Lexeme, name: str) -> str | None:
    return lexeme.get_attribute(name) if isinstance(lexeme, Tag) else None
