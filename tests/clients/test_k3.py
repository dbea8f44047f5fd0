"""Test that real clients finish a tool loop on Kimi-K3."""

import pytest

from kpatch.patches.kimi.checks.harness.k3_builders import (
    EOS,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from tests.support import ENVIRONMENTS

from .environments import install_client
from .test_clients import build_jobs

CITIES = ("Oslo", f"Rome {format_close_tag('argument')}", "Tromsø")
TURNS = (
    format_turn("First Oslo.", "Looking.", format_call("weather", city=CITIES[0])),
    format_turn(
        "Two more.",
        "",
        format_call("weather", city=CITIES[1]),
        format_call("weather", 2, city=CITIES[2]),
    ),
    format_turn("Enough.", "Cold."),
)
NEWEST = pytest.param(
    ENVIRONMENTS[-1], marks=pytest.mark.xdist_group(f"clients-{ENVIRONMENTS[-1]}")
)


@pytest.mark.long
@pytest.mark.parametrize("release", [NEWEST], indirect=True)
@pytest.mark.parametrize("name", ["pydantic-ai", "openai-agents", "anthropic-node"])
def test_tool_loop_extends_previous_prompt(client_runner, name, tmp_path):
    command, variables = install_client(name, tmp_path)
    jobs = build_jobs(name, "loop")
    reports, prompts = client_runner(
        settings={"k3": {}},
        command=command,
        directory=str(tmp_path),
        variables=variables,
        jobs=[{"api": job.api, "stream": job.stream, "prompt": job.prompt} for job in jobs],
        scripts={job.prompt: [(output, "stop") for output in TURNS] for job in jobs},
    )
    for job, report in zip(jobs, reports, strict=True):
        assert "error" not in report, f"{job}: {report.get('error')}"
        assert (report["answer"], sorted(report["executed"])) == ("Cold.", list(CITIES)), job
        first, second, third = prompts[job.prompt]
        for before, model_output, after in ((first, TURNS[0], second), (second, TURNS[1], third)):
            assert after.startswith(before + model_output.replace("\0", "") + EOS), job
        result = format_open_tag("message", role="tool", tool="weather", index=2)
        assert f"{result}3 C in Tromsø" in third, job


@pytest.mark.long
@pytest.mark.parametrize("release", [NEWEST], indirect=True)
def test_codex_tool_loop_with_medium_effort(client_runner, tmp_path):
    def format_command(index, city):
        shell_command = f"echo {city} >> cities; echo 3 C in {city}"
        return format_call("exec_command", index, cmd=shell_command, login=False)

    turns = (
        format_turn("First Oslo.", "Looking.", format_command(1, "Oslo")),
        format_turn("Two more.", "", format_command(1, "Rome"), format_command(2, "Tromsø")),
        TURNS[-1],
    )
    command, variables = install_client("codex", tmp_path)
    (report,), prompts = client_runner(
        settings={"k3": {}},
        command=command,
        directory=str(tmp_path),
        variables=variables,
        jobs=[{"prompt": "Note the cities.", "hasCatalog": True, "effort": "medium"}],
        scripts={"Note the cities.": [(output, "stop") for output in turns]},
    )
    assert "error" not in report, report["error"]
    assert (report["answer"], sorted(report["executed"])) == ("Cold.", ["Oslo", "Rome", "Tromsø"])
    first, second, third = prompts["Note the cities."]
    assert "thinking_effort=high" in first  # Without an effort, the encoder uses `max`.
    assert second.startswith(first + turns[0] + EOS)
    assert third.startswith(second + turns[1] + EOS)
    result_tag = format_open_tag("message", role="tool", tool="exec_command", index=2)
    assert "3 C in Tromsø" in third.partition(result_tag)[2]
