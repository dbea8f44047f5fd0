"""Test the checks that `kpatch verify` runs for the Kimi patches, and direct parser calls."""

import json
from pathlib import Path

import pytest

from tests.harness.serving import expand_markers
from tests.kpatch.helpers import run_cli
from tests.patches.hooks.next_releases import move_modules_and_update_imports
from tests.support import copy_release, get_warm_python, run_kpatch


@pytest.mark.parametrize(
    ("script", "expected_text"),
    [
        ("parsers", "responses through vLLM's handlers"),
        ("history_ids", "rewritten"),
        ("length_flush", "becomes content"),
    ],
)
@pytest.mark.quick
def test_check_passes(server, script, expected_text):
    assert expected_text in server.call_worker("run_check", module=f"kimi.checks.{script}")


@pytest.mark.parametrize(
    ("patch", "fix", "expected_text"),
    [
        ("parsers", "chat deltas", "/v1/chat/completions (streamed"),
        ("parsers", "non-streaming chat", "/v1/chat/completions (non-streaming)"),
        ("parsers", "responses stream", ""),
        ("parsers", "non-streaming responses", ""),
        ("parsers", "non-streaming messages", "/v1/messages"),
        ("parsers", "messages stream", ""),
        ("parsers", "token ids", "<\\x00/think>"),
        ("parsers", "stop strings", "a stop string inside a call"),
        ("parsers", "stops after reasoning", "A Too."),
        ("parsers", "types", "utc"),
        ("length_flush", "flush", "'content': None"),
        ("length_flush", "opting out", "'content': 'First, add'"),
        ("length_flush", "server default", "'content': 'First, add'"),
        ("requests", "server default", "ignored the server's default"),
        ("history_ids", "history", ""),
    ],
)
def test_check_fails_with_fix_disabled(server, patch, fix, expected_text):
    error_message = server.run_in_server(
        Path(__file__).with_name("disable_hook.py"), "get_check_error", fix=fix, patch=patch
    )
    assert error_message
    assert expected_text in error_message


def test_verify_detects_patch_that_drops_calls(tmp_path):
    """Planning cannot detect this edit, because it is applied after the built-in patches."""
    (tmp_path / "rename.py").write_text("""
AFTER = "kimi-parsers"
def edit(tree):
    path = "entrypoints/openai/chat_completion/serving.py"
    tree.write(path, tree.read_bytes(path).replace(b"delta_message = kimi_", b"_ = kimi_"))
""")
    options = ["--path", copy_release("0.36.0", tmp_path / "site"), "--patches", tmp_path]
    options += ["--only=rename", "--only=kimi-parsers", "--python", get_warm_python("0.36.0")]
    run_cli("apply", *options)
    verify_process = run_kpatch("verify", "--json", *options)
    statuses = {
        check["name"]: check["status"] for check in json.loads(verify_process.stdout)["checks"]
    }
    assert (verify_process.returncode, statuses["imports"], statuses["kimi-replies"]) == (
        1,
        "passed",
        "failed",
    )


@pytest.mark.long
def test_verify_checks_k3_with_moved_renderer(tmp_path):
    root = copy_release("0.36.0", tmp_path)
    move_modules_and_update_imports(root, ["renderers.kimi_k3"])
    options = ["--path", root, "--only=kimi-parsers", "--python", get_warm_python("0.36.0")]
    run_cli("apply", *options)
    verify_process = run_kpatch("verify", *options)
    assert verify_process.returncode == 0, verify_process.stdout
    assert "K3 responses are also correct" in verify_process.stdout


def test_tool_parser_without_request(server):
    arguments = [expand_markers("Now.[S][C]clock:3[A][/C][/S]"), None]
    options = {"kind": "tool", "method": "extract_tool_calls", "arguments": arguments}
    result = server.call_worker("call_parser", settings={}, **options)
    assert result["content"] == "Now."
    assert [call["function"] for call in result["tool_calls"]] == [
        {"name": "clock", "arguments": "{}"}
    ]


def build_server_arguments(parser):
    return {"tool_call_parser": parser, "enable_auto_tool_choice": True}


@pytest.mark.parametrize("version", ["0.36.0"], indirect=True)
@pytest.mark.xdist_group("kimi-0.36.0")
@pytest.mark.parametrize(("parser", "frontend"), [("kimi_k2", "python"), ("hermes", "rust")])
def test_auto_selects_python_frontend_for_kimi(server, parser, frontend):
    actual, log_text = server.call_worker("choose_frontend", **build_server_arguments(parser))
    assert actual == frontend
    assert ("reason=kpatch: its Kimi patches" in log_text) == (frontend == "python")
