import json

import jobs
import litellm

litellm.telemetry = False
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
MODELS = {
    "chat": {"model": "hosted_vllm/kimi", "api_base": f"{jobs.SERVER_URL}/v1"},
    "messages": {"model": "anthropic/kimi", "api_base": jobs.SERVER_URL, "max_tokens": 1000},
}


async def run_conversation(api, stream, prompt):
    messages = [
        {"role": "system", "content": jobs.SYSTEM_PROMPT},
        {"role": "user", "content": prompt},
    ]
    while True:
        response = await litellm.acompletion(
            messages=messages, tools=TOOLS, stream=stream, api_key="none", **MODELS[api]
        )
        if stream:
            response = litellm.stream_chunk_builder([chunk async for chunk in response])
        (choice,) = response.choices
        if choice.finish_reason == "stop":
            return choice.message.content
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = jobs.CONTINUE_PROMPT
            if choice.finish_reason == "tool_calls":
                result = jobs.weather(**json.loads(call.function.arguments))
            elif api == "messages":
                # litellm raises an error if a call in the history has truncated arguments.
                call.function.arguments = "{}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


jobs.run_jobs(run_conversation)
