import jobs
import kosong
from kosong.chat_provider.kimi import Kimi
from kosong.message import Message
from kosong.tooling import CallableTool2, ToolOk, ToolReturnValue
from kosong.tooling.simple import SimpleToolset
from pydantic import BaseModel


class WeatherArguments(BaseModel):
    city: str


class Weather(CallableTool2[WeatherArguments]):
    name: str = "weather"
    description: str = jobs.weather.__doc__
    params: type[WeatherArguments] = WeatherArguments

    async def __call__(self, params: WeatherArguments) -> ToolReturnValue:
        return ToolOk(output=jobs.weather(params.city))


async def run_conversation(api, stream, prompt):
    kimi = Kimi(model="kimi", base_url=f"{jobs.SERVER_URL}/v1", api_key="none", stream=stream)
    kimi, tools = kimi.with_thinking("high"), SimpleToolset([Weather()])
    history = [Message(role="user", content=prompt)]
    while True:
        step = await kosong.step(kimi, jobs.SYSTEM_PROMPT, tools, history)
        if not step.tool_calls:
            return step.message.extract_text()
        history.append(step.message)
        for result in await step.tool_results():
            text = result.return_value.output or result.return_value.message
            history.append(Message(role="tool", tool_call_id=result.tool_call_id, content=text))


jobs.run_jobs(run_conversation)
