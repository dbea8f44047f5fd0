import jobs
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

TRUNCATION_METADATA = {
    "finish_reason": "length",
    "status": "incomplete",
    "stop_reason": "max_tokens",
}


@wrap_tool_call
async def reject_truncated_calls(request, handler):
    """Return an error for a truncated call. LangChain would complete its JSON and execute it."""
    if any(
        request.state["messages"][-1].response_metadata.get(key) == value
        for key, value in TRUNCATION_METADATA.items()
    ):
        return ToolMessage(
            jobs.CONTINUE_PROMPT, tool_call_id=request.tool_call["id"], status="error"
        )
    return await handler(request)


def create_model(api, stream):
    options = {"model": "kimi", "api_key": "none", "max_retries": 0, "streaming": stream}
    if api == "messages":
        return ChatAnthropic(base_url=jobs.SERVER_URL, max_tokens=1000, **options)
    return ChatOpenAI(
        base_url=f"{jobs.SERVER_URL}/v1", use_responses_api=api == "responses", **options
    )


async def run_conversation(api, stream, prompt):
    agent = create_agent(
        create_model(api, stream),
        [jobs.weather],
        system_prompt=jobs.SYSTEM_PROMPT,
        middleware=[reject_truncated_calls],
    )
    messages = (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"]
    if not messages[-1].text:
        messages = (await agent.ainvoke({"messages": [*messages, ("user", jobs.CONTINUE_PROMPT)]}))[
            "messages"
        ]
    return messages[-1].text


jobs.run_jobs(run_conversation)
