import Anthropic from "@anthropic-ai/sdk";
import * as jobs from "./jobs.mjs";

const client = new Anthropic({ baseURL: jobs.SERVER_URL, apiKey: "none", maxRetries: 0 });
const tools = [{ name: "weather", description: jobs.DESCRIPTION, input_schema: jobs.SCHEMA }];

await jobs.runJobs(async ({ stream, prompt }) => {
  const messages = [{ role: "user", content: prompt }];
  for (;;) {
    const request = { model: "kimi", max_tokens: 1000, system: jobs.SYSTEM_PROMPT, messages, tools };
    const { role, content, stop_reason } = await (stream
      ? client.messages.stream(request).finalMessage()
      : client.messages.create(request));
    if (stop_reason === "end_turn") return content.map((block) => block.text ?? "").join("");
    const results = content
      .filter((block) => block.type === "tool_use")
      .map(({ id, input }) => ({
        type: "tool_result",
        tool_use_id: id,
        content: stop_reason === "tool_use" ? jobs.getWeather(input) : jobs.CONTINUE_PROMPT,
      }));
    messages.push({ role, content }, { role: "user", content: results });
  }
});
