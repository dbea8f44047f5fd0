"""Tests for `verify --url` as a rollout gate, against one real `vllm serve`."""

import json
import re
import time

import pytest

from tests.harness.real_engine import RealEngine
from tests.kpatch.helpers import run_cli, run_cli_json
from tests.patches.kimi.incidents.test_invalid_calls import TOOLS
from tests.support import RELEASES, copy_release, get_vllm_python

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("gate")]
VERSION = RELEASES[-1]
CALL_OUTPUT = 'Hm.</think>[S][C]functions.plan:0[A]{"days": %s}[/C][/S]'


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("gate")


@pytest.fixture(scope="module")
def root(directory):
    root = copy_release(VERSION, directory / "site")
    run_cli_json("apply", "--path", root, "--skip=cache-kernels")
    return root


@pytest.fixture(scope="module")
def engine(root, directory):
    variables = {"KPATCH_INCIDENTS": str(directory / "incidents")}
    with RealEngine(VERSION, root, drafts=3, env=variables) as engine:
        yield engine


def run_gate(engine, *options, expect=1):
    """Return the JSON report, and the first line of each failed check by name."""
    result = run_cli("verify", "--url", engine.url, "--json", *options, expect=expect)
    report = json.loads(result.stdout)
    return report, {
        check["name"]: check["detail"].splitlines()[0]
        for check in report["checks"]
        if check["status"] == "failed"
    }


def read_counters(engine):
    with engine.open_url("/metrics") as response:
        pattern = r"^kpatch_(?:repairs|invalid_calls)_total{(.*)} (\S+)$"
        return dict(re.findall(pattern, response.read().decode(), re.MULTILINE))


def write_requests(engine, path, days_values):
    prompts = [engine.store_script(CALL_OUTPUT % days, delay=0.002) for days in days_values]
    bodies = [{"messages": [{"role": "user", "content": text}], "tools": TOOLS} for text in prompts]
    path.write_text("\n".join(map(json.dumps, bodies)))
    return path


def test_healthy_server_passes(engine):
    options = ["--require=kimi-*", "--min-draft-acceptance=0.1"]
    report, _ = run_gate(engine, *options, expect=0)
    assert {check["status"] for check in report["checks"]} == {"passed"}
    (answers,) = (check["detail"] for check in report["checks"] if check["name"] == "answers")
    assert answers.startswith("15 of 15 answers are correct")
    assert int(re.search(r"prefix cache, (\d+) tokens", answers)[1]) > 6000
    assert engine.get_metric("prefix_cache_hits_total") > 3 * 6000


@pytest.mark.parametrize(
    ("faults", "check_name", "cause"),
    [
        ({"max_correct_prompt_size": 0}, "answers", "nonsense"),
        ({"max_correct_prompt_size": 4096}, "answers", "when the context is long"),
        ({"draft_error_rate": 1}, "drafts", "fewer than 5.0% of the draft tokens are accepted"),
    ],
)
def test_fault_fails_with_its_cause(engine, faults, check_name, cause):
    with engine.inject_faults(**faults):
        _, failures = run_gate(engine)
    assert list(failures) == [check_name]
    assert cause in failures[check_name]


def test_only_invalid_calls_of_clients_are_counted(engine, directory, tmp_path):
    valid = write_requests(engine, tmp_path / "valid", ["10"] * 16)
    invalid = write_requests(engine, tmp_path / "invalid", ["10", '"ten"'] * 8)
    report, _ = run_gate(engine, "--requests", valid, expect=0)
    assert report["requests"]["valid_calls"] == 16
    assert report["requests"]["median_tokens_per_second"] > 0
    (tmp_path / "baseline").write_text(json.dumps(report))
    _, failures = run_gate(engine, "--requests", invalid, "--baseline", tmp_path / "baseline")
    assert failures == {"baseline": "more invalid calls than in the baseline"}

    response = engine.send_request(CALL_OUTPUT % '"ten"', tools=TOOLS)
    assert response["tool_calls"][0]["arguments"] == '{"days": "ten"}'
    incidents, deadline = directory / "incidents", time.monotonic() + 60
    while not (incidents.exists() and incidents.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    (line,) = map(json.loads, incidents.read_text().splitlines())
    assert line["invalid_calls"] == ["wrong-type"]
    counters = read_counters(engine)
    assert counters.pop('model_name="kimi",reason="wrong-type"') == "1.0"
    assert set(counters.values()) == {"0.0"}
    assert 'kind="cut-call",model_name="kimi"' in counters
    assert re.findall("kpatch: (?:invalid|repaired) .*", engine.log) == [
        f'kpatch: invalid call in reply "{line["id"]}": wrong-type'
    ]


def test_rust_frontend_fails_with_its_cause(root):
    (binary,) = get_vllm_python(VERSION).parents[1].glob("lib/*/*/vllm/vllm-rs")
    variables = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": str(binary)}
    with RealEngine(VERSION, root, env=variables) as engine:
        result = run_cli("verify", "--url", engine.url, expect=1)
    assert re.search(r"front-end +failed +the server runs vLLM's Rust front end", result.stdout)
    assert "Unset VLLM_USE_RUST_FRONTEND" in result.stderr
