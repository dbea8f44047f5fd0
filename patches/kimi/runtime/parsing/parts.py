"""The options that a parser receives, and the deltas and repair kinds that it produces."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from .schemas import ArgumentsSchema
from .tools import Tool
from .validation import TimeBudget

DeltaKind = Literal["reasoning", "content", "call"]
# The state in which the prompt leaves the model. In "either", the model is reasoning only if its
# output starts with the think tag.
StartState = Literal["reasoning", "content", "either"]
# The ways in which a parser changes or drops the model's output. A change that the request asked
# for is not a repair. These values appear in logs, metrics and incident files.
RepairKind = Literal[
    "id",  # a call's id was malformed or repeated
    "guessed-name",  # the id contained no name, and exactly one tool matched
    "unnamed-call",  # no single tool matched such an id, so the arguments became content
    "types",  # a value was coerced to the schema's type, or the arguments were encoded twice
    "missing-marker",
    "dropped-call",
    "dropped-text",  # text between calls, or a stray marker
    "cut-call",  # the output ended inside a call
    "open-json",  # the model closed a call with incomplete JSON, which was passed on
    "flush",  # the reasoning was repeated as content
]


@dataclass(frozen=True)
class ParserOptions:
    """The parser settings for one request, derived from the server's flags and the request."""

    parses_reasoning: bool = True
    parses_calls: bool = True
    forwards_content: bool = False  # forward everything after the reasoning to another parser
    includes_reasoning: bool = True
    flushes_reasoning: bool = False  # repeat it as content if a truncated response has nothing else
    has_structured_output: bool = (
        False  # a grammar constrains the content, so it is emitted unchanged
    )
    has_tool_grammar: bool = False  # a grammar constrains the calls, in Kimi's native format
    allows_literal_markers: bool = False  # that grammar accepts markers written in ordinary tokens
    tools: tuple[Tool, ...] = ()
    max_calls: int | None = None
    requires_call: bool = False
    named_tool: str | None = None
    # The ids of the conversation's calls, as rendered in the prompt.
    previous_call_ids: tuple[str, ...] = ()
    # All choices of a response share one options object, and therefore this budget.
    validation_budget: TimeBudget = field(default_factory=TimeBudget, compare=False)

    @property
    def has_only_format(self) -> bool:
        """Whether a response format is the only grammar, so that no call can follow a marker."""
        return self.has_structured_output and not self.has_tool_grammar

    @property
    def expects_call_markers(self) -> bool:
        return self.parses_calls and (bool(self.tools) or not self.has_structured_output)

    def get_tool_schema(self, name: str | None) -> ArgumentsSchema:
        """Return the schema of the tool `name`. An undeclared tool accepts any arguments."""
        tool = self._tools_by_name.get(name)
        return tool.schema if tool else ArgumentsSchema(None)

    @cached_property
    def _tools_by_name(self) -> dict[str | None, Tool]:
        """The tools by name. If several tools have the same name, the first one is used."""
        return {tool.name: tool for tool in reversed(self.tools)}


@dataclass(slots=True)
class ParserDelta:
    """An increment of the reasoning, the content or one tool call.

    For a call, `text` is a part of the arguments, and only the first delta has `id` and `name`.
    """

    kind: DeltaKind
    text: str
    index: int = 0
    id: str = ""
    name: str = ""


def merge_deltas(deltas: Iterable[ParserDelta]) -> list[ParserDelta]:
    """Merge consecutive deltas that belong to the same reasoning, content or call."""
    runs: list[tuple[ParserDelta, list[str]]] = []
    for delta in deltas:
        if runs and runs[-1][0].kind == delta.kind and not delta.id:
            runs[-1][1].append(delta.text)
        else:
            runs.append((delta, [delta.text]))
    return [
        ParserDelta(first.kind, "".join(texts), first.index, first.id, first.name)
        for first, texts in runs
    ]


def join_delta_text(deltas: Iterable[ParserDelta], kind: DeltaKind) -> str | None:
    """Return the concatenated text of the deltas of `kind`, or None if there is no text."""
    return "".join(delta.text for delta in deltas if delta.kind == kind) or None
