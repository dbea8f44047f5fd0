"""Functions that send a request through each API's official client and normalize the response."""

import importlib

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from patches.kimi.checks.harness.asgi_client import FINISH_REASON_BY_STOP_REASON, to_chat_call_id
from patches.kimi.checks.harness.builders import build_normalized_response


def create_client(library, client_class, app, path):
    """Return a `client_class` instance that sends its requests directly to the ASGI `app`.

    Each client accepts only the HTTP library that it was built on, so that is found from `library`.
    """
    base = next(
        candidate
        for candidate in library.DefaultAsyncHttpxClient.__mro__
        if candidate.__name__ == "AsyncClient"
    )
    http = importlib.import_module(base.__module__.partition(".")[0])
    transport = http.AsyncClient(transport=http.ASGITransport(app))
    base_url = f"http://127.0.0.1{path}"
    return client_class(base_url=base_url, api_key="none", http_client=transport, max_retries=0)


async def send_chat_request(app, body, stream):
    client = create_client(openai, openai.AsyncOpenAI, app, "/v1")
    result = await client.chat.completions.create(
        model="kimi", messages=body["messages"], stream=stream, extra_body=body
    )
    events = []
    if stream:
        state = ChatCompletionStreamState()
        async for chunk in result:
            state.handle_chunk(chunk)
            events.append(chunk.to_dict())
        result = state.current_completion_snapshot
    choices = [
        build_normalized_response(
            getattr(choice.message, "reasoning", None),
            choice.message.content,
            [
                (call.id, call.function.name, call.function.arguments)
                for call in choice.message.tool_calls or []
            ],
            choice.finish_reason,
        )
        for choice in result.choices
    ]
    return {"choices": choices, "events": events, "final": result.to_dict(warnings=False)}


async def send_responses_request(app, body, stream):
    from openai.lib.streaming.responses import ResponseStreamState

    client = create_client(openai, openai.AsyncOpenAI, app, "/v1")
    result = await client.responses.create(model="kimi", stream=stream, extra_body=body)
    events = []
    if stream:
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        async for event in result:
            state.handle_event(event)
            events.append(event.to_dict(warnings=False))
        result = event.response

    def join_text(item_type):
        return "".join(
            part.text for item in result.output if item.type == item_type for part in item.content
        )

    calls = [
        (item.call_id, item.name, item.arguments)
        for item in result.output
        if item.type == "function_call"
    ]
    finish_reason = "length" if result.status == "incomplete" else "tool_calls" if calls else "stop"
    choice = build_normalized_response(
        join_text("reasoning"), join_text("message"), calls, finish_reason
    )
    return {"choices": [choice], "events": events, "final": result.to_dict(warnings=False)}


async def send_messages_request(app, body, stream):
    client = create_client(anthropic, anthropic.AsyncAnthropic, app, "")
    arguments = {"model": "kimi", "max_tokens": 4096, "messages": [], "extra_body": body}
    if stream:
        async with client.messages.stream(**arguments) as events:
            result = await events.get_final_message()
    else:
        result = await client.messages.create(**arguments)
    choice = build_normalized_response(
        "".join(block.thinking for block in result.content if block.type == "thinking"),
        "".join(block.text for block in result.content if block.type == "text"),
        [
            (to_chat_call_id(block.id, block.name), block.name, block.input)
            for block in result.content
            if block.type == "tool_use"
        ],
        FINISH_REASON_BY_STOP_REASON[result.stop_reason],
    )
    return {"choices": [choice], "final": result.to_dict(warnings=False)}


CLIENTS = {
    "chat": send_chat_request,
    "responses": send_responses_request,
    "messages": send_messages_request,
}
