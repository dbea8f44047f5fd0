"""Measure the cost of a request without a clock. This module runs in the server's process."""

import asyncio
import contextlib
import gc
import json
import sys
import tracemalloc
import uuid
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from vllm._kpatch.kimi.runtime.incidents import reporter

from patches.kimi.checks.fake_tokenizer.model import write_model
from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.fake_engine import Output

RUNTIME_DIRECTORY = "/_kpatch/"
# Tracing disables CPython's in-place string append, on which these files rely.
APPENDING_FILES = ("tokenizer/text.py", "tokenizer/detokenizer.py")
OTHER_CODE = "vLLM and libraries"
COMPARISONS = "string comparisons"
MAX_RATIO = 14
ABORT_RATIO = 20  # abort a request whose total call count grows by more than this factor
# Added to each limit, for code that only the larger request reaches.
EVENT_MARGIN, BYTE_MARGIN = 250, 20_000
# CPU time is simulated from the call count, so timeouts are deterministic.
SECONDS_PER_CALL = 200e-6


class CallLimitError(BaseException):
    """Aborts a request. It is a BaseException so that `except Exception` does not catch it."""


class StringType(type):
    """A metaclass that makes a class equal to `str`, for code that looks up `type(value)`."""

    def __hash__(cls):
        return hash(str)

    def __eq__(cls, other):
        return other is cls or other is str


class CountedString(str, metaclass=StringType):
    """A string whose comparisons are traced as calls, even inside a list or dict comparison."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)


def wrap_strings(value):
    """Return a copy of `value` in which each generated name is a `CountedString`."""
    if isinstance(value, dict):
        # pydantic would read a `content` of a subclass of `str` as a list of parts.
        return {
            wrap_strings(key): member
            if key == "content" and type(member) is str
            else wrap_strings(member)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return list(map(wrap_strings, value))
    return CountedString(value) if isinstance(value, str) and value.startswith("item0") else value


_COMPARISON_CODE = CountedString.__eq__.__code__


class CostMeter:
    """Counts the calls, executed lines and allocated bytes of each run-time function.

    Each function has its own counts, so that the linear cost of other functions cannot hide a
    quadratic one. The byte counts reveal repeated copying, which needs no extra calls. The calls of
    all other code share one count.
    """

    def __init__(self, reference=None):
        self.event_counts, self.allocated_bytes = Counter(), Counter()
        self.reference = reference
        self.call_count = self.memory_size = 0
        self.running_function = None

    def trace_call(self, frame, event, _):
        self.call_count += 1
        code = frame.f_code
        if RUNTIME_DIRECTORY not in code.co_filename:
            self.event_counts[COMPARISONS if code is _COMPARISON_CODE else OTHER_CODE] += 1
            return None
        if self.reference and self.call_count > self.reference.call_count * ABORT_RATIO:
            raise CallLimitError
        return self.trace_line(frame, event, None)

    def trace_line(self, frame, event, _):
        code = self.running_function
        if code and not code.co_filename.endswith(APPENDING_FILES):
            self.allocated_bytes[code] += tracemalloc.get_traced_memory()[1] - self.memory_size
        self.event_counts[frame.f_code] += 1
        caller = frame.f_back if event == "return" else frame
        self.running_function = caller.f_code if caller and caller.f_trace else None
        self.memory_size = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        return self.trace_line

    def find_violations(self):
        return [
            f"{key}: {small[key]:,} -> {count:,} {unit}"
            for unit, small, large, margin in (
                ("calls and lines", self.reference.event_counts, self.event_counts, EVENT_MARGIN),
                ("bytes", self.reference.allocated_bytes, self.allocated_bytes, BYTE_MARGIN),
            )
            for key, count in large.items()
            if count > small[key] * MAX_RATIO + margin
        ]

    @contextlib.contextmanager
    def measure_cost(self):
        def get_cpu_time():
            return self.call_count * SECONDS_PER_CALL

        with mock.patch.multiple("time", process_time=get_cpu_time, thread_time=get_cpu_time):
            gc.disable()
            tracemalloc.start()
            sys.settrace(self.trace_call)
            try:
                yield
            finally:
                sys.settrace(None)
                tracemalloc.stop()
                gc.enable()


def submit_inline(_, function, /, *arguments, **keywords):
    """Replace `ThreadPoolExecutor.submit`, because a trace function covers only one thread."""
    future = Future()
    future.set_result(function(*arguments, **keywords))
    return future


async def send_request(served, request, meter):
    """Send `request`, measure it with `meter`, and assert that it succeeds.

    Each request has a new `cache_salt`, so that the prompt cache cannot hide any cost.
    """
    body = {"model": "kimi", "cache_salt": uuid.uuid4().hex, **request["body"]}
    served.core.set_script(Output(request["output"]), request["step"])
    output_ids = served.core.encode(request["output"] + served.core.eos)
    parsed_body = wrap_strings(json.loads(json.dumps(body)))
    with (
        mock.patch("msgspec.json.decode", return_value=parsed_body) as decode,
        mock.patch.object(served.core, "encode", return_value=output_ids),
        mock.patch.object(ThreadPoolExecutor, "submit", submit_inline),
        # The validation thread would change the traced memory. It has its own time budget.
        mock.patch.object(reporter.get_validation_queue(), "submit_task", lambda *_: True),
        meter.measure_cost() if meter else contextlib.nullcontext(),
    ):
        request_coroutine = asgi_client.send_asgi_request(served.app, request["path"], body)
        status, text = await asyncio.wait_for(request_coroutine, 60)
    assert decode.called, "the request was not parsed by msgspec, so comparisons are not counted"
    assert status == 200, text[:500]
    if body.get("stream"):
        asgi_client.parse_events(text)  # raises on an error event


async def compare_costs(served, small, large, max_total_ratio):
    """Send the requests `small` and `large`, and return the counts that grew too much."""
    reference = CostMeter()
    meter = CostMeter(reference)
    await send_request(served, small, reference)
    try:
        await send_request(served, large, meter)
    except BaseException:  # a task group may have wrapped CallLimitError
        if meter.call_count <= reference.call_count * ABORT_RATIO:
            raise
    assert len(reference.event_counts) > 10, "no run-time function was measured"
    violations = meter.find_violations()
    if meter.call_count > reference.call_count * max_total_ratio:
        violations.append(f"total: {reference.call_count:,} -> {meter.call_count:,} calls")
    return violations


async def find_violations(served, warm_up, **arguments):
    """Return a line for each count that grows by more than its limit from `small` to `large`."""
    reporter.get_validation_queue().wait_until_idle()
    tokenizer_module = sys.modules[type(served.core.llm.renderer.tokenizer).__module__]
    # With this name, kpatch rewrites schemas as it does for Moonshot's tokenizer.
    with mock.patch.dict(vars(tokenizer_module), encode_tools_to_typescript_style=None):
        await send_request(served, warm_up, None)
        # A violation must occur twice, because any request may resize a cache's hash table.
        return await compare_costs(served, **arguments) and await compare_costs(served, **arguments)


def write_k2_model(_, directory):
    sys.modules.pop("transformers_modules", None)  # an earlier server imported another directory
    write_model(Path(directory))
