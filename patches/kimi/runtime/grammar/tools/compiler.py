"""Compile a request's tools in background threads, so that the engine thread is not delayed.

A response calls few of its tools. Each schema is therefore converted once, to measure its cost and
to log its warnings, and the grammar is discarded. A matcher is built when its tool is called. Only
the matchers of expensive tools are built in advance.
"""

import json
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import cachetools

from ...surface.grammar import EngineTokenizer
from .matchers import (
    ANY_OBJECT_SOURCE,
    GrammarSource,
    MatcherCache,
    ToolGrammar,
    build_schema_source,
    warn_relaxed,
)
from .schema.characters import escape_regex
from .schema.values import build_argument_grammar
from .tag import parse_tag
from .vocabulary import MaskVocabulary

_CACHE_BYTES = 32 << 20
_ENTRY_BYTES = 400  # the overhead of the Python objects in one cache entry
# Cost limits in the converter's units: for a tool whose matcher is built when it is called, for any
# one tool, and for all expensive tools of a request.
_MAX_LAZY_COST = 150_000
_MAX_TOOL_COST = 2_000_000
_MAX_SET_COST = 8_000_000
_COST_BETWEEN_PAUSES = 10_000
_TIME_SLICE_SECONDS = 0.25


class ToolSet(NamedTuple):
    """The compiled tools of a request."""

    matchers: MatcherCache
    ids: ToolGrammar
    """The grammar of `functions.NAME:N`."""
    arguments: dict[str, ToolGrammar]
    """The grammar of each tool's arguments, by the tool's name."""
    is_forced: bool
    is_single: bool


class _SchemaAnalysis(NamedTuple):
    cost: int
    relaxation: str
    is_usable: bool = True


_Job = Generator[None, None, ToolSet]


class _CostMeter:
    """Counts the cost of a conversion, and raises if it exceeds `max_cost` or is cancelled."""

    def __init__(self, max_cost: int, is_cancelled: Callable[[], bool]) -> None:
        self.cost, self._max_cost, self._is_cancelled = 0, max_cost, is_cancelled
        self._next_pause_cost = _COST_BETWEEN_PAUSES

    def add_cost(self, cost: int) -> None:
        self.cost += cost
        if self.cost > self._max_cost:
            raise ValueError("its grammar is too large")
        if self.cost > self._next_pause_cost:
            self._next_pause_cost = self.cost + _COST_BETWEEN_PAUSES
            if self._is_cancelled():
                raise CancelledError
            # Release the GIL. Otherwise the engine thread waits 5 ms each time that it needs it.
            time.sleep(0)


