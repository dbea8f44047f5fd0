"""Tests for the checks of `verify --url` that decide a rollout, against a fake chat server."""

import itertools
import json
import threading
from xml.etree import ElementTree

import pytest

from kpatch.checks.http.baseline import compute_p_value
from kpatch.checks.http.concurrency import MAX_CONCURRENT_REQUESTS, map_concurrently
from kpatch.checks.http.drafts import check_drafts
from kpatch.checks.http.metrics import DraftCounts, Metrics
from tests.kpatch.fake_chat_server import answer_correctly, build_choice, run_chat_server
from tests.kpatch.helpers import run_cli

SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": SCHEMA}}]
CHOICES = {
    "valid": build_choice(("plan", {"days": 10}), "tool_calls"),
    "invalid": build_choice(("plan", {"days": "ten"}), "tool_calls"),
    "cut": build_choice(("plan", '{"da'), "length"),
    "text": build_choice("Hi"),
    "unfinished": build_choice("Hi", None),
    "error": "bad \x1b[2J\x00 </failure>&\nrequests  passed",
}


def generate_named_choice(prompt):
    return CHOICES.get(prompt) or answer_correctly(prompt)


def run_gate(server, *options):
    """Return the JSON report, with the checks by name. The fake server fails the API probes."""
    report = json.loads(run_cli("verify", "--url", server.url, "--json", *options, expect=1).stdout)
    return {**report, "checks": {check["name"]: check for check in report["checks"]}}


def check_answers(generate_choice, **server_options):
    with run_chat_server(generate_choice, **server_options) as server:
        check = run_gate(server)["checks"]["answers"]
    return check["status"], check["detail"]


def write_requests(path, prompts, **write_options):
    bodies = [
        {"model": "old", "messages": [{"role": "user", "content": prompt}], "tools": TOOLS}
        for prompt in prompts
    ]
    path.write_text("\n".join(map(json.dumps, bodies)) + "\n\n", **write_options)
    return path


def inject_fault(is_faulty):
    return lambda prompt: build_choice("!!!") if is_faulty(prompt) else answer_correctly(prompt)


@pytest.mark.parametrize("context_length", [256, 2048, 262_144])
def test_correct_answers_pass(context_length):
    status, detail = check_answers(answer_correctly, context_length=context_length)
    assert (status, detail.splitlines()[0]) == ("passed", "15 of 15 answers are correct")


def test_two_wrong_answers_pass():
    counter = itertools.count()
    status, detail = check_answers(inject_fault(lambda text: "+" in text and next(counter) < 2))
    assert (status, detail.count('got "!!!"')) == ("passed", 2)


@pytest.mark.parametrize(
    ("is_faulty", "cause"),
    [
        (lambda _: True, "nonsense"),
        (lambda prompt: len(prompt) > 16_000, "when the context is long"),
        (lambda prompt: "tool" in prompt, "in tool choice"),
        (lambda prompt: "unchanged" in prompt, "in copying"),
    ],
)
def test_fault_is_named(is_faulty, cause):
    status, detail = check_answers(inject_fault(is_faulty))
    assert status == "failed"
    assert cause in detail.splitlines()[0]


def test_prefix_cache_fault_is_named():
    prefixes = set()

    def is_cached(prompt):
        is_hit = len(prompt) > 1000 and prompt[:1000] in prefixes
        prefixes.add(prompt[:1000])
        return is_hit

    status, detail = check_answers(inject_fault(is_cached))
    assert status == "failed"
    assert "from the prefix cache" in detail.splitlines()[0]


def test_batch_fault_is_named():
    barrier, counter = threading.Barrier(6), itertools.count()

    def is_in_batch(prompt):
        is_short_question = any(word in prompt for word in ("+", "unchanged", "tool that fits"))
        return is_short_question and next(counter) >= 3 and barrier.wait(30) >= 0

    status, detail = check_answers(inject_fault(is_in_batch))
    assert status == "failed"
    assert "run concurrently" in detail.splitlines()[0]


def test_repeating_the_prompt_is_wrong():
    status, detail = check_answers(lambda prompt: build_choice(prompt * 9))
    assert status == "failed"
    assert "0 of 15" in detail


@pytest.mark.parametrize(("context_length", "status"), [(1024, "not run"), (32_768, "failed")])
@pytest.mark.parametrize(("content", "reasoning"), [("Hm.", "Hm."), ("", ""), ("<think>Hm.", "")])
def test_endless_reasoning_does_not_pass(context_length, status, content, reasoning):
    choice = build_choice(content, "length", reasoning)
    with run_chat_server(lambda _: choice, context_length=context_length) as server:
        check = run_gate(server)["checks"]["answers"]
    assert (check["status"], check["needed"]) == (status, True)


@pytest.mark.parametrize(
    ("before", "after", "min_acceptance", "status"),
    [
        ((0, 0), (1000, 17), None, "failed"),
        ((0, 0), (1000, 50), None, "passed"),
        ((0, 0), (20, 0), None, "not run"),
        ((0, 0), (0, 0), None, "not run"),
        ((0, 0), (0, 0), 0.3, "failed"),
        ((0, 0), (20, 5), 0.3, "failed"),
        ((0, 0), (1000, 17), 0, "passed"),
        ((9000, 5000), (10_000, 5000), None, "failed"),
        ((9000, 5000), (9020, 5000), None, "passed"),
        ((9000, 5000), (1000, 500), None, "passed"),  # the counters were reset
    ],
)
def test_draft_acceptance(before, after, min_acceptance, status):
    readings = [Metrics({}, DraftCounts(*counts)) for counts in (before, after)]
    result = check_drafts(*readings, min_acceptance)
    assert (result.status, result.is_ok) == (status, status != "failed")


