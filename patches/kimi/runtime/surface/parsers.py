"""The members of vLLM's parser classes that kpatch's parsers read or override."""

from collections.abc import Sequence
from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

from . import server
from .backports import Until024, Until031, Until035
from .engine import Tokenizer

_REASONING = "reasoning.abs_reasoning_parsers:ReasoningParser"
_TOOL = "tool_parsers.abstract_tool_parser:ToolParser"
_COMBINED = "parser.abstract_parser:DelegatingParser"
# Streaming methods take three texts and three id lists: previous, current and delta.
_Text = str
_Ids = Sequence[int]


@stands_for(_REASONING)
class ReasoningParser(Protocol):
    def is_reasoning_end(self, ids: _Ids, /) -> bool: ...
    def is_reasoning_end_streaming(self, ids: _Ids, step: _Ids, /) -> bool: ...
    def extract_content_ids(self, ids: _Ids, /) -> list[int]: ...
    def count_reasoning_tokens(self, ids: _Ids, /) -> int: ...
    def extract_reasoning(self, text: str, request: Any, /) -> Any: ...
    def extract_reasoning_streaming(
        self, t0: _Text, t1: _Text, text: _Text, i0: _Ids, i1: _Ids, ids: _Ids, /
    ) -> Any: ...


@stands_for(_REASONING, unless=Until024)
class PerChoiceReasoningParser(Protocol):
    engine_based_streaming: bool

    def adjust_initial_state_from_prompt(self, prompt: _Ids, /) -> None: ...
    def has_engine_confirmed_reasoning_end(self) -> bool: ...


@stands_for(_REASONING, unless=Until035)
class TokenBasedReasoningParser(Protocol):
    reasoning_end_token_ids: frozenset[int]
    implicit_reasoning_end_token_ids: frozenset[int]

    def find_reasoning_end(self, ids: _Ids, /) -> Any: ...
    def set_prompt_token_ids(self, prompt: _Ids, /) -> None: ...


@stands_for(_TOOL)
class ToolParser(Protocol):
    model_tokenizer: Tokenizer

    def __init__(self, tokenizer: Tokenizer, /) -> None: ...
    def adjust_request(self, request: Any, /) -> Any: ...
    def extract_tool_calls(self, text: str, request: Any, /) -> Any: ...
    def extract_tool_calls_streaming(
        self, t0: _Text, t1: _Text, text: _Text, i0: _Ids, i1: _Ids, ids: _Ids, request: Any, /
    ) -> Any: ...


@stands_for(_TOOL, unless=Until024)
class PerChoiceToolParser(Protocol):
    tools: list[Any]
    engine_based_streaming: bool
    structural_tag_model: str | None


@stands_for(_COMBINED)
class CombinedParser(server.CombinedParser, Protocol):
    def adjust_request(self, request: Any, /) -> Any: ...


@stands_for(_COMBINED, unless=Until024)
class CombinedOutputParser(Protocol):
    def parse(self, text: str, request: Any, /) -> Any: ...
    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: _Ids,
        request: Any,
        prompt_token_ids: _Ids,
        /,
        finished: bool,
    ) -> Any: ...


@stands_for(_COMBINED, unless=Until031)
class CombinedParserWithTokenCount(Protocol):
    def count_reasoning_tokens(self, ids: _Ids, /) -> int: ...


@stands_for("parser.metrics:record_tool_parser_invocation", unless=Until024)
def record_invocation(*, is_tool_called: bool, is_streaming: bool, request: object) -> None:
    """Increment `vllm:tool_call_parser_invocations_total`."""


@stands_for("entrypoints.launchers.frontend_selection:ModelFacts", unless=Until035)
class ModelFacts(Protocol):
    model_config: server.ModelConfig | None
