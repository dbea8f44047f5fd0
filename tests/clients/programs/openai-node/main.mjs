import OpenAI from "openai";
import * as jobs from "./jobs.mjs";

const client = new OpenAI({ baseURL: `${jobs.SERVER_URL}/v1`, apiKey: "none", maxRetries: 0 });
const weather = { name: "weather", description: jobs.DESCRIPTION, parameters: jobs.SCHEMA };

async function runChatLoop(stream, messages) {
  const { completions } = client.chat;
  const tools = [{ type: "function", function: weather }];
  for (;;) {
    const request = { model: "kimi", messages, tools };
    let reasoning = "";
    const response = await (stream
      ? completions
          .stream(request)
          .on("chunk", ({ choices }) => (reasoning += choices[0]?.delta.reasoning ?? ""))
          .finalChatCompletion()
      : completions.create(request));
    const [{ message, finish_reason }] = response.choices;
    if (finish_reason === "stop") return message.content;
    // The stream helper keeps only the last delta of an unknown field.
    messages.push(stream ? { ...message, reasoning } : message);
    for (const call of message.tool_calls) {
      const isComplete = finish_reason === "tool_calls";
      const content = isComplete ? jobs.getWeather(JSON.parse(call.function.arguments)) : jobs.CONTINUE_PROMPT;
      messages.push({ role: "tool", tool_call_id: call.id, content });
    }
  }
}

async function runResponsesLoop(stream, input) {
  for (;;) {
    const request = { model: "kimi", input, tools: [{ type: "function", ...weather }] };
    const response = await (stream
      ? client.responses.stream(request).finalResponse()
      : client.responses.create(request));
    const calls = response.output.filter((item) => item.type === "function_call");
    if (!calls.length) return response.output_text;
    input.push(...response.output);
    for (const call of calls) {
      const isComplete = call.status === "completed";
      const output = isComplete ? jobs.getWeather(JSON.parse(call.arguments)) : jobs.CONTINUE_PROMPT;
      input.push({ type: "function_call_output", call_id: call.call_id, output });
    }
  }
}

await jobs.runJobs(({ api, stream, prompt }) =>
  ({ chat: runChatLoop, responses: runResponsesLoop })[api](stream, [
    { role: "developer", content: jobs.SYSTEM_PROMPT },
    { role: "user", content: prompt },
  ]),
);