class ToolCompiler:
    """Converts structural tags to tool sets, and caches the results."""

    def __init__(self, tokenizer: EngineTokenizer, vocabulary_size: int) -> None:
        # Each tool set gets one time slice on the first thread. Unfinished sets then alternate on
        # the second thread, so that large sets do not delay small ones.
        self._new_jobs, self._long_jobs = (ThreadPoolExecutor(1, "kimi-tools") for _ in range(2))
        self._matchers = self._new_jobs.submit(
            lambda: MatcherCache(MaskVocabulary(tokenizer, vocabulary_size))
        )
        self._cache = cachetools.LRUCache(_CACHE_BYTES, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    def compile_tool_set(self, tag: str, is_cancelled: Callable[[], bool]) -> Future[ToolSet]:
        """Compile the tools in `tag`. For a cached tool set, the returned future is done."""
        result: Future[ToolSet] = Future()
        if cached := self._get_cached_set(tag):
            result.set_result(cached)
        else:
            self._new_jobs.submit(
                self._run_time_slice, self._build_tool_set(tag, is_cancelled), result
            )
        return result

    def _get_cached_set(self, tag: str) -> ToolSet | None:
        """Return the cached tool set for `tag`, or None if it or a prebuilt matcher is missing."""
        if not (cached := self._get_cached(tag)):
            return None
        tools: ToolSet = cached[0]
        sources = {name: tools.arguments[name].source for name in cached[1]}
        expensive = {
            name: ToolGrammar(source, tools.matchers.get_matcher(source))
            for name, source in sources.items()
        }
        is_ready = all(tool.prebuilt_matcher for tool in expensive.values())
        return tools._replace(arguments=tools.arguments | expensive) if is_ready else None

    def _run_time_slice(self, job: _Job, result: Future[ToolSet]) -> None:
        """Run `job` for one time slice, then set `result` or queue the job again."""
        deadline = time.thread_time() + _TIME_SLICE_SECONDS
        try:
            while time.thread_time() < deadline:
                next(job)
            self._long_jobs.submit(self._run_time_slice, job, result)
        except StopIteration as stop:
            result.set_result(stop.value)
        except Exception as error:
            result.set_exception(error)

    def _build_tool_set(self, tag: str, is_cancelled: Callable[[], bool]) -> _Job:
        """Build the tool set for `tag`, and yield wherever the job can be suspended."""
        matchers, tool_constraint = self._matchers.result(), parse_tag(tag)
        arguments: dict[str, ToolGrammar] = {}
        budget = _MAX_SET_COST
        for name, schema in tool_constraint.schemas.items():
            if is_cancelled():
                raise CancelledError
            source = build_schema_source(schema)
            analysis, grammar = self._analyze_schema(
                source, max(_MAX_LAZY_COST, budget), is_cancelled
            )
            if analysis.relaxation:
                warn_relaxed(name, source, analysis.relaxation)
            is_expensive = analysis.cost > _MAX_LAZY_COST
            budget -= analysis.cost * is_expensive
            if not analysis.is_usable:
                arguments[name] = ToolGrammar(ANY_OBJECT_SOURCE)
            elif is_expensive:
                yield
                arguments[name] = ToolGrammar(
                    source, matchers.get_matcher(source) or matchers.build_matcher(source, grammar)
                )
            else:
                arguments[name] = ToolGrammar(source)
            yield
        ids = ToolGrammar(GrammarSource(json.dumps(list(arguments)), _build_id_grammar))
        if 10 * len(ids.source.text) > _MAX_LAZY_COST:
            ids = ids._replace(
                prebuilt_matcher=matchers.get_matcher(ids.source)
                or matchers.build_matcher(ids.source)
            )
        tools = ToolSet(
            matchers, ids, arguments, tool_constraint.is_forced, tool_constraint.is_single
        )
        expensive = [name for name, tool in arguments.items() if tool.prebuilt_matcher]
        if not ids.prebuilt_matcher:
            without_matchers = tools._replace(
                arguments={name: ToolGrammar(tool.source) for name, tool in arguments.items()}
            )
            self._set_cached(
                tag, (without_matchers, expensive), 2 * len(tag) + _ENTRY_BYTES * len(arguments)
            )
        return tools

    def _analyze_schema(
        self, source: GrammarSource, budget: int, is_cancelled: Callable[[], bool]
    ) -> tuple[_SchemaAnalysis, str]:
        """Return the cost and the relaxation of a schema, and its grammar.

        The grammar is empty if the analysis was cached, or if the schema is unusable or over
        `budget`.
        """
        analysis, grammar = self._get_cached(source), ""
        if analysis is None:
            meter = _CostMeter(min(budget, _MAX_TOOL_COST), is_cancelled)
            try:
                grammar, unenforced = build_argument_grammar(
                    json.loads(source.text), meter.add_cost
                )
                analysis = _SchemaAnalysis(
                    meter.cost, f"not enforced: {', '.join(unenforced)}" if unenforced else ""
                )
            except CancelledError:
                raise
            except Exception as error:  # the schema comes from the client and can be malformed
                analysis = _build_unusable_analysis(meter.cost, str(error))
            if analysis.is_usable or budget >= _MAX_TOOL_COST:
                self._set_cached(source, analysis, len(source.text) + _ENTRY_BYTES)
        if analysis.cost > budget:
            reason = "the request's tools are too large in total"
            return _build_unusable_analysis(analysis.cost, reason), ""
        return analysis, grammar

    def _get_cached(self, key: object) -> Any:
        with self._lock:
            return self._cache.get(key, (None,))[0]

    def _set_cached(self, key: object, value: object, size: int) -> None:
        with self._lock:
            if size <= _CACHE_BYTES:
                self._cache[key] = value, size


def _build_unusable_analysis(cost: int, reason: str) -> _SchemaAnalysis:
    return _SchemaAnalysis(cost, f"any JSON object is allowed ({reason!r})", is_usable=False)


def _build_id_grammar(names: str) -> str:
    return rf"""%llguidance {{"no_forcing": true}}
start: ID
ID: /[ \n]?/ "functions." ({" | ".join(map(escape_regex, json.loads(names)))}) /:[0-9]{{1,6}}[ \n]?/
"""