@pytest.mark.parametrize(
    ("pattern", "status", "detail"),
    [
        ("b", "passed", "active: b"),
        ("b*", "passed", "active: b*"),
        ("d", "failed", "d is not active: pass --flag"),
        ("kimi-*", "failed", "kimi-c is not active: pass --flag"),
        ("kimi-aa", "failed", "kimi-aa is not applied in the server. Did you mean `kimi-a`?"),
    ],
)
def test_require(pattern, status, detail):
    with run_chat_server() as server:
        check = run_gate(server, "--require", pattern)["checks"]["require"]
    assert (check["status"], check["detail"]) == (status, detail)


def test_requests_are_summarized_in_any_encoding(tmp_path):
    plain = write_requests(tmp_path / "plain", CHOICES)
    saved = write_requests(tmp_path / "saved", CHOICES, encoding="utf-8-sig", newline="\r\n")
    with run_chat_server(generate_named_choice) as server:
        reports = [run_gate(server, "--requests", path) for path in (plain, saved)]
    assert {body["model"] for body in server.bodies} == {"kimi"}
    for report in reports:
        assert report["requests"].pop("median_first_token_seconds") > 0
    assert reports[0]["requests"] == reports[1]["requests"]
    lines = reports[0]["checks"]["requests"]["detail"].splitlines()
    assert lines[:4] == [
        "errors: 33.3% (2 of 6)",
        "cut replies: 25.0% (1 of 4)",
        "replies with calls: 50.0% (2 of 4)",
        "schema-valid calls: 50.0% (1 of 2)",
    ]
    assert "line 2: invalid call (wrong-type)" in lines
    assert "line 5: the stream ended without a finish reason" in lines


def test_error_text_is_escaped_in_reports(tmp_path):
    options = ["--requests", write_requests(tmp_path / "file", ["error"])]
    with run_chat_server(generate_named_choice) as server:
        result = run_cli(
            "verify", "--url", server.url, *options, "--junit", tmp_path / "junit", expect=1
        )
    escaped = r"line 1: HTTP 400: bad \x1b[2J\x00 </failure>& requests passed"
    failure = ElementTree.parse(tmp_path / "junit").find(".//testcase[@name='requests']/failure")
    assert failure.get("message") == "failed: every request failed"
    assert escaped in failure.text
    assert escaped in result.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\n{"messages": [', "line 2 is not JSON"),
        (b"\r\n\r\n[]", "line 3: expected a JSON object, got a list"),
        (b'{"prompt": "Hi"}', "line 1: `messages` must be a list"),
        (b'{"messages": [{}], "tools": ["a"]}', "line 1: `tools` must be a list of tools"),
        ("{}".encode("utf-16"), "line 1 is not UTF-8"),
        (b"\n", "contains no request"),
    ],
)
def test_invalid_requests_file_sends_nothing(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with run_chat_server() as server:
        result = run_cli("verify", "--url", server.url, "--requests", tmp_path / "file", expect=2)
    assert message in result.stderr
    assert not server.bodies


@pytest.mark.parametrize(
    ("prompt", "count", "verdict"),
    [
        ("invalid", 3, "no share is worse"),
        ("invalid", 12, "more invalid calls than"),
        ("error", 12, "more errors than"),
        ("text", 12, "more replies without calls than"),
        ("cut", 12, "more cut replies"),
    ],
)
def test_baseline_allows_only_sampling_error(tmp_path, prompt, count, verdict):
    old = write_requests(tmp_path / "old", ["valid"] * 29 + ["invalid"])
    new = write_requests(tmp_path / "new", ["valid"] * (30 - count) + [prompt] * count)
    with run_chat_server(generate_named_choice) as server:
        (tmp_path / "report").write_text(json.dumps(run_gate(server, "--requests", old)))
        report = run_gate(server, "--requests", new, "--baseline", tmp_path / "report")
    check = report["checks"]["baseline"]
    assert check["status"] == ("passed" if count == 3 else "failed")
    assert check["detail"].startswith(verdict)
    assert "schema-valid calls 96.7% (29 of 30) " in " ".join(check["detail"].split())
    assert check["detail"].endswith("measured with other requests")


@pytest.mark.parametrize("content", ["", "[]", '{"requests": null}', '{"requests": {"calls": 1}}'])
def test_rejects_invalid_baseline(tmp_path, content):
    (tmp_path / "report").write_text(content)
    options = ["--requests", write_requests(tmp_path / "file", ["text"])]
    with run_chat_server() as server:
        result = run_cli(
            "verify", "--url", server.url, *options, "--baseline", tmp_path / "report", expect=2
        )
    assert "is not a baseline" in result.stderr


def test_p_value_is_hypergeometric_tail():
    assert compute_p_value((1, 4), (3, 4)) == pytest.approx(17 / 70)
    assert compute_p_value((0, 0), (5, 5)) == pytest.approx(1)
    assert compute_p_value((500, 50_000), (500, 50_000)) == pytest.approx(0.5, abs=0.02)


def test_concurrency_is_bounded():
    started = []
    results = map_concurrently(started.append, range(100))
    for result_count, _ in enumerate(results):
        assert len(started) <= result_count + MAX_CONCURRENT_REQUESTS
    assert sorted(started) == list(range(100))
