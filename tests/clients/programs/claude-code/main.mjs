// Claude Code has built-in tools. The model's shell commands append each city to a file.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import * as jobs from "./jobs.mjs";

const CLAUDE = path.resolve(`node_modules/@anthropic-ai/claude-code-linux-${process.arch}/claude`);
const SETTINGS = {
  ANTHROPIC_BASE_URL: jobs.SERVER_URL,
  ANTHROPIC_AUTH_TOKEN: "none",
  ANTHROPIC_MODEL: "kimi",
  ANTHROPIC_DEFAULT_HAIKU_MODEL: "kimi",
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
  DISABLE_TELEMETRY: "1",
  DISABLE_ERROR_REPORTING: "1",
  DISABLE_AUTOUPDATER: "1",
};

await jobs.runJobs(async ({ prompt }) => {
  const homeDirectory = fs.mkdtempSync(path.resolve("home-"));
  const workDirectory = fs.mkdtempSync(path.resolve("work-"));
  const cities = path.join(workDirectory, "cities");
  fs.writeFileSync(cities, "");
  const result = spawnSync(CLAUDE, ["--print", prompt, "--allowedTools", "Bash"], {
    cwd: workDirectory,
    env: { ...process.env, ...SETTINGS, HOME: homeDirectory, SHELL: "/bin/bash" },
    stdio: ["ignore", "pipe", "pipe"],
    encoding: "utf8",
    timeout: 120_000,
  });
  for (const city of fs.readFileSync(cities, "utf8").split("\n").filter(Boolean)) {
    jobs.getWeather({ city });
  }
  if (result.status !== 0) throw new Error(`claude exited with code ${result.status}: ${result.stdout}${result.stderr}`);
  return result.stdout.trim();
});
