import jobs
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

openai = OpenAIProvider(base_url=f"{jobs.SERVER_URL}/v1", api_key="none")
anthropic = AnthropicProvider(base_url=jobs.SERVER_URL, api_key="none")
MODELS = {
    "chat": OpenAIChatModel("kimi", provider=openai),
    "responses": OpenAIResponsesModel("kimi", provider=openai),
    "messages": AnthropicModel("kimi", provider=anthropic),
}


async def consume_events(context, events):
    async for _ in events:
        pass


async def run_conversation(api, stream, prompt):
    agent = Agent(MODELS[api], instructions=jobs.SYSTEM_PROMPT, tools=[jobs.weather])
    return (await agent.run(prompt, event_stream_handler=consume_events if stream else None)).output


jobs.run_jobs(run_conversation)
