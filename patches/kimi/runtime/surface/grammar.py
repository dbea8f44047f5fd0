"""The interfaces of vLLM's engine and request validation that the reasoning gate uses."""

from __future__ import annotations

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

from .backports import Until031
from .engine import StructuredOutputs, Tokenizer
from .server import StructuredOutputsConfig

_GRAMMAR = "v1.structured_output.backend_types:StructuredOutputGrammar"


@stands_for(_GRAMMAR)
class Grammar(Protocol):
    def accept_tokens(self, request_id: str, tokens: list[int], /) -> bool: ...
    def validate_tokens(self, tokens: list[int], /) -> list[int]: ...
    def rollback(self, num_tokens: int, /) -> None: ...
    def fill_bitmask(self, bitmask: Any, batch_index: int, /) -> None: ...


@stands_for(_GRAMMAR)
class OutermostGrammar(Protocol):
    def is_terminated(self) -> bool: ...
    def reset(self) -> None: ...


@stands_for("tokenizers.protocol:TokenizerLike")
class EngineTokenizer(Tokenizer, Protocol):
    all_special_ids: list[int]


@stands_for("sampling_params:StructuredOutputsParams", former=Until031)
class Constraint(Protocol):
    _backend: str | None


@stands_for("sampling_params:SamplingParams")
class SamplingParams(Protocol):
    min_tokens: int
    extra_args: dict[str, Any] | None
    all_stop_token_ids: set[int]
    structured_outputs: StructuredOutputs | None


@stands_for("v1.structured_output.request:StructuredOutputRequest")
class StructuredOutputRequest(Protocol):
    reasoning_ended: bool | None
    grammar: Any


@stands_for("v1.request:Request")
class Request(Protocol):
    request_id: str
    prompt_token_ids: list[int] | None
    sampling_params: SamplingParams
    structured_output_request: StructuredOutputRequest

    def is_finished(self) -> bool: ...


@stands_for("v1.request:Request", former=Until031)
class RequestWithTokenLimit(Protocol):
    """A request in releases whose engine may crash when a grammar rejects a token.

    Later releases fail only that request.
    """

    max_tokens: int
    num_output_tokens: int
    get_finished_reason: Any


@stands_for("v1.engine:FinishReason", former=Until031)
class FinishReason(Protocol):
    ERROR: Any


@stands_for("v1.core.sched.scheduler:Scheduler", former=Until031)
class SchedulerWithCompileErrors(Protocol):
    grammar_compile_error_reqs: Any


@stands_for("exceptions:VLLMValidationError", former=Until031)
class RequestValidationError(Protocol): ...


@stands_for("tool_parsers.abstract_tool_parser:ToolParser", unless=Until031)
class TaggedToolParser(Protocol):
    structural_tag_model: str | None


@stands_for("tool_parsers.tool_strict_level:ToolStrictLevel", unless=Until031)
class ToolStrictLevel(Protocol):
    FUNCTION: Any


@stands_for("config.vllm:VllmConfig")
class EngineConfig(Protocol):
    @property
    def structured_outputs_config(self) -> StructuredOutputsConfig: ...


@stands_for("v1.structured_output:StructuredOutputManager")
class StructuredOutputManager(Protocol):
    tokenizer: EngineTokenizer

    @property
    def vllm_config(self) -> EngineConfig: ...
