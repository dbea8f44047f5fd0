"""The states, events, actions and transition table of the K2 parser.

Theory of operation
-------------------

The lexer splits the output into lexemes: markers and text. The parser classifies each lexeme as an
`Event`, looks up the current state and that event in `TABLE`, runs the action and enters the next
state. Nothing else changes the state. A well-formed response takes this path:

    REASONING -> BEFORE_CONTENT -> CONTENT -> SECTION -> CALL_ID -> ARGUMENTS -> SECTION
    -> AFTER_CALLS

A marker that can begin a call is classified only after `CallLookahead` has determined whether a
call follows. Until then, the lexemes are buffered and the state does not change. If no call
follows, the event is `STRAY_MARKER`.

Splitting a text in two never changes the effect of its events, so the response does not depend on
how the output is divided into steps.

In addition to its state and its buffered text, the parser stores two facts:

- Whether the think block is open. A call ends the reasoning without closing the block, so the next
  `</think>` is still `THINK_END`. Any other think tag is a `STRAY_THINK_TAG`.
- Whether calls are inside a section. In the table, `ENCLOSING` means whichever of `SECTION` and
  `AFTER_CALLS` was entered last.

The parser options select the initial state and affect how a lexeme is classified. They never change
the table, with one exception: a parser that forwards its content to another parser enters
`VERBATIM` as soon as the reasoning ends.

*Filler* is text inside a section that is not part of a call.
"""

from enum import auto

from ..transitions import ENCLOSING, SAME, RelativeState, TableEnum, expand_table
from . import markers


class State(TableEnum):
    """The parser's position in the output."""

    UNDECIDED = auto()  # the prompt does not determine whether the model reasons
    REASONING = auto()
    BEFORE_CONTENT = auto()  # the reasoning has ended, and only whitespace has followed
    CONTENT = auto()
    VERBATIM = auto()  # a grammar constrains the remaining output, or another parser reads it
    SECTION = auto()  # inside a section, but outside its calls
    AFTER_CALLS = auto()  # outside a section, with only whitespace after the last call
    CALL_ID = auto()
    ARGUMENTS = auto()
    STRING_LOOKAHEAD = auto()  # after a marker in an argument string that may be unclosed
    CALL_LIST = auto()  # inside the JSON list with which older releases force calls
    FINISHED = auto()


class Event(TableEnum):
    """The meaning of a lexeme in the current state."""

    TEXT = auto()
    WHITESPACE = auto()  # text that is only whitespace
    THINK = auto()  # `<think>` at the start of the output
    THINK_END = auto()
    STRAY_THINK_TAG = auto()
    STRAY_MARKER = auto()  # a marker that no call follows
    SECTION = auto()
    SECTION_END = auto()
    CALL = auto()
    ARGUMENTS = auto()
    CALL_END = auto()
    QUOTED_END = auto()  # a marker that would end the call, inside a string of its arguments
    LOOKAHEAD_RESULT = auto()  # `StringLookahead` has returned its result
    BRACE = auto()  # text with a `{` after an id, so the argument marker is missing
    FORCED_OBJECT = auto()  # JSON content that is the arguments of the named tool
    FORCED_LIST = auto()  # JSON content that is the list of required calls
    UNPARSED = auto()  # the first lexeme of the verbatim output
    OUTPUT_END = auto()
    OTHER = auto()  # in `TABLE`, every event that the row does not list


class Action(TableEnum):
    """What the parser does with a lexeme."""

    SKIP = auto()  # ignore a marker that is in its expected position
    DROP = auto()  # ignore the lexeme, and record a repair unless it is blank
    EMIT_REASONING = auto()
    EMIT_CONTENT = auto()  # emit the buffered whitespace and the lexeme
    BUFFER_WHITESPACE = auto()
    EMIT_WHITESPACE = auto()  # emit the buffered whitespace as content
    DISCARD_PENDING = auto()  # discard the buffered whitespace, the partial id and the lexeme
    APPEND_ID = auto()
    OPEN_CALL = auto()  # open a call with the buffered id
    OPEN_CALL_AFTER_FILLER = auto()  # the same, for a call without a begin marker
    OPEN_CALL_AT_BRACE = auto()
    OPEN_NAMED_CALL = auto()
    OPEN_CALL_LIST = auto()
    EMIT_EMPTY_CALL = auto()  # emit a call without arguments, if the id names a tool
    WRITE_ARGUMENTS = auto()  # write the lexeme to the open call or call list
    CLOSE_CALL = auto()  # close the open call or call list
    TRUNCATE_ID = auto()
    END_SECTION = auto()
    START_STRING_LOOKAHEAD = auto()
    FEED_STRING_LOOKAHEAD = auto()


NextState = State | RelativeState
Row = dict[Event, tuple[Action, NextState]]

_CALLS_BEGIN: Row = {
    Event.SECTION: (Action.DISCARD_PENDING, State.SECTION),
    Event.CALL: (Action.DISCARD_PENDING, State.CALL_ID),
}
_FORCED_CALLS_BEGIN: Row = {
    Event.FORCED_OBJECT: (Action.OPEN_NAMED_CALL, State.ARGUMENTS),
    Event.FORCED_LIST: (Action.OPEN_CALL_LIST, State.CALL_LIST),
}
_CONTENT_BEGINS: Row = {
    Event.WHITESPACE: (Action.BUFFER_WHITESPACE, SAME),
    Event.TEXT: (Action.EMIT_CONTENT, State.CONTENT),
    Event.UNPARSED: (Action.EMIT_CONTENT, State.VERBATIM),
}

