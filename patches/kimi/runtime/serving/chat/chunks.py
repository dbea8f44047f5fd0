"""Serialize the plain deltas of a chat stream. vLLM builds three pydantic models for each.

A plain delta only adds text to the reasoning, the content or the arguments of a call. vLLM's
generator handles every other output, and then receives the token ids of the outputs that bypassed
it, so that its usage counts stay correct.

vLLM also serializes the first plain delta of each part, and its event is compared with ours. If
they differ, because of token ids or a field of a new release, vLLM serializes all of that part.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from json.encoder import encode_basestring

from ...parsing.parts import ParserDelta
from ...surface.engine import ChoiceOutput
from ..event_writer import EventWriter
from ..messages.stream import build_delta_fragments
from .generator import ChatAdapter
from .logprobs import serialize_logprobs

_STRING = r'"(?:[^"\\]|\\.)*"'
_CHUNK_PREFIX = re.compile(
    rf'data: {{"id":{_STRING},"object":"chat.completion.chunk","created":\d+,"model":{_STRING},'
)
_RUNNING_USAGE = ',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d'
_USAGE_FORMATS = (
    f'{_RUNNING_USAGE},"completion_tokens_details":{{"reasoning_tokens":%d}}}}',
    f'{_RUNNING_USAGE},"completion_tokens_details":null}}',
    f"{_RUNNING_USAGE}}}",
)
# Releases from 0.33 on write `kv_transfer_params` into every chunk.
_CHUNK_SUFFIXES = (',"kv_transfer_params":null}\n\n', "}\n\n")

_CHOICE_SUFFIX = ',"finish_reason":null,"token_ids":null}]'

_Formatter = Callable[[str, str], str]
"""Returns the event for a text and its logprobs, which are both JSON."""


class ChoiceSerializer:
    """Serializes the plain deltas of one choice, for /v1/chat/completions or /v1/messages.

    Call `serialize_output` for each output. If it returns no event, pass `take_token_ids` and the
    output to vLLM's generator, and call `select_formatter` after the generator has sent it.
    """

    def __init__(
        self, adapter: ChatAdapter, writer: EventWriter, index: int, prompt_token_count: int
    ) -> None:
        self._writer, self._index, self._prompt_token_count = writer, index, prompt_token_count
        self._is_messages = adapter.options.api == "messages"
        self._top_count = adapter.generator_request.top_logprobs or 0
        self._reasoning_counter = adapter.create_reasoning_counter()
        self._token_ids: list[int] = []
        self._taken_count = 0  # of the token ids that vLLM's generator has received
        self._part_key: tuple[str, int] | None = None  # the kind and index of the current part
        self._format_event: _Formatter | None = None

    def serialize_output(self, output: ChoiceOutput, parts: list[ParserDelta]) -> str | None:
        """Return the event for `output` and its `parts`, or None if vLLM must build it."""
        self._token_ids += output.token_ids
        if self._format_event and len(parts) == 1 and output.finish_reason is None:
            part = parts[0]
            is_plain = (part.kind, part.index) == self._part_key and part.text and not part.id
            if is_plain and self._writer.may_bypass():
                return self._serialize_text(self._format_event, part.text, output)
        return None

    def take_token_ids(self, output: ChoiceOutput) -> list[int]:
        """Return the token ids before `output` that vLLM's generator has not received."""
        start, self._taken_count = self._taken_count, len(self._token_ids)
        return self._token_ids[start : self._taken_count - len(output.token_ids)]

    def select_formatter(self, output: ChoiceOutput, parts: list[ParserDelta]) -> None:
        """Select the formatter, if any, that reproduces the event that vLLM sent for `output`."""
        part, *other_parts = parts
        if other_parts or part.id or not (part.text and output.token_ids):
            self._part_key = self._format_event = None
        elif (key := (part.kind, part.index)) != self._part_key:
            event = self._writer.last_event.decode()
            matches = (
                formatter
                for formatter in self._iter_formatters(part, event)
                if self._serialize_text(formatter, part.text, output) == event
            )
            self._part_key, self._format_event = key, next(matches, None)

    def _serialize_text(self, formatter: _Formatter, text: str, output: ChoiceOutput) -> str | None:
        logprobs = (
            "null" if output.logprobs is None else serialize_logprobs(output, self._top_count)
        )
        return logprobs and formatter(encode_basestring(text), logprobs)

    def _iter_formatters(self, part: ParserDelta, event: str) -> Iterator[_Formatter]:
        """Yield a formatter for each known layout. `event` has the values that are constant."""
        if self._is_messages:
            block_fragments = build_delta_fragments(part.kind, event)
            yield lambda text, _: text.join(block_fragments)
        elif prefix := _CHUNK_PREFIX.match(event):
            fragments = _build_fragments(prefix[0], self._index, part)
            for suffix in _CHUNK_SUFFIXES:
                yield partial(_format_chunk, fragments, suffix)
                for usage in _USAGE_FORMATS:
                    yield partial(
                        self._format_with_usage, fragments, usage + suffix, usage.count("%d")
                    )

    def _format_with_usage(
        self, fragments: list[str], suffix_format: str, value_count: int, text: str, logprobs: str
    ) -> str:
        prompt_count, output_count = self._prompt_token_count, len(self._token_ids)
        reasoning_count = self._reasoning_counter.count_tokens(self._token_ids)
        counts = prompt_count, prompt_count + output_count, output_count, reasoning_count
        return _format_chunk(fragments, suffix_format % counts[:value_count], text, logprobs)


def _format_chunk(fragments: list[str], suffix: str, text: str, logprobs: str) -> str:
    return f"{text.join(fragments)}{logprobs}{_CHOICE_SUFFIX}{suffix}"


def _build_fragments(prefix: str, choice_index: int, part: ParserDelta) -> list[str]:
    """Return a chunk up to the value of `logprobs`, as fragments that the text of `part` joins."""
    if part.kind == "reasoning":
        fragments = ['{"reasoning":', ',"reasoning_content":', "}"]
    elif part.kind == "content":
        fragments = ['{"content":', "}"]
    else:
        fragments = [f'{{"tool_calls":[{{"index":{part.index},"function":{{"arguments":', "}}]}"]
    fragments[0] = f'{prefix}"choices":[{{"index":{choice_index},"delta":{fragments[0]}'
    fragments[-1] += ',"logprobs":'
    return fragments
