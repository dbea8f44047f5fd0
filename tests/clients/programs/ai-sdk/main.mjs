import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import * as jobs from "./jobs.mjs";

const server = { baseURL: `${jobs.SERVER_URL}/v1`, apiKey: "none" };
const MODELS = {
  chat: createOpenAICompatible({ name: "vllm", ...server })("kimi"),
  responses: createOpenAI(server).responses("kimi"),
  "stored responses": createOpenAI(server).responses("kimi"),
  messages: createAnthropic(server)("kimi"),
};
const weather = tool({
  description: jobs.DESCRIPTION,
  inputSchema: z.object({ city: z.string() }),
  execute: jobs.getWeather,
});

await jobs.runJobs(async ({ api, stream, prompt }) => {
  const messages = [];
  async function sendMessage(content) {
    messages.push({ role: "user", content });
    let failure;
    const result = await (stream ? streamText : generateText)({
      model: MODELS[api],
      instructions: jobs.SYSTEM_PROMPT,
      messages,
      tools: { weather },
      stopWhen: stepCountIs(5),
      maxOutputTokens: 1000,
      maxRetries: 0,
      providerOptions: { openai: { store: api === "stored responses" } },
      onError: ({ error }) => (failure = error),
    });
    const text = await result.text;
    if (failure) throw failure;
    messages.push(...(await result.responseMessages));
    return text;
  }
  return (await sendMessage(prompt)) || (await sendMessage(jobs.CONTINUE_PROMPT));
});
