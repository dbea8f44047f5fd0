"""The input and output types of vLLM's engine."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for


@stands_for("tokenizers.protocol:TokenizerLike")
class Tokenizer(Hashable, Protocol):
    eos_token_id: int
    all_special_tokens: list[str]

    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def convert_ids_to_tokens(self, ids: list[int], /) -> list[str]: ...
    def convert_tokens_to_string(self, tokens: list[str], /) -> str: ...
    def decode(self, ids: list[int], /, skip_special_tokens: bool) -> str: ...


@stands_for("sampling_params:SamplingParams")
class SamplingParams(Protocol):
    spaces_between_special_tokens: bool
    skip_special_tokens: bool
    logprobs: int | None
    stop: list[str]


@stands_for("v1.engine:EngineCoreRequest")
class EngineRequest(Protocol):
    prompt_token_ids: list[int] | None
    sampling_params: SamplingParams


@stands_for("v1.engine.detokenizer:BaseIncrementalDetokenizer")
class BaseDetokenizer(Protocol):
    """The members of a detokenizer that are used to match stop strings."""

    output_text: str
    stop: list[str]

    def update(self, new_token_ids: list[int], stop_terminated: bool, /) -> str | None: ...


@stands_for("exceptions:GenerationError")
class GenerationError(Protocol): ...


@stands_for("sampling_params:StructuredOutputsParams")
class StructuredOutputs(Protocol):
    structural_tag: str | None


@stands_for("logprobs:Logprob")
class Logprob(Protocol):
    logprob: float
    decoded_token: str | None


@stands_for("outputs:CompletionOutput")
class ChoiceOutput(Protocol):
    index: int
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Any] | None
    finish_reason: str | None
    stop_reason: int | str | None


@stands_for("outputs:RequestOutput")
class RequestOutput(Protocol):
    request_id: str
    prompt_token_ids: list[int] | None
    outputs: list[ChoiceOutput]
    metrics: Any
