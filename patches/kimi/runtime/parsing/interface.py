"""The interface of a model format. Code outside `parsing` uses K2 and K3 only through it.

`server_config` selects the format that a server uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .marker_matching import MarkerVocabulary
from .output_buffer import OutputBuffer
from .parts import ParserDelta, ParserOptions, RepairKind, StartState


class BaseStreamParser(ABC):
    """The parser for one choice of one request.

    Call `feed` for each engine step, and `finish` once. The cost of a step depends only on its
    length.
    """

    _buffer: OutputBuffer

    @property
    def call_count(self) -> int:
        return self._buffer.call_count

    @property
    def repairs(self) -> set[RepairKind]:
        return self._buffer.repairs

    @property
    def is_last_call_truncated(self) -> bool:
        """Whether the last tool call that was emitted is incomplete."""
        return self._buffer.is_last_call_truncated

    @property
    def ends_inside_call(self) -> bool:
        """Whether the output was truncated in a tool call's name or arguments."""
        return self._buffer.ends_inside_call

    @property
    @abstractmethod
    def has_reasoning_ended(self) -> bool:
        """Whether the reasoning has ended, or the output is buffered as a possible call."""

    @abstractmethod
    def feed(self, text: str, ids: Sequence[int] = ()) -> list[ParserDelta]:
        """Parse one step. `ids` are its token ids, whose text may arrive in later steps."""

    def finish(self, reason: str, text: str = "", ids: Sequence[int] = ()) -> list[ParserDelta]:
        """Parse the last step, and flush all buffered output.

        `reason` is "stop" only if the model ended its turn. Any other value, such as "length",
        means that the response is truncated.
        """
        self._buffer.deltas = self.feed(text, ids)
        self._end_output(reason)
        return self._buffer.take_final_deltas(reason)

    @abstractmethod
    def _end_output(self, reason: str) -> None: ...


class ReasoningTokenCounter(Protocol):
    def count_tokens(self, ids: Sequence[int]) -> int:
        """Return the number of reasoning tokens in `ids`, which are all output ids so far."""


class ReasoningCounterFactory(Protocol):
    def __call__(
        self, start: StartState, has_only_format: bool = False, /
    ) -> ReasoningTokenCounter:
        """`has_only_format` is the property of the request's `ParserOptions`."""


class StopFilterFactory(Protocol):
    def __call__(
        self, start: StartState, stop_strings: Sequence[str], has_only_format: bool = False, /
    ) -> Callable[[int], bool]:
        """`has_only_format` is the property of the request's `ParserOptions`."""


class Codec(NamedTuple):
    """The operations of a model format, bound to one tokenizer."""

    vocabulary: MarkerVocabulary
    get_start_state: Callable[[Sequence[int]], StartState]
    """Returns the parser state in which a response to the prompt's token ids starts."""
    create_parser: Callable[[ParserOptions, StartState], BaseStreamParser]
    create_reasoning_counter: ReasoningCounterFactory
    create_stop_filter: StopFilterFactory
    """Returns a filter that takes each output token id and returns whether stop strings apply.

    They do not apply in reasoning, or in a marker unless a stop string contains the entire marker.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelFormat:
    """The prompt and output format of one family of Kimi models."""

    name: str
    """The prefix of the names of the format's parser classes, both kpatch's and vLLM's."""
    model_types: tuple[str, ...]
    get_codec: Callable[[Any], Codec]
    """Returns the format's codec for a tokenizer."""
    has_template: bool
    """Whether a Jinja template renders prompts as text. Otherwise an encoder returns token ids."""
    end_of_message: str
    """The special token that ends each message in a prompt."""
    has_call_ids: bool
    """Whether the model reads and writes the ids of calls."""
    has_kpatch_parsers: bool = True
    """Whether kpatch's parser classes replace vLLM's.

    If not, the engine uses vLLM's classes, and kpatch only parses the responses.
    """
    find_tokenizer_mismatch: Callable[[Any], str | None] | None = None
    """Returns how a tokenizer differs from the one that the format expects, or None."""


class Markers(NamedTuple):
    """The texts of the special tokens that delimit reasoning and tool calls."""

    think_begin: str
    think_end: str
    section_begin: str
    section_end: str
    call_begin: str
    arguments_begin: str
    call_end: str


class TokenScanner(Protocol):
    """Finds the boundaries of the reasoning in token ids. A missing marker has the id None."""

    turn_header_end_id: int | None
    think_id: int | None
    opener_ids: frozenset[int]
    stop_ids: frozenset[int]
    reasoning_end_ids: frozenset[int]

    @property
    def has_markers(self) -> bool: ...
    def get_start_state(self, prompt: Sequence[int], /) -> StartState: ...
    def has_reasoning_ended(self, ids: Sequence[int], /) -> bool | None: ...
    def find_reasoning_end(self, ids: Sequence[int], /) -> int: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class TemplateFormat(ModelFormat):
    """A format with a Jinja chat template, for which kpatch also provides parsers and grammars."""

    markers: Markers
    create_token_scanner: Callable[[Any], TokenScanner]
    """Returns the scanner for a tokenizer, which does not have to be Kimi's."""
    create_text_parser: Callable[[ParserOptions, StartState], BaseStreamParser]
    """Returns a parser that finds markers by their text, for callers that have no token ids."""
    assign_call_ids: Callable[[Iterable[tuple[str, str]]], list[str]]
    """Returns a distinct id in the model's format for each (id, name) pair of a conversation."""


class GrammarStep(NamedTuple):
    """The effect of one token that precedes the start of a grammar."""

    state: tuple[int, ...] | None
    """The next state, or None if the grammar starts."""
    prefix: tuple[int, ...] = ()
    """The token ids that the starting grammar receives instead of the token."""


class GrammarStart(Protocol):
    """A state machine that finds the start of one request's grammar. Its first state is `()`."""

    can_end_turn: bool
    """Whether the grammar allows a response that has only reasoning."""

    def is_reasoning(self, state: tuple[int, ...], /) -> bool: ...

    def get_tag_token(self, state: tuple[int, ...], /) -> tuple[int, bool]:
        """Return the next token id of the tag that opens the content, and whether it is forced.

        `state` must be after the reasoning.
        """

    def read_token(self, state: tuple[int, ...], token_id: int, /) -> GrammarStep | None:
        """Return the transition for `token_id` in `state`, or None if it is not allowed."""


@dataclass(frozen=True, kw_only=True, eq=False)
class EncoderFormat(ModelFormat):
    """A format whose tokenizer encodes a conversation directly, without a chat template."""

    encode_prefill: Callable[[str, str, list[int], Any], list[int]]
    """Takes the reasoning, the content, the prompt and the tokenizer of a continued message."""
    create_grammar_start: Callable[[Any, Callable[[tuple[int, ...]], bool], bool], GrammarStart]
    """Takes the tokenizer, a function that tests whether the grammar can begin with some token
    ids, and whether the grammar is a structural tag."""
    content_delimiters: tuple[tuple[str, ...], tuple[str, ...]]
    """The texts that can directly precede the content, and those that can follow it."""
