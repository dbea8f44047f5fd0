"""Search for stop strings only after the reasoning."""

import itertools
from collections.abc import Callable
from typing import Any

from kpatch.api.hooks.declared import Call, around

from ..parsing.parts import StartState
from ..server_config import OutputParser, ServerConfig
from ..surface.engine import BaseDetokenizer, EngineRequest, SamplingParams
from .choice_parser import get_start_state


class _FilteredStopStrings(list[str]):
    """The list of stop strings, with a factory for their token filter.

    This list is the only part of a request that reaches the detokenizer of each choice.
    """

    create_filter: Callable[[object, EngineRequest], Callable[[int], bool]]


def attach_stop_filter(
    parameters: SamplingParams,
    server: ServerConfig,
    start_state: StartState | None = None,
    *,
    has_only_format: bool,
) -> None:
    """Mark the stop strings in `parameters`, so that `wrap_detokenizer_factory` filters them.

    `start_state` is the result of `get_filter_start_state`, if the prompt was rendered earlier.
    """

    def create_filter(tokenizer: object, request: EngineRequest) -> Callable[[int], bool]:
        state = start_state or get_filter_start_state(request.prompt_token_ids, server, tokenizer)
        return server.get_codec(tokenizer).create_stop_filter(
            state, request.sampling_params.stop, has_only_format
        )

    if parameters.stop and (start_state or server.mode.output_parser is OutputParser.KPATCH):
        parameters.stop = stop_strings = _FilteredStopStrings(parameters.stop)
        stop_strings.create_filter = create_filter


def get_filter_start_state(
    prompt_token_ids: list[int] | None, server: ServerConfig, tokenizer: object
) -> StartState:
    """Return the stop filter's initial state. Without a reasoning parser, all text is content."""
    if server.parsers.reasoning is None:
        return "content"
    return get_start_state(prompt_token_ids, server.get_codec(tokenizer), server.parsers)


@around
def wrap_detokenizer_factory(create: Call) -> Any:
    """Decorate the class method that creates the detokenizer of a request."""
    request: EngineRequest = create["request"]
    tokenizer, stop_strings = create["tokenizer"], request.sampling_params.stop
    if tokenizer is None or not isinstance(stop_strings, _FilteredStopStrings):
        return create()
    return _StopFilterDetokenizer(create(), stop_strings.create_filter(tokenizer, request))


class _StopFilterDetokenizer:
    """A detokenizer proxy that enables stop strings only for tokens `is_searchable` accepts."""

    def __init__(self, detokenizer: BaseDetokenizer, is_searchable: Callable[[int], bool]) -> None:
        self._detokenizer = detokenizer
        self._is_searchable = is_searchable
        self._stop_strings = detokenizer.stop
        self._max_stop_length = max(map(len, self._stop_strings))
        self._search_start = 0  # no match may begin before this offset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._detokenizer, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        detokenizer, remaining_count = self._detokenizer, len(new_token_ids)
        for should_search, group in itertools.groupby(new_token_ids, self._is_searchable):
            token_ids = list(group)
            remaining_count -= len(token_ids)
            detokenizer.stop = self._stop_strings if should_search else []
            if not should_search:
                detokenizer.update(token_ids, stop_terminated and not remaining_count)
                self._search_start = len(detokenizer.output_text)
            elif stop := self._update_and_search(
                token_ids, stop_terminated and not remaining_count
            ):
                return stop
        return None

    def _update_and_search(self, token_ids: list[int], stop_terminated: bool) -> str | None:
        """Detokenize `token_ids`, and return a stop string found after `_search_start`, if any."""
        detokenizer, start = self._detokenizer, self._search_start
        if len(detokenizer.output_text) - start >= self._max_stop_length:
            return detokenizer.update(token_ids, stop_terminated)
        prefix, detokenizer.output_text = (
            detokenizer.output_text[:start],
            detokenizer.output_text[start:],
        )
        stop = detokenizer.update(token_ids, stop_terminated)
        detokenizer.output_text = prefix + detokenizer.output_text
        return stop
