"""Run llguidance matchers over call ids and arguments, and cache them for later calls.

A matcher builds its automaton lazily, and its copies share that automaton. A cached matcher is
therefore fast, but it grows. llguidance does not report its memory use, so the cache estimates each
matcher's size from the CPU time that it has used.
"""

import dataclasses
import functools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cachetools
import llguidance
import numpy

from ..bitmask import BitmaskRow
from .policy import ANY_OBJECT
from .pruning import prune_schema
from .schema.rules import build_parser_limits
from .schema.values import build_argument_grammar
from .vocabulary import MaskVocabulary

logger = logging.getLogger(__name__)

_CACHE_BYTES = 128 << 20
_BYTES_PER_SECOND = 100 << 20  # twice the highest measured allocation rate of a matcher
_MIN_MATCHER_BYTES = 256 << 10
_NEGLIGIBLE_SECONDS = 0.0001  # a faster mask computation allocates almost nothing
_SLOW_SECONDS = 0.02
_TIME_BUDGET_SECONDS = 0.5


class GrammarSource(NamedTuple):
    """The input from which a grammar is generated. It is cached because it is much smaller."""

    text: str
    build_grammar: Callable[[str], str]

    @property
    def can_relax(self) -> bool:
        return self.build_grammar is _build_schema_grammar and self != ANY_OBJECT_SOURCE


class ToolGrammar(NamedTuple):
    source: GrammarSource
    prebuilt_matcher: Any = None
    """The tool's matcher, if it is too expensive to build when the tool is called."""


def build_schema_source(schema: Any) -> GrammarSource:
    return GrammarSource(json.dumps(schema), _build_schema_grammar)


def _build_schema_grammar(text: str) -> str:
    return build_argument_grammar(json.loads(text)).lark


ANY_OBJECT_SOURCE = build_schema_source(ANY_OBJECT)


def warn_relaxed(name: str, source: GrammarSource, relaxation: str) -> None:
    """Log once that the grammar of the tool `name` does not enforce its complete schema."""
    _warn_once(name[:100], hash(source), relaxation[:300])


@functools.lru_cache(16384)
def _warn_once(name: str, source_hash: int, relaxation: str) -> None:
    logger.warning("The grammar of the tool %r is looser than its schema; %s.", name, relaxation)


class _CacheEntry(NamedTuple):
    matcher: Any
    size: float


class MatcherCache:
    """An LRU cache of llguidance matchers, limited by their estimated memory use."""

    def __init__(self, vocabulary: MaskVocabulary) -> None:
        self.vocabulary = vocabulary
        self._cache = cachetools.LRUCache(_CACHE_BYTES, getsizeof=lambda entry: entry.size)
        self._lock = threading.Lock()

    def get_matcher(self, source: GrammarSource) -> Any:
        """Return the cached matcher in its initial state, or None. Only copies may be advanced."""
        with self._lock:
            entry = self._cache.get(source)
        return entry and entry.matcher

    def build_matcher(self, source: GrammarSource, grammar: str = "") -> Any:
        """Build and cache the matcher for `source`. Pass `grammar` if it is already generated."""
        grammar, start_time = grammar or source.build_grammar(source.text), time.thread_time()
        matcher = llguidance.LLMatcher(
            self.vocabulary.tokenizer, grammar, log_level=0, limits=build_parser_limits(grammar)
        )
        with self._lock:
            self._cache[source] = _CacheEntry(matcher, _MIN_MATCHER_BYTES)
        self.add_cost(source, time.thread_time() - start_time)
        return matcher

    def add_cost(self, source: GrammarSource, seconds: float) -> None:
        """Add `seconds` of CPU time to a matcher's estimated size, and evict it if too large."""
        with self._lock:
            if entry := self._cache.pop(source, None):
                size = entry.size + seconds * _BYTES_PER_SECOND
                if size <= _CACHE_BYTES:
                    self._cache[source] = entry._replace(size=size)


