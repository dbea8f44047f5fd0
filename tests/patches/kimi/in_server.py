"""Functions for `run_in_server`: they run in vLLM's interpreter."""

import asyncio
import gc
import itertools
import json
import re
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.builders import ALL_TOKENS, expand_markers
from patches.kimi.checks.harness.fake_engine import Output

_VOLATILE_VALUE = re.compile(r'[0-9a-f]{16,}|(?<=_at":)\d+|(?<="created":)\d+')
"""A random id or a timestamp."""


async def post_request(server, api, body, output, finish="stop", step=ALL_TOKENS):
    """Post `body` in the format of `api`, and return the response or the events of its stream."""
    server.core.set_script(Output(expand_markers(output), finish), step)
    pending_request = asgi_client.send_asgi_request(
        server.app, asgi_client.PATHS[api], {"model": "kimi", **body}
    )
    status, text = await asyncio.wait_for(pending_request, 60)
    assert status == 200, text
    return asgi_client.parse_events(text) if body.get("stream") else json.loads(text)


async def post_and_disconnect(server, api, body, output, message_count):
    """Start a stream, and disconnect after `message_count` ASGI messages."""
    server.core.set_script(Output(expand_markers(output)), 1)
    receive_queue, message_counter = asyncio.Queue(), itertools.count(1)
    request = json.dumps({"model": "kimi", "stream": True, **body}).encode()
    receive_queue.put_nowait({"type": "http.request", "body": request})

    async def send_message(_):
        if next(message_counter) == message_count:
            receive_queue.put_nowait({"type": "http.disconnect"})
            # The server detects a disconnect only while it waits, and the fake engine never blocks.
            await asyncio.sleep(10)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "query_string": b"", "headers": headers}
    await server.app({**scope, "path": asgi_client.PATHS[api]}, receive_queue.get, send_message)
    gc.collect()  # closes generators that are suspended at a `yield`
    await asyncio.sleep(0.05)


async def get_metrics(server):
    """Return the value of each sample in /metrics, keyed by its name and labels."""
    status, text = await asgi_client.send_asgi_request(server.app, "/metrics")
    assert status == 200, text
    return {
        " ".join([sample.name, *map("=".join, sorted(sample.labels.items()))]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def send_raw_request(server, path, body=None, output="", finish="stop"):
    """Send a POST, or a GET without `body`. Return any status with the JSON or the events."""
    server.core.set_script(Output(expand_markers(output), finish), 1)
    pending_request = asgi_client.send_asgi_request(
        server.app, path, body and {"model": "kimi", **body}
    )
    status, text = await asyncio.wait_for(pending_request, 60)
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
    return status, [json.loads(line) for line in lines] or json.loads(text)


def get_last_prompt(server):
    return server.core.decode(server.core.request.prompt_token_ids)


async def run_background_request(server, output, finish):
    """Run a background request to completion, and return the stored response."""
    body = {"input": "Hi", "background": True}
    _, response = await send_raw_request(server, "/v1/responses", body, output, finish)
    tasks = server.app.state.openai_serving_responses.background_tasks.values()
    await asyncio.gather(*tasks, return_exceptions=True)
    return (await send_raw_request(server, f"/v1/responses/{response['id']}"))[1]


async def stream_with_engine_error(server, body):
    """Return the events of a Responses stream whose engine raises an error without a message."""
    with mock.patch.object(server.core, "add_request_async", side_effect=RuntimeError):
        return (await send_raw_request(server, "/v1/responses", {**body, "stream": True}))[1]


async def detect_keep_alives(server, bodies):
    """Return for each path whether its stream has a keep-alive comment if the engine is slow."""
    add_request = server.core.add_request_async

    async def add_request_with_delay(request):
        await asyncio.sleep(0.2)
        await add_request(request)

    server.core.set_script(Output("Hm."))
    with (
        mock.patch.object(server.app.state.args, "sse_keep_alive_interval", 0.02),
        mock.patch.object(server.core, "add_request_async", add_request_with_delay),
    ):
        streams = {
            path: await asgi_client.send_asgi_request(
                server.app, path, {"model": "kimi", "stream": True, **body}
            )
            for path, body in bodies.items()
        }
    return {path: ": keep-alive\n\n" in text for path, (_, text) in streams.items()}


async def stream_with_keep_alives(server, api, body, output):
    """Return the response for `output`. Each direct write advances the writer's clock by 1 second.

    The result also has the times at which an event reset the keep-alive timer of 10 seconds.
    """
    from vllm._kpatch.kimi.runtime.serving import event_writer

    writer_class, reset_times, clock = event_writer.EventWriter, [], mock.Mock()
    write_event, forward_message = writer_class.write_event, writer_class.forward_message

    def advance_clock(writer, text):
        clock.monotonic.return_value += 1
        return write_event(writer, text)

    def record_reset(writer, message):
        reset_times.append(clock.monotonic())
        return forward_message(writer, message)

    clock.monotonic.return_value = 0
    with (
        mock.patch.object(server.app.state.args, "sse_keep_alive_interval", 10),
        mock.patch.object(event_writer, "time", clock),
        mock.patch.multiple(writer_class, write_event=advance_clock, forward_message=record_reset),
    ):
        events = await post_request(server, api, body | {"stream": True}, output, step=1)
    response = asgi_client.assemble_response(api, events)
    return asgi_client.normalize_response(api, response), reset_times


async def get_load_after_request(server, path, body):
    """Send a request, and return its status and the server's load counter afterwards."""
    state = server.app.state
    with mock.patch.dict(state._state, enable_server_load_tracking=True, server_load_metrics=0):
        status, _ = await send_raw_request(server, path, body, "Hm.")
        return status, state.server_load_metrics


async def stream_with_and_without_writer(server, api, body, output, step):
    """Return a stream, the same without `EventWriter`, and the number of events that it wrote."""
    from vllm._kpatch.kimi.runtime.serving.event_writer import EventWriter

    async def read_stream():
        server.core.set_script(Output(expand_markers(output)), step)
        request = {"model": "kimi", "stream": True, **body}
        status, text = await asgi_client.send_asgi_request(
            server.app, asgi_client.PATHS[api], request
        )
        assert status == 200, text
        return _VOLATILE_VALUE.sub("0", text)

    with mock.patch.object(
        EventWriter, "write_event", autospec=True, side_effect=EventWriter.write_event
    ) as write_event:
        actual = await read_stream()
    with mock.patch.object(EventWriter, "may_bypass", return_value=False):
        expected = await read_stream()
    return actual, expected, write_event.call_count
