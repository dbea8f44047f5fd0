"""The states, events, actions and transition table of the K3 parser.

Theory of operation
-------------------

The lexer splits the output into lexemes: tags and text. The parser classifies each lexeme as an
`Event`, looks up the current state and that event in `TABLE`, runs the action and enters the next
state. Nothing else changes the state. A well-formed response takes this path:

    REASONING -> BEFORE_CONTENT -> CONTENT -> BETWEEN_ELEMENTS -> TOOLS -> CALL -> VALUE -> CALL
    -> TOOLS -> BETWEEN_ELEMENTS

Elements are nested: a message contains `think`, `response` and `tools`, `tools` contains calls, and
a call contains values. An element that the model did not close ends at the next tag of the same or
an outer level. The table expresses this with `LEAVE_ACTIONS`: after one of them, the same lexeme is
processed again in the next state.

A `tools` or `call` tag is classified only after `CallLookahead` has determined whether a call
follows. Until then, the lexemes are buffered and the state does not change. If no call follows, the
event is `STRAY_TAG`.

Splitting a text in two never changes the effect of its events, so the response does not depend on
how the output is divided into steps.

In the table, `ENCLOSING` means `TOOLS` if the call began there, and `BETWEEN_ELEMENTS` otherwise.
*Filler* is text inside `tools` that is not part of a call.
"""

from enum import auto

from ..transitions import ENCLOSING, SAME, RelativeState, TableEnum, expand_table


class State(TableEnum):
    """The parser's position in the output."""

    REASONING = auto()
    BEFORE_CONTENT = auto()  # outside all elements, with only reasoning and whitespace so far
    CONTENT = auto()
    BETWEEN_ELEMENTS = auto()  # outside all elements, after the content or the calls
    TOOLS = auto()  # inside `tools`, but outside its calls
    CALL = auto()  # inside a call, but outside its values
    VALUE = auto()  # inside `argument` or `json`
    FINISHED = auto()


class Event(TableEnum):
    """The meaning of a lexeme in the current state."""

    TEXT = auto()
    WHITESPACE = auto()  # text that is only whitespace
    THINK = auto()
    THINK_END = auto()
    RESPONSE = auto()
    RESPONSE_END = auto()
    TOOLS = auto()
    TOOLS_END = auto()
    CALL = auto()
    CALL_END = auto()
    ARGUMENT = auto()
    JSON = auto()
    VALUE_END = auto()
    MESSAGE = auto()  # an opening or closing `message` tag, or the end-of-message token
    STRAY_TAG = auto()  # a `tools` or `call` tag that no call follows
    TRUNCATED_TAG = auto()  # the output ends inside a tag
    TRUNCATED_CALL_TAG = auto()  # the output ends inside the opening tag of a call
    OUTPUT_END = auto()
    OTHER = auto()  # in `TABLE`, every event that the row does not list


class Action(TableEnum):
    """What the parser does with a lexeme."""

    SKIP = auto()  # ignore a lexeme that carries no further information
    DROP = auto()  # ignore an unexpected lexeme, and record a repair
    EMIT_REASONING = auto()
    EMIT_CONTENT = auto()  # emit the buffered whitespace and the lexeme
    BUFFER_WHITESPACE = auto()
    DISCARD_WHITESPACE = auto()
    BUFFER_FILLER = auto()
    DROP_FILLER = auto()
    EMIT_FILLER = auto()  # emit it as content, because `tools` was never closed
    REPEAT_REASONING = auto()  # emit it as content, because the model closed it like content
    OPEN_CALL = auto()
    OPEN_ARGUMENT = auto()
    OPEN_JSON = auto()
    WRITE_VALUE = auto()
    CLOSE_VALUE = auto()
    CLOSE_CALL = auto()
    TRUNCATE_CALL = auto()
    TRUNCATE_CALL_TAG = auto()
    LEAVE_TEXT = auto()  # end unclosed reasoning or content
    LEAVE_VALUE = auto()
    LEAVE_CALL = auto()
    LEAVE_TOOLS = auto()


NextState = State | RelativeState
Row = dict[Event, tuple[Action, NextState]]

LEAVE_ACTIONS = frozenset(
    {Action.LEAVE_TEXT, Action.LEAVE_VALUE, Action.LEAVE_CALL, Action.LEAVE_TOOLS}
)

_OUTSIDE_ELEMENTS: Row = {
    Event.WHITESPACE: (Action.BUFFER_WHITESPACE, SAME),
    Event.TEXT: (Action.EMIT_CONTENT, State.CONTENT),
    Event.RESPONSE: (Action.DISCARD_WHITESPACE, State.CONTENT),
    Event.TOOLS: (Action.DISCARD_WHITESPACE, State.TOOLS),
    Event.CALL: (Action.OPEN_CALL, State.CALL),
    Event.MESSAGE: (Action.DISCARD_WHITESPACE, State.BETWEEN_ELEMENTS),
    Event.TRUNCATED_TAG: (Action.SKIP, SAME),
    Event.TRUNCATED_CALL_TAG: (Action.TRUNCATE_CALL_TAG, SAME),
    Event.OUTPUT_END: (Action.SKIP, State.FINISHED),
    Event.OTHER: (Action.DROP, SAME),
}
_CALLS_OR_TURN = (Event.TOOLS, Event.CALL, Event.TRUNCATED_CALL_TAG, Event.MESSAGE)
# Reasoning does not resume after a call, so these events do not end the call.
_STRAY_IN_CALL = (Event.STRAY_TAG, Event.THINK, Event.THINK_END)