@dataclasses.dataclass
class TimeBudget:
    """The remaining time for which a request's slow masks may delay all other requests."""

    seconds: float = _TIME_BUDGET_SECONDS


class CallMatcher:
    """Matches one call id, or the arguments of one call.

    If the grammar fails or is too slow, the matcher switches to a less strict grammar.
    """

    def __init__(
        self, matchers: MatcherCache, time_budget: TimeBudget, name: str, tool: ToolGrammar
    ) -> None:
        self._matchers, self._time_budget, self._name = matchers, time_budget, name
        self._source = source = tool.source
        self._matcher = (
            tool.prebuilt_matcher or matchers.get_matcher(source) or matchers.build_matcher(source)
        ).deep_copy()
        self._tokens: list[int] = []
        # vLLM rolls draft tokens back and then usually accepts them, so the rollback is deferred
        # until a different token or a query arrives.
        self._pending_rollback: list[int] = []
        self._fallbacks = _iter_fallbacks(tool, time_budget)

    def accept_token(self, token: int) -> bool:
        if self._pending_rollback and self._pending_rollback[-1] == token:
            self._pending_rollback.pop()
        elif not self._run_operation(lambda matcher: matcher.try_consume_tokens([token])):
            return False
        self._tokens.append(token)
        return True

    def rollback_token(self) -> None:
        self._pending_rollback.append(self._tokens.pop())

    def count_valid_tokens(self, tokens: list[int]) -> int:
        return int(self._run_operation(lambda matcher: matcher.validate_tokens(tokens)))

    def is_complete(self) -> bool:
        return bool(self._run_operation(lambda matcher: matcher.is_accepting()))

    def compute_mask(self) -> BitmaskRow:
        return numpy.frombuffer(
            self._run_operation(lambda matcher: matcher.compute_bitmask()), numpy.uint32
        )

    def _run_operation(self, operation: Callable[[Any], Any]) -> Any:
        """Apply pending rollbacks and return `operation(matcher)`, with a fallback if needed."""
        if self._pending_rollback:
            self._matcher.rollback(len(self._pending_rollback))
            self._pending_rollback.clear()
        while True:
            start_time = time.thread_time()
            result = operation(self._matcher)
            if (elapsed := time.thread_time() - start_time) > _NEGLIGIBLE_SECONDS:
                self._matchers.add_cost(self._source, elapsed)
            if elapsed > _SLOW_SECONDS and self._source.can_relax:
                self._time_budget.seconds -= elapsed
                if self._time_budget.seconds < 0:
                    self._switch_to_fallback("it is too slow")
                    continue
            if not self._matcher.is_error():
                return result
            self._switch_to_fallback(self._matcher.get_error().partition("\n")[0])

    def _switch_to_fallback(self, reason: str) -> None:
        """Switch to the next fallback grammar, and replay the accepted tokens."""
        source, relaxation = next(self._fallbacks, (None, ""))
        if source is None:
            raise RuntimeError(f"llguidance failed: {reason}")
        if relaxation:
            warn_relaxed(self._name, self._source, f"{relaxation} ({reason!r})")
        self._matchers.add_cost(self._source, math.inf)
        self._source, self._matcher = source, self._matchers.build_matcher(source).deep_copy()
        self._matcher.consume_tokens(self._tokens)


def _iter_fallbacks(
    tool: ToolGrammar, time_budget: TimeBudget
) -> Iterator[tuple[GrammarSource, str]]:
    """Yield each fallback grammar with a description of what it does not enforce.

    An expensive grammar is not rebuilt, because that would delay an engine step.
    """
    if not tool.source.can_relax or (not tool.prebuilt_matcher and time_budget.seconds > 0):
        yield tool.source, ""  # earlier calls may have exhausted the shared automaton's limits
    if tool.source.can_relax:
        if not tool.prebuilt_matcher:
            unbounded = prune_schema(json.loads(tool.source.text), keep_bounds=False)
            yield build_schema_source(unbounded), "not enforced: its bounds, lengths and patterns"
        yield ANY_OBJECT_SOURCE, "any JSON object is allowed"
