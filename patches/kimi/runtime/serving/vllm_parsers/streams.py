"""Streaming state for vLLM's reasoning and tool parsers, whose methods have no state parameter."""

from collections.abc import Callable, Sequence, Set

from ...parsing.interface import BaseStreamParser
from ...parsing.parts import ParserDelta


class ParserPool:
    """The stream parsers for the choices that one vLLM parser object handles.

    Older releases share the object between choices, which can only be identified by their previous
    text. Newer releases create one object per choice, and may omit that text.
    """

    def __init__(self, stop_ids: Set[int], *, shared: bool) -> None:
        self.latest_parser: BaseStreamParser | None = None
        self._stop_ids = stop_ids
        self._is_shared = shared
        self._active_parsers: list[tuple[str, BaseStreamParser]] = []

    def feed_delta(
        self,
        create_parser: Callable[[], BaseStreamParser],
        previous_text: str,
        current_text: str,
        delta_text: str,
        delta_token_ids: Sequence[int],
    ) -> list[ParserDelta]:
        """Parse `delta_text` with the parser that has read `previous_text`, or with a new one."""
        parser = self._pop_parser(previous_text) if self._is_shared else self.latest_parser
        if parser is None:
            parser = create_parser()
            parser.feed(previous_text)
        self.latest_parser = parser
        if delta_token_ids and delta_token_ids[-1] in self._stop_ids:
            return parser.finish("stop", delta_text)
        if self._is_shared:
            self._active_parsers.append((current_text, parser))
        return parser.feed(delta_text)

    def finish_stream(self) -> list[ParserDelta]:
        parser, self.latest_parser = self.latest_parser, None
        return parser.finish("stop") if parser else []

    def _pop_parser(self, previous_text: str) -> BaseStreamParser | None:
        for index, (parsed_text, _) in enumerate(self._active_parsers):
            if parsed_text == previous_text:
                return self._active_parsers.pop(index)[1]
        return None
