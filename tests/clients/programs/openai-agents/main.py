import agents
import jobs
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)
client = AsyncOpenAI(base_url=f"{jobs.SERVER_URL}/v1", api_key="none", max_retries=0)
MODELS = {
    "chat": agents.OpenAIChatCompletionsModel(
        "kimi", client, should_replay_reasoning_content=lambda context: True
    ),
    "responses": agents.OpenAIResponsesModel("kimi", client),
}


async def run_conversation(api, stream, prompt):
    tools = [agents.function_tool(jobs.weather)]
    agent = agents.Agent("agent", instructions=jobs.SYSTEM_PROMPT, model=MODELS[api], tools=tools)
    session = agents.SQLiteSession(prompt)

    async def send_message(text):
        if not stream:
            return (await agents.Runner.run(agent, text, session=session)).final_output
        result = agents.Runner.run_streamed(agent, text, session=session)
        async for _ in result.stream_events():
            pass
        return result.final_output

    try:
        return await send_message(prompt) or await send_message(jobs.CONTINUE_PROMPT)
    # The library raises this error for a truncated response.
    except agents.ModelBehaviorError:
        return await send_message(jobs.CONTINUE_PROMPT)


jobs.run_jobs(run_conversation)
