"""A router for `run_in_server`: it sends a chat request through each of vLLM's endpoints."""

import itertools
import json
import random
from unittest import mock

import bootstrap
import msgspec

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.builders import ALL_TOKENS
from patches.kimi.checks.harness.fake_engine import Output

CHAT = "/v1/chat/completions"
GENERATE = "/inference/v1/generate"
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
MAX_CHUNK_COUNT = 12


async def post_json(app, path, body):
    status, text = await asgi_client.send_asgi_request(app, path, {"model": "kimi", **body})
    assert status == 200, f"{path}: {text}"
    return asgi_client.parse_events(text) if text.startswith("data: ") else json.loads(text)


async def get_render_apps(server):
    """Return two apps that are built as `vllm launch render` builds them, without an engine."""
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state

    state = server.app.state
    if not hasattr(state, "render_apps"):
        state.render_apps = [build_app(state.args, ("render",)) for _ in range(2)]
        for app in state.render_apps:
            await init_render_app_state(server.config, app.state, state.args)
    return state.render_apps


def set_script(server, case, step=ALL_TOKENS):
    outputs = itertools.cycle(case["output"] if type(case["output"]) is list else [case["output"]])
    server.core.set_script(lambda _: Output(next(outputs), case["finish"]), step)


def describe_engine_request(server):
    """Return the fields of the last engine request that determine what the model generates."""
    request = server.core.request
    parameters = json.loads(msgspec.json.encode(request.sampling_params, enc_hook=repr))
    parameters["extra_args"] = parameters.get("extra_args") or None
    for name in ("output_kind", "skip_clone", "_all_stop_token_ids"):
        parameters.pop(name, None)
    return {
        "prompt": list(map(int, request.prompt_token_ids)),
        "reasoning_ended": request.reasoning_ended,
        **parameters,
    }


def summarize_response(response):
    """Return the fields of a non-streaming response that every endpoint must agree on."""
    choices = []
    for choice in response["choices"]:
        message = choice["message"]
        calls = [
            # K3's ids are random.
            [call["id"][:5] if call["id"].startswith("call_") else call["id"], call["function"]]
            for call in message.get("tool_calls") or ()
        ]
        choices.append(
            {
                **{key: message.get(key) for key in ("role", "reasoning", "reasoning_content")},
                "content": message.get("content"),
                "tool_calls": calls,
                **{key: choice.get(key) for key in ("finish_reason", "stop_reason")},
            }
        )
    details = response["usage"].get("completion_tokens_details") or {}
    return {"choices": choices, "reasoning_tokens": details.get("reasoning_tokens")}


def summarize_stream(chunks):
    choices = {}
    for delta_choice in (choice for chunk in chunks for choice in chunk["choices"]):
        choice = choices.setdefault(delta_choice["index"], {"message": {"tool_calls": []}})
        message, delta = choice["message"], delta_choice["delta"]
        if "finish_reason" in choice:
            assert not (delta_choice["finish_reason"] or any(delta.values())), delta_choice
        elif delta_choice["finish_reason"]:
            choice.update({key: delta_choice[key] for key in ("finish_reason", "stop_reason")})
        for key in ("role", "reasoning", "reasoning_content", "content"):
            if delta.get(key):
                message[key] = message.get(key, "") + delta[key]
        for call in delta.get("tool_calls") or ():
            if call.get("id"):
                assert call["index"] == len(message["tool_calls"])
                function = {"name": call["function"]["name"], "arguments": ""}
                message["tool_calls"].append({"id": call["id"], "function": function})
            function = message["tool_calls"][call["index"]]["function"]
            function["arguments"] += call["function"]["arguments"]
    ordered_choices = [choices[index] for index in sorted(choices)]
    return summarize_response({"choices": ordered_choices, "usage": chunks[-1].get("usage") or {}})


def split_response(generated, rng):
    """Return the chunks of a generate stream, with random boundaries, for a complete response."""
    chunks = []
    for choice in generated["choices"]:
        token_ids = choice["token_ids"]
        offsets = rng.sample(range(1, len(token_ids)), min(len(token_ids) - 1, MAX_CHUNK_COUNT))
        offsets = [0, *sorted(offsets), len(token_ids)]
        deltas = [{"token_ids": token_ids[start:end]} for start, end in itertools.pairwise(offsets)]
        if rng.random() < 0.5:
            deltas.append({"token_ids": []})
        deltas[-1].update({key: choice[key] for key in ("finish_reason", "stop_reason")})
        chunks += [{"choices": [{"index": choice["index"], **delta}]} for delta in deltas]
    chunks.append({"choices": [], "usage": generated["usage"]})
    return [{"request_id": generated["request_id"], **chunk} for chunk in chunks]