TABLE: dict[State, Row] = {
    State.REASONING: {
        Event.TEXT: (Action.EMIT_REASONING, SAME),
        Event.WHITESPACE: (Action.EMIT_REASONING, SAME),
        Event.THINK: (Action.SKIP, SAME),
        Event.THINK_END: (Action.SKIP, State.BEFORE_CONTENT),
        Event.RESPONSE: (Action.LEAVE_TEXT, State.BEFORE_CONTENT),
        Event.RESPONSE_END: (Action.REPEAT_REASONING, State.BETWEEN_ELEMENTS),
        **dict.fromkeys(_CALLS_OR_TURN, (Action.LEAVE_TEXT, State.BEFORE_CONTENT)),
        Event.TRUNCATED_TAG: (Action.SKIP, SAME),
        Event.OUTPUT_END: (Action.SKIP, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.BEFORE_CONTENT: {
        **_OUTSIDE_ELEMENTS,
        Event.THINK: (Action.DISCARD_WHITESPACE, State.REASONING),
    },
    State.CONTENT: {
        Event.TEXT: (Action.EMIT_CONTENT, SAME),
        Event.WHITESPACE: (Action.EMIT_CONTENT, SAME),
        Event.RESPONSE_END: (Action.SKIP, State.BETWEEN_ELEMENTS),
        **dict.fromkeys(_CALLS_OR_TURN, (Action.LEAVE_TEXT, State.BETWEEN_ELEMENTS)),
        Event.TRUNCATED_TAG: (Action.SKIP, SAME),
        Event.OUTPUT_END: (Action.SKIP, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.BETWEEN_ELEMENTS: _OUTSIDE_ELEMENTS,
    State.TOOLS: {
        Event.CALL: (Action.OPEN_CALL, State.CALL),
        Event.TOOLS_END: (Action.DROP_FILLER, State.BETWEEN_ELEMENTS),
        Event.RESPONSE: (Action.LEAVE_TOOLS, State.BETWEEN_ELEMENTS),
        Event.MESSAGE: (Action.LEAVE_TOOLS, State.BETWEEN_ELEMENTS),
        Event.TEXT: (Action.BUFFER_FILLER, SAME),
        Event.WHITESPACE: (Action.BUFFER_FILLER, SAME),
        Event.TRUNCATED_TAG: (Action.SKIP, SAME),
        Event.TRUNCATED_CALL_TAG: (Action.TRUNCATE_CALL_TAG, SAME),
        Event.OUTPUT_END: (Action.EMIT_FILLER, State.FINISHED),
        Event.OTHER: (Action.DROP, SAME),
    },
    State.CALL: {
        Event.ARGUMENT: (Action.OPEN_ARGUMENT, State.VALUE),
        Event.JSON: (Action.OPEN_JSON, State.VALUE),
        Event.CALL_END: (Action.CLOSE_CALL, ENCLOSING),
        Event.TEXT: (Action.DROP, SAME),
        Event.VALUE_END: (Action.DROP, SAME),
        **dict.fromkeys(_STRAY_IN_CALL, (Action.DROP, SAME)),
        Event.WHITESPACE: (Action.SKIP, SAME),
        Event.TRUNCATED_TAG: (Action.SKIP, SAME),
        Event.OUTPUT_END: (Action.TRUNCATE_CALL, State.FINISHED),
        Event.OTHER: (Action.LEAVE_CALL, ENCLOSING),
    },
    State.VALUE: {
        Event.TEXT: (Action.WRITE_VALUE, SAME),
        Event.WHITESPACE: (Action.WRITE_VALUE, SAME),
        Event.VALUE_END: (Action.CLOSE_VALUE, State.CALL),
        **dict.fromkeys(_STRAY_IN_CALL, (Action.DROP, SAME)),
        Event.TRUNCATED_TAG: (Action.SKIP, SAME),
        Event.OUTPUT_END: (Action.TRUNCATE_CALL, State.FINISHED),
        Event.OTHER: (Action.LEAVE_VALUE, State.CALL),
    },
    State.FINISHED: {Event.OTHER: (Action.SKIP, SAME)},
}

TRANSITIONS = expand_table(TABLE, Event, default=Event.OTHER)

# vLLM's tool grammar accepts literal tags, which are written in ordinary tokens. In a state that
# also contains text, it can force only the tags listed here. In other states it can force any tag.
LITERAL_EVENTS: dict[State, frozenset[Event]] = {
    State.REASONING: frozenset(),
    State.BEFORE_CONTENT: frozenset({Event.RESPONSE, Event.RESPONSE_END}),
    State.CONTENT: frozenset({Event.RESPONSE_END}),
    State.VALUE: frozenset({Event.VALUE_END}),
}
# In those states, a literal closing tag counts only if the grammar's next tag follows immediately.
LITERAL_SUCCESSORS = {
    Event.RESPONSE_END: frozenset({Event.TOOLS, Event.MESSAGE, Event.TRUNCATED_TAG}),
    Event.VALUE_END: frozenset({Event.ARGUMENT, Event.CALL_END, Event.TRUNCATED_TAG}),
}
