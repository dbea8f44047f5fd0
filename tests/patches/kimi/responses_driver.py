"""Functions that send /v1/responses requests. They run in vLLM's interpreter."""

import asyncio
import json
from unittest import mock

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.builders import ALL_TOKENS, expand_markers
from patches.kimi.checks.harness.fake_engine import Output


async def post_response(served, body, output="Hm.", finish="stop", step=None):
    """Return the status, the JSON or the events, and what the renderer and the engine received."""
    core, renderer = served.core, served.core.llm.renderer
    core.set_script(Output(expand_markers(output), finish), step or ALL_TOKENS)
    core.request = None
    body = {"model": "kimi", "stream": bool(step), **body}
    with mock.patch.object(
        renderer, "render_messages_async", wraps=renderer.render_messages_async
    ) as render:
        status, text = await asgi_client.send_asgi_request(served.app, "/v1/responses", body)
    await asyncio.gather(*served.app.state.openai_serving_responses.background_tasks.values())
    is_stream = step and status == 200
    result = {
        "status": status,
        "body": asgi_client.parse_events(text) if is_stream else json.loads(text),
        "render_count": render.call_count,
    }
    if request := core.request:
        result["prompt"] = core.decode(request.prompt_token_ids)
        result["prompt_tokens"] = len(request.prompt_token_ids)
        result["max_tokens"] = request.sampling_params.max_tokens
        result["has_image_data"] = [item.data is not None for item in request.mm_features or ()]
    return result


async def post_with_token_positions(served, **arguments):
    """Like `post_response`, but the logprob of each token is minus its index in the output."""
    from patches.kimi.checks.harness import fake_engine

    build_logprobs, positions = fake_engine._build_logprobs, iter(range(ALL_TOKENS))

    def build_indexed_logprobs(token_ids):
        logprobs = build_logprobs(token_ids)
        for row in logprobs.logprobs:
            row[:] = -next(positions)
        return logprobs

    with mock.patch.object(fake_engine, "_build_logprobs", build_indexed_logprobs):
        return await post_response(served, **arguments)


def count_tokens(served, texts):
    return [len(served.core.encode(expand_markers(text))) for text in texts]


async def post_with_images(_, turn_count, flags):
    """Send turns of one new image each to a server with K2.5's multimodal processor."""
    import bootstrap
    import vision

    from patches.kimi.checks.harness.model import write_model
    from patches.kimi.checks.harness.scripted import create_process_directory

    tokenizer = bootstrap.train_test_tokenizer()
    tokenizer.add_special_tokens(["<|media_begin|>", "<|media_content|>", "<|media_pad|>"])
    directory = vision.add_vision(write_model(create_process_directory(), tokenizer))
    config = json.loads((directory / "config.json").read_text())
    config["media_placeholder_token_id"] = tokenizer.token_to_id("<|media_pad|>")
    (directory / "config.json").write_text(json.dumps(config))
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<|media_pad|>' }}{% endfor %}{% endfor %}"
    )
    served = await bootstrap.start_test_server(
        model=directory, flags=[*flags, "--chat-template", template]
    )
    items = []
    for index in range(turn_count):
        url = vision.build_image_message("", index)["content"][0]["image_url"]["url"]
        parts = [
            {"type": "input_image", "image_url": url},
            {"type": "input_text", "text": f"Q{index}."},
        ]
        items.append({"role": "user", "content": parts})
    return await post_response(served, {"input": items, "truncation": "auto"})
