"""A fake engine core. It replaces the GPU process, and emits scripted tokens step by step."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

from ...._lookup import import_defining_module, import_definition
from . import k3_builders
from .builders import ALL_TOKENS, EOS

_engine = import_defining_module("v1.engine:EngineCoreOutputs")
_Logprobs = import_definition("v1.outputs:LogprobsLists")


class Output(NamedTuple):
    text: str
    """A NUL character forces a token boundary, so that a marker can consist of ordinary tokens."""
    finish_reason: str = "stop"


class _RunningRequest(NamedTuple):
    steps: deque[list[int]]
    finish_reason: str
    has_logprobs: bool
    events: list[Any]
    """The events to send with the first output. vLLM computes request timings from them."""


class ScriptedCore:
    """Implements the part of vLLM's `EngineCoreClient` that the API server uses."""

    engine_ranks_managed = (0,)

    def __init__(self) -> None:
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.llm: Any = None
        self.request: Any = None
        """The last request that reached the engine."""
        self.running: dict[str, _RunningRequest] = {}
        self._request_added = asyncio.Event()
        self.set_script(Output("Hm.</think>Hello."))

    def set_script(self, script: Output | Callable[[Any], Output], step: int = ALL_TOKENS) -> None:
        """Set the output for all later requests: `script`, or the result of `script(request)`.

        `step` is the number of tokens that each engine step emits.
        """
        self._script, self._tokens_per_step = script, step

    @property
    def eos(self) -> str:
        return (
            k3_builders.EOS if k3_builders.EOS in self.llm.renderer.tokenizer.get_vocab() else EOS
        )

    def encode(self, text: str) -> list[int]:
        encode = self.llm.renderer.tokenizer.encode
        return [
            token_id
            for part in text.split("\0")
            for token_id in encode(part, add_special_tokens=False)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        """Decode `ids` without the spaces that a slow tokenizer's `decode` adds around markers."""
        tokenizer = self.llm.renderer.tokenizer
        return str(tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(list(ids))))

    async def add_request_async(self, request: Any) -> None:
        self.request, sampling_params = request, request.sampling_params
        text, finish_reason = (
            self._script if isinstance(self._script, Output) else self._script(request)
        )
        ids = self.encode(text + (self.eos if finish_reason == "stop" else ""))
        if sampling_params.max_tokens and len(ids) > sampling_params.max_tokens:
            ids, finish_reason = ids[: sampling_params.max_tokens], "length"
        steps = deque(
            ids[offset : offset + self._tokens_per_step]
            for offset in range(0, len(ids) or 1, self._tokens_per_step)
        )
        stages = (_engine.EngineCoreEventType.QUEUED, _engine.EngineCoreEventType.SCHEDULED)
        events = [_engine.EngineCoreEvent.new_event(stage) for stage in stages]
        has_logprobs = sampling_params.logprobs is not None
        self.running[request.request_id] = _RunningRequest(
            steps, finish_reason, has_logprobs, events
        )
        self._request_added.set()

    async def get_output_async(self) -> Any:
        # vLLM merges unread outputs, so wait until the previous step was read.
        states = self.llm.output_processor.request_states
        while any(state.queue.output is not None for state in states.values()):
            await asyncio.sleep(0)
        while not self.running:
            self._request_added.clear()
            await self._request_added.wait()
        outputs, logprob_ids = [], []
        for request_id, running in list(self.running.items()):
            output = _engine.EngineCoreOutput(
                request_id=request_id, new_token_ids=running.steps.popleft()
            )
            if running.events:
                output.events = running.events.copy()
                running.events.clear()
            logprob_ids.append(output.new_token_ids if running.has_logprobs else [])
            if not running.steps:
                output.finish_reason = _engine.FinishReason[running.finish_reason.upper()]
                if running.finish_reason == "repetition":
                    output.stop_reason = "repetition_detected"  # As vLLM's scheduler sets it.
                del self.running[request_id]
            outputs.append(output)
        step = _engine.EngineCoreOutputs(outputs=outputs)
        if any(logprob_ids):
            _add_logprobs(step, logprob_ids)
        return step

    async def abort_requests_async(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.running.pop(request_id, None)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    def shutdown(self, *_: Any, **__: Any) -> None:
        pass


def _add_logprobs(step: Any, ids: list[list[int]]) -> None:
    """Add logprobs to `step`. `ids` has one list per output, empty if it needs no logprobs."""
    if "packed_logprobs" in _engine.EngineCoreOutputs.__struct_fields__:
        starts = [0, *itertools.accumulate(map(len, ids[:-1]))]
        packed = _build_logprobs([token for output_ids in ids for token in output_ids])
        step.packed_logprobs = packed._replace(cu_num_generated_tokens=starts)
        return
    for output, output_ids in zip(step.outputs, ids, strict=True):
        output.new_logprobs = _build_logprobs(output_ids) if output_ids else None


def _build_logprobs(ids: list[int]) -> Any:
    """Return logprobs in which each token of `ids` has the probability 1."""
    tokens = numpy.array([[token, token] for token in ids])
    return _Logprobs(tokens, numpy.zeros(tokens.shape), numpy.ones(len(ids), dtype=int))
