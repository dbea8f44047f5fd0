"""Test that real clients finish a tool loop and handle a truncated tool call, in each API."""

import json
from typing import NamedTuple

import pytest

from kpatch.patches.kimi.checks.harness.builders import EOS, expand_markers
from tests.support import ENVIRONMENTS

from .environments import install_client

pytestmark = pytest.mark.long

CLIENTS = {
    "openai-agents": ("chat", "responses"),
    "pydantic-ai": ("chat", "responses", "messages"),
    "langchain": ("chat", "responses", "messages"),
    "litellm": ("chat", "messages"),
    "ai-sdk": ("chat", "responses", "stored responses", "messages"),
    "openai-node": ("chat", "responses"),
    "anthropic-node": ("messages",),
    "codex": ("responses",),
    "claude-code": ("messages",),
    "kosong": ("chat",),
}
STREAMING_ONLY_CLIENTS = ("codex", "claude-code")
NEWEST_RELEASE_CLIENTS = ("claude-code", "kosong")
requires_newest_release = pytest.mark.since(ENVIRONMENTS[-1])
# The (client, API, streaming) combinations that never send the reasoning back to the server.
DROPS_REASONING = (
    *(("langchain", "chat", stream) for stream in (False, True)),
    ("langchain", "responses", True),
    *(("ai-sdk", "responses", stream) for stream in (False, True)),
)
ANSWER = "Enough.</think>Cold."


class Job(NamedTuple):
    scenario: str
    api: str
    stream: bool

    @property
    def prompt(self):
        return f"How is the weather? ({self.scenario} {self.api} {self.stream})"


def build_jobs(client, *scenarios):
    stream_modes = (True,) if client in STREAMING_ONLY_CLIENTS else (False, True)
    return [
        Job(scenario, api, stream)
        for scenario in scenarios
        for api in CLIENTS[client]
        for stream in stream_modes
    ]


def build_tool_call(client, index, city):
    name, arguments = "weather", {"city": city}
    command = f"echo {city} >> cities; echo 3 C in {city}"
    if client == "claude-code":
        name, arguments = "Bash", {"command": command}
    if client == "codex":
        name, arguments = "exec_command", {"cmd": command, "login": False}
    return expand_markers(
        f"[C]functions.{name}:{index}[A]{json.dumps(arguments, ensure_ascii=False)}[/C]"
    )


def build_tool_loop(client, second_index):
    calls = build_tool_call(client, second_index, "Rome") + build_tool_call(client, 2, "Tromsø")
    turns = [f"First Oslo.</think>Looking.[S]{build_tool_call(client, 0, 'Oslo')}[/S]"]
    return [expand_markers(turn) for turn in (*turns, f"Two more.</think>[S]{calls}[/S]", ANSWER)]


def build_script(client, scenario):
    if scenario == "loop":
        # The model repeats a tool call id.
        return [(turn, "stop") for turn in build_tool_loop(client, 0)]
    truncated = expand_markers(
        f"First Oslo.</think>[S]{build_tool_call(client, 0, 'Oslo').partition('lo')[0]}"
    )
    return [(truncated, "length"), (ANSWER, "stop")]


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(name, marks=[requires_newest_release] * (name in NEWEST_RELEASE_CLIENTS))
        for name in CLIENTS
    ],
)
def client(request):
    return request.param


@pytest.fixture(scope="session")
def outcomes(client_runner, client, tmp_path_factory):
    """Return, for each job, the client's report and the prompts that the model received."""
    directory = tmp_path_factory.mktemp(client)
    command, variables = install_client(client, directory)
    jobs = build_jobs(client, "loop", "truncated")
    reports, prompts = client_runner(
        command=command,
        directory=str(directory),
        variables=variables,
        jobs=[{"api": job.api, "stream": job.stream, "prompt": job.prompt} for job in jobs],
        scripts={job.prompt: build_script(client, job.scenario) for job in jobs},
    )
    return {job: (report, prompts[job.prompt]) for job, report in zip(jobs, reports, strict=True)}


def test_tool_loop_extends_previous_prompt(outcomes, client):
    for job in build_jobs(client, "loop"):
        report, prompts = outcomes[job]
        assert "error" not in report, f"{job}: {report.get('error')}"
        assert (report["answer"], sorted(report["executed"])) == (
            "Cold.",
            ["Oslo", "Rome", "Tromsø"],
        )
        assert len(prompts) == 3, job
        turns = build_tool_loop(client, 1)
        if (client, job.api, job.stream) in DROPS_REASONING:
            turns = [turn[turn.index("</think>") :] for turn in turns]
        for before, turn, after in zip(prompts, turns, prompts[1:], strict=False):
            assert after[: len(before + turn + EOS)] == before + turn + EOS, job
        results = [part.partition(EOS)[0] for part in prompts[-1].split("## Return of ")[1:]]
        for index, city in enumerate(["Oslo", "Rome", "Tromsø"]):
            (result,) = (text for text in results if f"3 C in {city}" in text)
            assert result.partition("\n")[0].endswith(f":{index}"), job


def test_truncated_call_is_not_executed(outcomes, client):
    for job in build_jobs(client, "truncated"):
        report, prompts = outcomes[job]
        assert "error" not in report, f"{job}: {report.get('error')}"
        assert (report["answer"], report["executed"], len(prompts)) == ("Cold.", [], 2), job
        assert prompts[1].startswith(prompts[0].partition("<|im_assistant|>")[0]), job
        # openai-agents discards an incomplete response. The other clients send a tool result.
        if (client, job.api) != ("openai-agents", "responses"):
            turn, result, *_ = prompts[1].partition("<|im_assistant|>")[2].split(EOS)
            assert build_tool_call(client, 0, "").partition("{")[0] in turn, job
            assert "## Return of functions." in result, job


@pytest.fixture
def codex_runner(client_runner, tmp_path):
    """Return a function that runs Codex on scripted turns, with Kimi in its model catalog."""
    command, variables = install_client("codex", tmp_path)

    def run_codex(turns, **job):
        (report,), prompts = client_runner(
            command=command,
            directory=str(tmp_path),
            variables=variables,
            jobs=[{"prompt": "Note the cities.", "hasCatalog": True, **job}],
            scripts={"Note the cities.": [(expand_markers(turn), "stop") for turn in turns]},
        )
        assert "error" not in report, report["error"]
        return report, prompts["Note the cities."]

    return run_codex


@requires_newest_release
def test_codex_apply_patch(codex_runner):
    patch = "*** Begin Patch\n*** Update File: cities\n@@\n+Tromsø\n*** End Patch\n"
    arguments = json.dumps({"input": patch}, ensure_ascii=False)
    turn = expand_markers(f"Add it.</think>[S][C]functions.apply_patch:0[A]{arguments}[/C][/S]")
    report, (first, second) = codex_runner([turn, ANSWER])
    assert (report["answer"], report["executed"]) == ("Cold.", ["Tromsø"])
    assert second.startswith(first + turn + EOS)


@requires_newest_release
def test_codex_compacts_after_overflow(codex_runner):
    summary = "Sum up.</think>A long log came."
    report, prompts = codex_runner(["Hm.</think>Read.", summary, ANSWER], overflows=True)
    assert (report["answer"], len(prompts)) == ("Cold.", 3)
    assert "A long log came." in prompts[-1]