async def derender_stream(apps, chunks, fields, rng, retry_probability=0.2):
    """Send each of `chunks` to a random app. A retry makes that app replay all earlier chunks."""
    states, index, chat_chunks = {}, 0, []
    for chunk in chunks:
        index = chunk["choices"][0]["index"] if chunk["choices"] else index
        body = {**fields, "stream": True, "generate_chunk": chunk}
        app = rng.choice(apps)
        for _ in range(1 + (rng.random() < retry_probability)):
            response = await post_json(
                app, f"{CHAT}/derender", {**body, "stream_state": states.get(index)}
            )
        states[index] = response["stream_state"]
        chat_chunks.append(response["chunk"])
    return chat_chunks


async def send_through_endpoints(server, case, seed=0):
    """Return the summary of chat's response to `case`, and those of the other endpoints by name."""
    rng, body = random.Random(seed), case["request"]
    apps = [server.app, *await get_render_apps(server)]
    set_script(server, case)
    expected = summarize_response(await post_json(server.app, CHAT, body))
    engine_request = describe_engine_request(server)

    rendered = await post_json(apps[1], f"{CHAT}/render", body)
    assert {**await post_json(server.app, f"{CHAT}/render", body), "request_id": ""} == {
        **rendered,
        "request_id": "",
    }
    generated = await post_json(server.app, GENERATE, rendered)
    generate_request = describe_engine_request(server)
    assert generate_request == engine_request, [
        (key, engine_request.get(key), generate_request.get(key))
        for key in engine_request | generate_request
        if generate_request.get(key) != engine_request.get(key)
    ]

    fields = {"chat_request": body, "prompt_token_ids": rendered["token_ids"]}
    inline = {**rendered, "output_mode": "derender"}
    requests = {
        "derender": (apps[2], f"{CHAT}/derender", {**fields, "generate_response": generated}),
        "derender without prompt": (
            server.app,
            f"{CHAT}/derender",
            {"chat_request": body, "generate_response": generated},
        ),
        "inline": (server.app, GENERATE, inline),
    }
    actual = {
        name: summarize_response(await post_json(*request)) for name, request in requests.items()
    }
    actual["random chunks"] = summarize_stream(
        await derender_stream(apps, split_response(generated, rng), fields, rng)
    )
    token_count = generated["usage"]["completion_tokens"]
    set_script(server, case, max(rng.randint(1, 4), token_count // MAX_CHUNK_COUNT))
    chunks = await post_json(server.app, GENERATE, {**rendered, **STREAMING})
    actual["engine chunks"] = summarize_stream(await derender_stream(apps, chunks, fields, rng))
    actual["inline stream"] = summarize_stream(
        await post_json(server.app, GENERATE, {**inline, **STREAMING})
    )
    if len(expected["choices"]) > 1:  # The state of one choice cannot count all reasoning tokens.
        for name in ("random chunks", "engine chunks"):
            assert actual[name]["reasoning_tokens"] is None
            actual[name]["reasoning_tokens"] = expected["reasoning_tokens"]
    return expected, actual


async def send_batch(server, case, conversations):
    """Return the summaries and engine requests of chat requests, and those of their batch."""
    engine_requests, add_request = [], server.core.add_request_async

    async def record_request(request):
        await add_request(request)
        engine_requests.append(describe_engine_request(server))

    set_script(server, case)
    with mock.patch.object(server.core, "add_request_async", record_request):
        responses = [
            summarize_response(
                await post_json(server.app, CHAT, {**case["request"], "messages": messages})
            )
            for messages in conversations
        ]
        body = {**case["request"], "messages": conversations}
        actual = summarize_response(await post_json(server.app, f"{CHAT}/batch", body))
    expected = {
        "choices": [response["choices"][0] for response in responses],
        "reasoning_tokens": sum(response["reasoning_tokens"] for response in responses),
    }
    count = len(conversations)
    return [expected, engine_requests[:count]], [actual, engine_requests[count:]]


async def derender_from_plain_server(server, case, k3, removes_stop):
    """Return the summaries of chat and of /derender, with a generate server without parsers."""
    plain_server = await bootstrap.start_test_server(
        k3=k3, reasoning=None, tool=None, flags=["--enable-scale-out"]
    )
    if k3 is not None:  # The fake model's type is K2's, and no parser selects K3.
        from vllm._kpatch.kimi.runtime.server_config import get_server_config

        plain_server.config.model_config.hf_text_config.model_type = "kimi_k3"
        del get_server_config(plain_server.app.state).mode
    rng, body = random.Random(0), case["request"]
    set_script(server, case)
    set_script(plain_server, case)
    expected = summarize_response(await post_json(server.app, CHAT, body))
    rendered = await post_json(server.app, f"{CHAT}/render", body)
    if removes_stop:  # as a router must for a server with --tokens-only
        del rendered["sampling_params"]["stop"]
    generated = await post_json(plain_server.app, GENERATE, rendered)
    fields = {"chat_request": body, "prompt_token_ids": rendered["token_ids"]}
    response = await post_json(
        server.app, f"{CHAT}/derender", {**fields, "generate_response": generated}
    )
    chunks = await derender_stream([server.app], split_response(generated, rng), fields, rng)
    return expected, summarize_response(response), summarize_stream(chunks)


async def count_parsed_tokens(server, case):
    """Stream `case` through three apps, and return its token count and the count of parsed ones."""
    apps = [server.app, *await get_render_apps(server)]
    set_script(server, case, 2)
    rendered = await post_json(server.app, f"{CHAT}/render", case["request"])
    chunks = await post_json(server.app, GENERATE, {**rendered, **STREAMING})
    fields = {"chat_request": case["request"], "prompt_token_ids": rendered["token_ids"]}

    from vllm._kpatch.kimi.runtime.serving.scale_out.choice_decoder import ChoiceDecoder
    from vllm.renderers.online_derenderer import OnlineDerenderer

    def spy_on(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy_on(ChoiceDecoder, "_decode_tokens") as kpatch_decoder,
        spy_on(OnlineDerenderer, "_detokenize_delta") as vllm_decoder,
    ):
        await derender_stream(apps, chunks, fields, random.Random(0), retry_probability=0)
    return {
        "generated": chunks[-1]["usage"]["completion_tokens"],
        "kpatch": sum(len(call.args[1]) for call in kpatch_decoder.call_args_list),
        "vllm": sum(len(call.args[2]) for call in vllm_decoder.call_args_list),
    }


async def interleave_streams(server, cases):
    """Return the summaries of streams that have the same request id, and alternate their chunks."""
    streams = []
    for case in cases:
        set_script(server, case, 3)
        rendered = await post_json(server.app, f"{CHAT}/render", case["request"])
        chunks = await post_json(server.app, GENERATE, {**rendered, **STREAMING})
        fields = {"chat_request": case["request"], "prompt_token_ids": rendered["token_ids"]}
        streams.append((chunks, {**fields, "stream": True}, []))
    for chunk_index in range(max(len(chunks) for chunks, _, _ in streams)):
        for chunks, fields, chat_chunks in streams:
            for chunk in chunks[chunk_index : chunk_index + 1]:
                body = {**fields, "generate_chunk": {**chunk, "request_id": "same"}}
                response = await post_json(server.app, f"{CHAT}/derender", body)
                fields["stream_state"] = response["stream_state"]
                chat_chunks.append(response["chunk"])
    return [summarize_stream(chat_chunks) for _, _, chat_chunks in streams]


async def send_raw_request(server, path, body, output="Hm.</think>Hi."):
    """Return the status and the JSON of the response, and the last prompt of the engine."""
    server.core.set_script(Output(output))
    status, text = await asgi_client.send_asgi_request(server.app, path, {"model": "kimi", **body})
    request = server.core.request
    return status, json.loads(text), request and list(map(int, request.prompt_token_ids))


async def compare_responses_render(server, body):
    """Return the engine's request for /v1/responses, and the request that each app renders."""
    server.core.set_script(Output("Hi."))
    await post_json(server.app, "/v1/responses", body)
    expected, actual = describe_engine_request(server), []
    for app in (server.app, *await get_render_apps(server)):
        await post_json(server.app, GENERATE, await post_json(app, "/v1/responses/render", body))
        actual.append(describe_engine_request(server))
    return expected, actual
