"""The measurements of run.py, which run in the server's process.

`kind` is "reasoning" or "arguments", except in `measure_call_time`, where it names an API.
"""

import collections
import itertools
import re
import statistics
import time
import tracemalloc
from unittest import mock

import httpx

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import expand_markers
from patches.kimi.checks.harness.fake_engine import Output

CHECKPOINTS = (1_000, 10_000, 100_000)
CALL_COUNTS = (250, 1_000, 4_000)
WINDOW_STEPS = 200  # the number of one-token steps that are timed at each checkpoint
STRIDE_TOKENS = 128  # the number of tokens per step between the windows
OUTPUTS = {
    "reasoning": "{}</think>ok",
    "arguments": "ok</think><|tool_calls_section_begin|><|tool_call_begin|>functions.write:0"
    '<|tool_call_argument_begin|>{{"text": "{}"}}<|tool_call_end|><|tool_calls_section_end|>',
}
REQUEST = {
    "model": "kimi",
    "stream": True,
    "tools": [{"type": "function", "function": {"name": "write", "parameters": {}}}],
    "messages": [{"role": "user", "content": "Hi"}],
}


def split_into_steps(token_ids):
    """Yield each step's offset and token ids. Steps near a checkpoint have a single token."""
    offset = 0
    while offset < len(token_ids):
        # Stock vLLM drops text that is in the same step as a marker.
        is_near_boundary = offset < 60 or offset > len(token_ids) - 2 * STRIDE_TOKENS
        is_single_token = is_near_boundary or any(
            -STRIDE_TOKENS <= offset - checkpoint <= WINDOW_STEPS for checkpoint in CHECKPOINTS
        )
        size = 1 if is_single_token else STRIDE_TOKENS
        yield offset, token_ids[offset : offset + size]
        offset += size


class TimedSteps(collections.deque):
    """A queue of engine steps that records the CPU time when each step is removed."""

    def __init__(self, token_ids, timestamps):
        super().__init__(split_into_steps(token_ids))
        self.timestamps = timestamps

    def popleft(self):
        offset, token_ids = super().popleft()
        self.timestamps.append((offset, time.thread_time()))
        return token_ids


async def stream_response(served, kind, word_count):
    """Stream one response, and return the token offset and CPU time of each step."""
    core, timestamps = served.core, []

    async def add_timed_request(request):
        await type(core).add_request_async(core, request)
        running = core.running[request.request_id]
        core.running[request.request_id] = running._replace(
            steps=TimedSteps(*running.steps, timestamps)
        )

    core.set_script(Output(OUTPUTS[kind].format(" word" * word_count)))
    transport = httpx.ASGITransport(served.app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        with mock.patch.object(core, "add_request_async", add_timed_request):
            response = await client.post("/v1/chat/completions", json=REQUEST)
    received_count = response.text.count("word")
    assert received_count >= word_count, (
        f"{kind}: expected {word_count} words, got {received_count}"
    )
    return timestamps


async def measure_step_time(served, kind):
    """Return the server's total time per step at each checkpoint, in microseconds."""
    steps = list(itertools.pairwise(await stream_response(served, kind, CHECKPOINTS[-1] + 500)))
    return [
        statistics.median(
            end - start
            for (offset, start), (_, end) in steps
            if 0 <= offset - checkpoint < WINDOW_STEPS
        )
        * 1e6
        for checkpoint in CHECKPOINTS
    ]


async def measure_peak_memory(served, kind):
    """Return the peak Python memory per token, in bytes, for three response lengths."""
    peaks = []
    for word_count in (25_000, 50_000, 100_000):
        tracemalloc.start()
        await stream_response(served, kind, word_count)
        peaks.append(tracemalloc.get_traced_memory()[1] / word_count)
        tracemalloc.stop()
    return peaks


async def measure_call_time(served, kind):
    """Return the microseconds per tool call of a non-streaming response, for each call count."""
    body, costs = REQUEST_CONVERTERS[kind]({**REQUEST, "stream": False, "max_tokens": 150_000}), []
    for call_count in CALL_COUNTS:
        section = "".join(
            f'[C]functions.write:{index}[A]{{"a": 1}}[/C]' for index in range(call_count)
        )
        served.core.set_script(Output(expand_markers(f"</think>[S]{section}[/S]")))
        start = time.thread_time()
        _, text = await asgi_client.send_asgi_request(
            served.app, asgi_client.PATHS[kind], {**body, "model": "kimi"}
        )
        costs.append((time.thread_time() - start) / call_count * 1e6)
        assert re.search(rf"functions.write.{call_count - 1}", text), text[:300]
    return costs
