// Codex has built-in tools. The model's shell commands append each city to a file.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import * as jobs from "./jobs.mjs";

const CODEX = path.resolve("node_modules/.bin/codex");
const CONFIG = `
model = "kimi"
model_provider = "vllm"
approval_policy = "never"
sandbox_mode = "workspace-write"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { plugins = false, apps = false, shell_snapshot = false }

[model_providers.vllm]
name = "vllm"
base_url = "${jobs.SERVER_URL}/v1"
wire_api = "responses"
`;

// This text exceeds the test model's context, but Codex estimates it as far below the window.
const LONG_LOG = "^~".repeat(130_000);

// Codex offers apply_patch only to the models in its catalog.
function writeCatalog(homeDirectory) {
  const options = { env: { ...process.env, CODEX_HOME: homeDirectory }, maxBuffer: 1e8 };
  const { models } = JSON.parse(spawnSync(CODEX, ["debug", "models", "--bundled"], options).stdout);
  const kimi = {
    ...models.find((model) => model.slug === "gpt-5.5"),
    slug: "kimi",
    context_window: 262144,
    supports_search_tool: false,
  };
  const file = path.join(homeDirectory, "models.json");
  fs.writeFileSync(file, JSON.stringify({ models: [kimi] }));
  return `model_catalog_json = "${file}"`;
}

await jobs.runJobs(async ({ prompt, hasCatalog, overflows, effort }) => {
  const homeDirectory = fs.mkdtempSync(path.resolve("home-"));
  const workDirectory = fs.mkdtempSync(path.resolve("work-"));
  const [cities, answer] = ["cities", "answer"].map((name) => path.join(workDirectory, name));
  const settings = [hasCatalog && writeCatalog(homeDirectory), effort && `model_reasoning_effort = "${effort}"`, CONFIG];
  fs.writeFileSync(path.join(homeDirectory, "config.toml"), settings.filter(Boolean).join("\n"));
  fs.writeFileSync(cities, "");
  const runCodex = (input, ...args) =>
    spawnSync(CODEX, ["exec", ...args, "-", "--skip-git-repo-check", "-o", answer], {
      cwd: workDirectory,
      env: { ...process.env, CODEX_HOME: homeDirectory },
      input,
      timeout: 240_000,
    });
  const resumeSession = (input) => runCodex(input, "resume", "--last");
  let result = runCodex(prompt);
  if (overflows) {
    if (resumeSession(prompt + LONG_LOG).status === 0) throw new Error("the window did not overflow");
    result = resumeSession(prompt);
  }
  if (result.stderr.includes("Incomplete response")) result = resumeSession(jobs.CONTINUE_PROMPT);
  for (const city of fs.readFileSync(cities, "utf8").split("\n").filter(Boolean)) {
    jobs.getWeather({ city });
  }
  if (result.status !== 0) throw new Error(`codex exited with code ${result.status}: ${result.stderr}`);
  return fs.readFileSync(answer, "utf8");
});
