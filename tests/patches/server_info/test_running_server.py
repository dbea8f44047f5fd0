"""Tests for `kpatch_info` and `verify --url` against a real `vllm serve`."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.harness.real_engine import RealEngine
from tests.harness.serving import TOOLS
from tests.kpatch.helpers import run_cli_json
from tests.support import copy_release, get_warm_python, run_kpatch

pytestmark = [pytest.mark.long, pytest.mark.first]
API_KEY = "sk-a-secret-of-ours"
PROBE_CHECKS = ["forced-call", "streams", "cut-reply", "thinking-off", "markers", "answers"]


def run_verify(engine, *options, key=API_KEY):
    completed_process = run_kpatch(
        "verify", "--url", engine.url, "--json", *options, env={"KPATCH_API_KEY": key}
    )
    assert key not in completed_process.stdout + completed_process.stderr
    return completed_process


def parse_checks(completed_process):
    return {check["name"]: check for check in json.loads(completed_process.stdout)["checks"]}


def assert_incident_replays(engine, root, incidents):
    """Follow docs/incidents.md, from the response id that a client received to the replay."""
    output = 'Hm.</think>[S][C]functions.get_weather[A]{"city": "Oslo"}[/C][/S]'
    for _ in range(8):  # Enough requests to reach each API server.
        request_id = json.load(engine.start_request(output, tools=TOOLS))["id"]
    metrics = engine.open_url("/metrics").read().decode()
    assert 'kpatch_repairs_total{kind="id",model_name="kimi"} 8.0' in metrics
    assert f'kpatch: repaired reply "{request_id}": id' in engine.log
    python = get_warm_python(".".join(map(str, engine.version)))
    completed_process = run_kpatch(
        "replay", incidents, "--id", request_id, "--path", root, "--python", python
    )
    assert completed_process.returncode == 0, completed_process.stderr
    assert re.search(r'call 1 +none +get_weather\({"city": "Oslo"}\)', completed_process.stdout), (
        completed_process.stdout
    )
    assert completed_process.stdout.endswith("1 of 1 response differs.\n")


@pytest.mark.parametrize(("version", "servers"), [("0.19.1", 1), ("0.36.0", 2)])
def test_patched_server_reports_its_patches(tmp_path, version, servers):
    root = copy_release(version, tmp_path / "site")
    applied = run_cli_json("apply", "--path", root, "--skip=cache-kernels")
    ids = [patch["id"] for patch in applied["patches"] if patch["status"] == "applied"]
    ids.remove("aiter-causal")  # The scripted draft model sets no attention backend.
    variables = {"VLLM_LOGGING_LEVEL": "INFO", "KPATCH_INCIDENTS": str(tmp_path / "incidents")}
    flags = [f"--api-server-count={servers}"]
    with RealEngine(version, root, *flags, drafts=3, api_key=API_KEY, env=variables) as engine:
        junit = tmp_path / "junit.xml"
        completed_process = run_verify(
            engine, "--fingerprint", applied["fingerprint"], "--junit", junit
        )
        assert completed_process.returncode == 0, (
            completed_process.stdout + completed_process.stderr
        )
        passed = [
            name
            for name, check in parse_checks(completed_process).items()
            if check["status"] == "passed"
        ]
        assert passed == ["fingerprint", *PROBE_CHECKS, "drafts"]
        report = json.loads(completed_process.stdout)
        assert (report["fingerprint"], report["patches"]) == (applied["fingerprint"], ids)
        accepted, drafted = (
            engine.get_metric(f"spec_decode_num_{kind}_tokens_total")
            for kind in ("accepted", "draft")
        )
        assert report["draft_acceptance"] == accepted / drafted
        assert len(ElementTree.parse(junit).findall(".//testcase")) == len(passed)

        (inactive_line,) = report["inactive"]
        assert inactive_line.startswith(
            "aiter-causal: the draft is not set to run on ROCM_AITER_FA"
        )
        startup_log = engine.log.partition("(EngineCore")[0]
        assert f"fingerprint {report['fingerprint']}, patches {', '.join(ids)}\n" in startup_log
        assert f"kpatch: not active: {inactive_line}\n" in startup_log
        assert_incident_replays(engine, root, tmp_path / "incidents")
        wrong_key = run_verify(engine, key="sk-wrong")
        assert (wrong_key.returncode, wrong_key.stdout) == (2, "")
        assert "refused the API key" in wrong_key.stderr

        # A common mistake: the install changes, but the server is not restarted.
        newer = run_cli_json("apply", "--path", root, "--skip=cache-kernels", "--skip=length-flush")
        for _ in range(10):
            (line,) = re.findall(
                r"^kpatch_info.*", engine.open_url("/metrics").read().decode(), re.M
            )
            assert applied["fingerprint"] in line
            assert "/" not in line
        stale = run_verify(engine, "--fingerprint", newer["fingerprint"])
        assert stale.returncode == 1
        assert "Restart it" in stale.stderr
        assert [
            name for name, check in parse_checks(stale).items() if check["status"] != "passed"
        ] == ["fingerprint"]


def test_stock_server_fails_with_reasons(tmp_path):
    with RealEngine("0.19.1", copy_release("0.19.1", tmp_path)) as engine:
        completed_process = run_verify(engine)
    checks = parse_checks(completed_process)
    assert completed_process.returncode == 1
    assert "no kpatch_info" in checks["fingerprint"]["detail"]
    assert (
        "/v1/messages: reasoning is not empty although thinking was disabled"
        in checks["thinking-off"]["detail"]
    )
    assert checks["streams"]["status"] == "failed"
    assert (checks["drafts"]["status"], checks["drafts"]["needed"]) == ("not run", False)
