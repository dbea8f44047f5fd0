// Shared code for the Node.js client programs. `jobs.py` describes the jobs.

export const SERVER_URL = process.argv[2];
export const SYSTEM_PROMPT = "Be brief.";
export const CONTINUE_PROMPT = "Go on.";
export const DESCRIPTION = "The weather in a city.";
export const SCHEMA = {
  type: "object",
  properties: { city: { type: "string" } },
  required: ["city"],
};
let executed = [];

export function getWeather({ city }) {
  executed.push(city);
  return `3 C in ${city}`;
}

export async function runJobs(runConversation) {
  const results = [];
  for (const job of JSON.parse(process.argv[3])) {
    executed = [];
    const result = await runConversation(job).then(
      (answer) => ({ answer }),
      (error) => ({ error: error.stack ?? JSON.stringify(error) }),
    );
    results.push({ ...result, executed });
  }
  console.log("\n" + JSON.stringify(results));
}
