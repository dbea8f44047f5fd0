"""Select the logprobs of the tokens that each `output_text` consists of.

A parser returns text without token positions, and a step can hold any number of tokens. So a
second parser reads the same output one token at a time. The content that it returns is then at or
near the end of its input, where it is matched to tokens. Both parsers return the same content, and
the second is never behind, so a character count selects the tokens of each delta.
"""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...parsing.interface import BaseStreamParser
from ...parsing.parts import ParserDelta
from ...surface.engine import ChoiceOutput, Logprob, Tokenizer
from ..choice_parser import get_finish_reason

_REPLACEMENT_CHARACTER = "\ufffd"


class SampledToken(NamedTuple):
    token_id: int
    logprobs: Mapping[int, Logprob]

    def replace_text(self, text: str) -> "SampledToken":
        logprob = copy.copy(self.logprobs[self.token_id])
        logprob.decoded_token = text
        return SampledToken(self.token_id, {**self.logprobs, self.token_id: logprob})


class _Span(NamedTuple):
    """One character, or all the text of an added token, which can only match as a whole."""

    text: str
    tokens: list[SampledToken]
    """The same list for all spans of a token. It has several if they split a character."""


class ContentTokens:
    """Call `add_output` for each engine output, then `pop_tokens` for each content delta of it."""

    def __init__(
        self, parser: BaseStreamParser, tokenizer: Tokenizer, skip_special_tokens: bool
    ) -> None:
        self._parser = parser
        self._tokenizer = tokenizer
        self._added_ids = frozenset(tokenizer.get_added_vocab().values())
        self._skipped_texts = frozenset(tokenizer.all_special_tokens if skip_special_tokens else ())
        self._undecoded: list[SampledToken] = []  # they end inside a character
        self._unmatched: list[_Span] = []  # the input after the last content
        self._content: deque[list[SampledToken]] = deque()  # one entry per content character
        self._last_popped: list[SampledToken] | None = None

    def add_output(self, output: ChoiceOutput) -> None:
        for token in map(SampledToken, output.token_ids, output.logprobs or ()):
            is_added = token.token_id in self._added_ids
            if is_added and self._undecoded:
                self._feed_parser(self._decode_tokens(), is_added=False)
            self._undecoded.append(token)
            if not (text := self._decode_tokens()).endswith(_REPLACEMENT_CHARACTER):
                self._feed_parser(text, is_added=is_added)
        if output.finish_reason is not None:
            self._match_content(self._parser.finish(get_finish_reason(output)), "")

    def pop_tokens(self, character_count: int) -> list[SampledToken]:
        """Return the tokens that begin in the next `character_count` characters of content."""
        result: list[SampledToken] = []
        for _ in range(min(character_count, len(self._content))):
            if (tokens := self._content.popleft()) is not self._last_popped:
                result += tokens
                self._last_popped = tokens
        return result

    def _decode_tokens(self) -> str:
        names = self._tokenizer.convert_ids_to_tokens([token.token_id for token in self._undecoded])
        names = [name for name in names if name and name not in self._skipped_texts]
        return self._tokenizer.convert_tokens_to_string(names)

    def _feed_parser(self, text: str, *, is_added: bool) -> None:
        tokens, self._undecoded = self._undecoded, []
        if len(tokens) > 1:  # older releases lose a character that is split over three tokens
            tokens = [token.replace_text(text if token is tokens[-1] else "") for token in tokens]
        self._unmatched += (_Span(span, tokens) for span in ([text] if is_added else text) if span)
        self._match_content(self._parser.feed(text, [token.token_id for token in tokens]), text)

    def _match_content(self, deltas: Sequence[ParserDelta], token_text: str) -> None:
        """Move the spans of the content in `deltas` from `_unmatched` to `_content`.

        The match runs backwards, and skips what the parser dropped, such as a stray marker.
        """
        if not (content := "".join(delta.text for delta in deltas if delta.kind == "content")):
            return
        spans, remainder = self._unmatched, list[_Span]()
        text = "".join(span.text for span in spans)
        excess_length = len(text) - _find_content_end(text, content, token_text)
        while excess_length > 0:
            remainder.append(spans.pop())
            excess_length -= len(remainder[-1].text)
        matches: list[list[SampledToken]] = []
        while spans and len(matches) < len(content):
            span = spans.pop()
            if content.endswith(span.text, 0, len(content) - len(matches)):
                matches += [span.tokens] * len(span.text)
        self._content += [[]] * (len(content) - len(matches)) + matches[::-1]
        self._unmatched = remainder[::-1]


def _find_content_end(text: str, content: str, token_text: str) -> int:
    """Return the offset in `text` at which `content` ends. `token_text` is the end of `text`."""
    # From its last `<`, the token can be a marker, or a prefix of one that the parser buffers.
    marker_start = text.rfind("<", len(text) - len(token_text))
    if marker_start >= 0 and text.endswith(content, 0, marker_start):
        return marker_start
    if token_text and content.endswith(token_text):
        return len(text)
    start = text.rfind(content)
    return len(text) if start < 0 else start + len(content)
