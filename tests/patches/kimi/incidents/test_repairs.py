"""Test how a repair is reported: the counter, the log line and the incident file."""

import json
import os
import threading
from pathlib import Path

import pytest

from kpatch.patches.kimi.runtime.incidents import file_writer, reporter
from tests.harness.serving import APIS, build_request_body, expand_markers

SCRIPT = Path(__file__).with_name("in_server.py")
VALID_OUTPUT = 'Hm.</think>[S][C]functions.get_weather:0[A]{"city": "Oslo"}[/C][/S]'
MALFORMED_OUTPUT = 'Secret <\0/think>.</think>[S][C]get_weather[A]{"city": "Oslo"}[/C][/S]'


def observe_request(server, api, output, step=None, file=""):
    arguments = {
        "api": api,
        "body": build_request_body({}),
        "output": output,
        "step": step,
        "file": str(file),
    }
    return server.run_in_server(SCRIPT, "observe_request", **arguments)


@pytest.mark.parametrize("step", [None, 3])
@pytest.mark.parametrize("api", APIS)
def test_reports_only_repaired_responses(server, api, step, tmp_path):
    file = tmp_path / "incidents.jsonl"
    assert observe_request(server, api, VALID_OUTPUT, step, file)[1:] == [{}, []]
    assert not file.exists()

    request_id, increments, log_messages = observe_request(
        server, api, MALFORMED_OUTPUT, step, file
    )
    assert (increments, log_messages) == ({"id": 1}, [f'kpatch: repaired reply "{request_id}": id'])
    line = json.loads(file.read_text())
    assert file.stat().st_mode & 0o777 == 0o600
    assert (line["id"], line["api"], line["stream"]) == (request_id, api, bool(step))
    assert (line["output"], line["literal"]) == (
        expand_markers(MALFORMED_OUTPUT).replace("\0", ""),
        [len("Secret ")],
    )
    assert line["token_ids"] == server.call_worker(
        "encode_text", settings={}, text=expand_markers(MALFORMED_OUTPUT) + "<|im_end|>"
    )
    assert (line["finish_reason"], line["repairs"]) == ("stop", ["id"])
    assert "get_weather" in [tool["function"]["name"] for tool in line["tools"]]


def test_unwritable_file_does_not_fail_request(server, tmp_path):
    assert observe_request(server, "chat", MALFORMED_OUTPUT, file=tmp_path / "missing/file")[1] == {
        "id": 1
    }


def test_log_is_rate_limited(caplog, monkeypatch):
    log, now = reporter.RateLimitedLog("repaired reply"), [0]
    monkeypatch.setattr(reporter.time, "monotonic", lambda: now[0])
    for number in range(1000):
        log.log_response(f"{number}\nforged line", ["id"])
    now[0] = 61
    log.log_response("late", ["id"])
    assert len(caplog.messages) == reporter.MAX_LINES_PER_MINUTE + 1
    assert not any("\n" in message for message in caplog.messages)
    assert (
        f"{1000 - reporter.MAX_LINES_PER_MINUTE} before it were not logged" in caplog.messages[-1]
    )


def test_concurrent_writers_rotate_complete_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(file_writer, "MAX_FILE_BYTES", 1000)
    path = tmp_path / "file"
    path.touch(0o644)
    writers = [file_writer.IncidentFile(str(path)) for _ in range(3)]
    for number in range(200):
        writers[number % 3].enqueue_line(lambda number=number: {"number": number})
    for writer in writers:
        writer.wait_until_written()
    assert sorted(os.listdir(tmp_path)) == ["file", "file.1"]
    for file in tmp_path.iterdir():
        assert 0 < file.stat().st_size <= 1000
        assert file.stat().st_mode & 0o777 == 0o600
        assert all("number" in json.loads(line) for line in file.read_text().splitlines())


def test_full_queue_drops_lines_without_blocking(tmp_path, caplog):
    file, release = file_writer.IncidentFile(str(tmp_path / "file")), threading.Event()
    for _ in range(1000):
        file.enqueue_line(release.wait)
    release.set()
    file.wait_until_written()
    assert caplog.messages == [
        "kpatch: lines for KPATCH_INCIDENTS are being lost: the disk is too slow."
    ]
    assert len((tmp_path / "file").read_text().split()) < 300


def test_does_not_follow_symlink(tmp_path, caplog):
    (tmp_path / "other").write_text("original")
    (tmp_path / "file").symlink_to("other")
    file = file_writer.IncidentFile(str(tmp_path / "file"))
    file.enqueue_line(dict)
    file.wait_until_written()
    assert (tmp_path / "other").read_text() == "original"
    assert "being lost" in caplog.text


DRAFT_ARGUMENTS = {"speculative_config": {"method": "dflash", "attention_backend": "ROCM_AITER_FA"}}
RESPONSE_PATCHES = {"kimi-parsers", "kimi-strict-tools", "length-flush"}
PROMPT_PATCHES = {"kimi-requests", "kimi-history-ids", "kimi-tokenizer"}


@pytest.mark.parametrize(
    ("variables", "changes", "patches", "expected_text"),
    [
        ({}, {}, set(), ""),
        ({}, {"speculative_config": None}, {"aiter-causal"}, "--speculative-config"),
        ({}, {"speculative_config": {"method": "dflash"}}, {"aiter-causal"}, "ROCM_AITER_FA"),
        (
            {},
            {"tool_call_parser": None, "reasoning_parser": ""},
            RESPONSE_PATCHES,
            "--tool-call-parser",
        ),
        (
            {},
            {"tool_call_parser": "hermes", "reasoning_parser": ""},
            RESPONSE_PATCHES | PROMPT_PATCHES,
            "kimi_k2",
        ),
        ({}, {"enable_auto_tool_choice": False}, {"kimi-strict-tools"}, "--enable-auto-tool"),
        ({}, {"reasoning_parser": ""}, {"length-flush"}, "--reasoning-parser"),
        (
            {"VLLM_USE_RUST_FRONTEND": "1"},
            {},
            RESPONSE_PATCHES | PROMPT_PATCHES,
            "VLLM_USE_RUST_FRONTEND",
        ),
        ({"KPATCH_TOKENIZER": "0"}, {}, {"kimi-tokenizer"}, "KPATCH_TOKENIZER"),
    ],
)
def test_inactive_reason_names_flag(server, variables, changes, patches, expected_text):
    reasons = server.run_in_server(
        SCRIPT, "get_inactive_reasons", variables=variables, **{**DRAFT_ARGUMENTS, **changes}
    )
    assert set(reasons) == patches
    assert all(expected_text in reason for reason in reasons.values())
