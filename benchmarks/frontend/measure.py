"""The measurements of one round on one server."""

import asyncio
import itertools
import re
import time

from kpatch.patches.kimi.checks.harness.asgi_client import PATHS

from .workloads import build_conversation, build_request_body, format_output

STREAM_COUNT = 16
_POLL_SECONDS = 0.002
_SEEDS = itertools.count(1)
_USAGE_PATTERNS = {
    "prompt": re.compile(rb'"(?:prompt|input)_tokens": ?(\d+)'),
    "output": re.compile(rb'"(?:completion|output)_tokens": ?(\d+)'),
}


async def post_request(client, frontend, api, body):
    """Send `body`, read the stream, and return its prompt and output token counts."""
    response = await client.post(frontend.url + PATHS[api], content=body)
    counts = [pattern.findall(response.content) for pattern in _USAGE_PATTERNS.values()]
    assert response.status_code == 200, response.text[-600:]
    assert all(counts), f"the stream has no usage: {response.text[-600:]}"
    return [max(map(int, values)) for values in counts]


async def measure_turns(client, frontend, api, turn_count, result_size):
    """Return the CPU milliseconds of a new conversation and its next turn, and its token count."""
    script = frontend.store_script(format_output(frontend.family, None))
    messages = build_conversation(script, next(_SEEDS), turn_count + 1, result_size)
    read_clock, milliseconds = frontend.create_cpu_clock(), []
    for body in [build_request_body(api, messages[:end]) for end in (-2, None)]:
        start = read_clock()
        prompt_token_count, _ = await post_request(client, frontend, api, body)
        await asyncio.sleep(0.05)  # The server frees the request after the response has ended.
        milliseconds.append((read_clock() - start) * 1e3)
    return *milliseconds, prompt_token_count


async def measure_token(client, frontend, api, part, **chat_fields):
    """Return the CPU microseconds per token of concurrent streams that generate `part`."""
    script = frontend.store_script(format_output(frontend.family, part))
    body = build_request_body(api, build_conversation(script, 0, 0, 0), **chat_fields)
    read_clock = frontend.create_cpu_clock()
    start = read_clock()
    counts = await asyncio.gather(
        *(post_request(client, frontend, api, body) for _ in range(STREAM_COUNT))
    )
    return [(read_clock() - start) * 1e6 / sum(output_count for _, output_count in counts)]


async def measure_pause(client, frontend, turn_count, result_size):
    """Return the longest pause, in milliseconds, during a new conversation and its next turn.

    A pause is the latency of GET /version, which waits for the event loop as a stream does. A real
    stream would also wait for the scripted engine, which has no GPU to process the long prompt.
    """
    script = frontend.store_script(format_output(frontend.family, None))
    messages = build_conversation(script, next(_SEEDS), turn_count + 1, result_size)
    pauses = []
    for body in [build_request_body("chat", messages[:end]) for end in (-2, None)]:
        long_request, latencies = (
            asyncio.create_task(post_request(client, frontend, "chat", body)),
            [],
        )
        while not long_request.done():
            await asyncio.sleep(_POLL_SECONDS)
            start = time.perf_counter()
            (await client.get(f"{frontend.url}/version")).raise_for_status()
            latencies.append(time.perf_counter() - start)
        await long_request
        pauses.append(max(latencies) * 1e3)
    return pauses