TABLE: dict[State, Row] = {
    State.UNDECIDED: {
        Event.THINK: (Action.DISCARD_PENDING, State.REASONING),
        **_CONTENT_BEGINS,
        **_CALLS_BEGIN,
        **_FORCED_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.EMIT_WHITESPACE, State.FINISHED),
        Event.OTHER: (Action.DROP, State.BEFORE_CONTENT),
    },
    State.REASONING: {
        Event.TEXT: (Action.EMIT_REASONING, SAME),
        Event.WHITESPACE: (Action.EMIT_REASONING, SAME),
        Event.THINK_END: (Action.SKIP, State.BEFORE_CONTENT),
        Event.UNPARSED: (Action.EMIT_CONTENT, State.VERBATIM),
        **_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.DROP, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.BEFORE_CONTENT: {
        **_CONTENT_BEGINS,
        **_CALLS_BEGIN,
        **_FORCED_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.EMIT_WHITESPACE, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.CONTENT: {
        Event.TEXT: (Action.EMIT_CONTENT, SAME),
        Event.WHITESPACE: (Action.EMIT_CONTENT, SAME),
        Event.STRAY_THINK_TAG: (Action.EMIT_CONTENT, SAME),
        Event.UNPARSED: (Action.EMIT_CONTENT, State.VERBATIM),
        **_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.DROP, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.VERBATIM: {
        Event.OUTPUT_END: (Action.DROP, State.FINISHED),
        Event.OTHER: (Action.EMIT_CONTENT, SAME),
    },
    State.SECTION: {
        Event.TEXT: (Action.APPEND_ID, SAME),
        Event.WHITESPACE: (Action.APPEND_ID, SAME),
        **_CALLS_BEGIN,
        Event.ARGUMENTS: (Action.OPEN_CALL_AFTER_FILLER, State.ARGUMENTS),
        Event.BRACE: (Action.OPEN_CALL_AT_BRACE, State.ARGUMENTS),
        Event.CALL_END: (Action.EMIT_EMPTY_CALL, SAME),
        Event.SECTION_END: (Action.DISCARD_PENDING, State.AFTER_CALLS),
        Event.OUTPUT_END: (Action.END_SECTION, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.AFTER_CALLS: {
        **_CONTENT_BEGINS,
        **_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.DROP, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.CALL_ID: {
        Event.TEXT: (Action.APPEND_ID, SAME),
        Event.WHITESPACE: (Action.APPEND_ID, SAME),
        Event.ARGUMENTS: (Action.OPEN_CALL, State.ARGUMENTS),
        Event.BRACE: (Action.OPEN_CALL_AT_BRACE, State.ARGUMENTS),
        Event.CALL_END: (Action.EMIT_EMPTY_CALL, ENCLOSING),
        Event.SECTION_END: (Action.DISCARD_PENDING, State.AFTER_CALLS),
        **_CALLS_BEGIN,
        Event.OUTPUT_END: (Action.TRUNCATE_ID, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.ARGUMENTS: {
        Event.TEXT: (Action.WRITE_ARGUMENTS, SAME),
        Event.WHITESPACE: (Action.WRITE_ARGUMENTS, SAME),
        Event.QUOTED_END: (Action.START_STRING_LOOKAHEAD, State.STRING_LOOKAHEAD),
        Event.CALL_END: (Action.CLOSE_CALL, ENCLOSING),
        Event.CALL: (Action.CLOSE_CALL, State.CALL_ID),
        Event.SECTION: (Action.CLOSE_CALL, State.SECTION),
        Event.SECTION_END: (Action.CLOSE_CALL, State.AFTER_CALLS),
        Event.OUTPUT_END: (Action.CLOSE_CALL, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.STRING_LOOKAHEAD: {
        Event.LOOKAHEAD_RESULT: (Action.WRITE_ARGUMENTS, State.ARGUMENTS),
        Event.OTHER: (Action.FEED_STRING_LOOKAHEAD, SAME),
    },
    State.CALL_LIST: {
        Event.TEXT: (Action.WRITE_ARGUMENTS, SAME),
        Event.WHITESPACE: (Action.WRITE_ARGUMENTS, SAME),
        Event.OUTPUT_END: (Action.CLOSE_CALL, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.FINISHED: {Event.OTHER: (Action.DROP, SAME)},
}

TRANSITIONS = expand_table(TABLE, Event, default=Event.OTHER)

MARKER_EVENTS = {
    markers.SECTION: Event.SECTION,
    markers.SECTION_END: Event.SECTION_END,
    markers.CALL: Event.CALL,
    markers.ARGUMENTS: Event.ARGUMENTS,
    markers.CALL_END: Event.CALL_END,
}

# The states in which content can begin, because only reasoning and whitespace have been read.
CONTENT_START_STATES = frozenset({State.UNDECIDED, State.BEFORE_CONTENT})
# The states in which a literal marker from the lexer counts as a marker. The lexer returns a
# literal section begin only before a call, so that one counts wherever a grammar can be active.
LITERAL_MARKER_STATES = frozenset(
    {State.SECTION, State.AFTER_CALLS, State.CALL_ID, State.ARGUMENTS}
)
# The states in which no marker begins a call.
NO_CALL_MARKER_STATES = frozenset({State.VERBATIM, State.CALL_LIST, State.FINISHED})
# The transitions that compensate for a marker which the model omitted.
MISSING_MARKER_TRANSITIONS = frozenset(
    {
        (state, Event.CALL)
        for state in State
        if state not in (State.SECTION, State.CALL_ID, State.VERBATIM, State.STRING_LOOKAHEAD)
    }
    | {(State.ARGUMENTS, Event.SECTION), (State.ARGUMENTS, Event.SECTION_END)}
    | {(State.SECTION, Event.ARGUMENTS), (State.SECTION, Event.BRACE), (State.CALL_ID, Event.BRACE)}
)
