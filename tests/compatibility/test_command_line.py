"""Every option, id, hook name and JSON key that the manual promises.

These lists may grow. Removing an entry breaks users' scripts, and needs an upgrade step in
CHANGELOG.md.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kpatch.cli.main import load_all_commands
from tests.support import REPOSITORY, copy_release, get_warm_python, replace_file, run_kpatch

CONFIG = "--patches --allow-partial --config --no-config --json"
SELECTION = f"{CONFIG} --only --skip --require --builtin --no-builtin --arch"
INSTALL = f"{SELECTION} --python --path"
OPTIONS = {
    "status": f"{INSTALL} --edits",
    "diff": f"{INSTALL} --prune --edits --stat --exit-code",
    "apply": f"{INSTALL} --prune --force",
    "verify": f"{INSTALL} --fingerprint --junit --url --model --timeout",
    "revert": f"{INSTALL} --force",
    "explain": CONFIG,
    "matrix": f"{SELECTION} --details --markdown",
    "replay": f"{INSTALL} --id --model",
    "add": f"{INSTALL} --name --base --timeout",
    "capture": f"{INSTALL} --base --run --package --exclude --message -m",
    "rebase": f"{SELECTION} --continue --drop --abort",
}
HOOK_NAMES = {
    "aiter-causal": "",
    "cache-kernels": "",
    "dflash-draft-backend": "",
    "dsa-device": "",
    "responses-token-limit": "",
    "kimi-history-ids": "settings history-ids",
    "kimi-parsers": """
        settings tool-parser reasoning-parser one-parser chat-entry responses-entry chat-no-spaces
        responses-no-spaces repeated-chunks chat-stream running-usage chat-whole responses-stream
        responses-whole responses-first-event responses-last-event responses-json
        messages-keep-alive messages-entry messages-whole one-call-field one-call grammar-gate
        no-guidance stops-after-reasoning earliest-stop text-in-place short-window python-front-end
    """,
    "kimi-requests": """
        settings chat-body responses-body messages-body tokenize-body whole-turns text-stays-text
        arguments-as-written k3-encoder earlier-turn
    """,
    "kimi-strict-tools": """
        tool-limits-chat tool-limits-responses tool-tag tool-tag-validation tool-grammar
        mask-without-backend tool-tag-in-responses strict-field strict-in-messages no-default-level
        no-level
    """,
    "kimi-tokenizer": """
        quick-prompts quick-replies remember-segments remember-chats remember-completions
    """,
    "length-flush": "flush-chat flush-responses",
    "server-info": "arguments report announce",
}
COMMON_KEYS = """
    vllm.version vllm.path packages patches.id patches.status patches.reason patches.files
    fingerprint interrupted stale edited warnings
"""
CHECK_KEYS = "ok checks.name checks.status checks.detail checks.needed"
DIFF = "--- a/vllm/limits.py\n+++ b/vllm/limits.py\n@@ -1 +1 @@\n-LIMIT = 1\n+LIMIT = 2\n"


def list_key_paths(value):
    """Return the dotted path of every key in a JSON value. List indices are omitted."""
    if isinstance(value, list):
        return {path for element in value for path in list_key_paths(element)}
    if isinstance(value, dict):
        return {*value, *(f"{key}.{path}" for key in value for path in list_key_paths(value[key]))}
    return set()


def assert_json_keys(arguments, expected_keys, exit_code=0):
    process = run_kpatch(*arguments, "--json")
    assert process.returncode == exit_code, process.stderr
    report = json.loads(process.stdout)
    assert set(expected_keys.split()) - list_key_paths(report) == set()
    return report


def create_install(directory, version, limit):
    (directory / "vllm").mkdir(parents=True)
    (directory / "vllm/__init__.py").write_text("")
    (directory / "vllm/limits.py").write_text(f"LIMIT = {limit}\n")
    dist_info = directory / f"vllm-{version}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    (dist_info / "RECORD").write_text("vllm/__init__.py,,\nvllm/limits.py,,\n")
    return directory


@pytest.fixture
def install(tmp_path):
    return create_install(tmp_path / "site", "1.0", limit=1)


@pytest.fixture
def patch_options(tmp_path):
    (tmp_path / "fixes").mkdir()
    (tmp_path / "fixes/limit.patch").write_text(DIFF)
    return ["--patches", tmp_path / "fixes", "--no-builtin"]


@pytest.mark.quick
@pytest.mark.parametrize("command", OPTIONS)
def test_options_exist(command):
    parameters = load_all_commands()[command].params
    actual = {flag for option in parameters for flag in (*option.opts, *option.secondary_opts)}
    assert set(OPTIONS[command].split()) - actual == set()


@pytest.mark.parametrize("patch_id", HOOK_NAMES)
def test_explain_keys_and_hook_names(patch_id):
    keys = "id why edits upstream remove_when requires path hooks"
    hooks = assert_json_keys(["explain", patch_id], keys)["hooks"]
    assert set(HOOK_NAMES[patch_id].split()) - {hook["name"] for hook in hooks} == set()
    hook_keys = "why remove_when speed_only backport shapes.place shapes.takes shapes.edits.kind"
    for hook in hooks:
        assert set(hook_keys.split()) - list_key_paths(hook) == set()


def test_install_command_keys(install, patch_options):
    options = ["--path", install, *patch_options]
    assert_json_keys(["status", *options], COMMON_KEYS)
    assert_json_keys(["diff", *options], f"{COMMON_KEYS} diff stat.path stat.added stat.removed")
    assert_json_keys(["apply", *options], f"{COMMON_KEYS} changed removed")
    assert_json_keys(["verify", *options], f"{COMMON_KEYS} {CHECK_KEYS}")
    replace_file(install / "vllm/limits.py", "LIMIT = 3\n")
    assert_json_keys(["status", "--edits", *options], "edits.path edits.kind", exit_code=1)
    assert_json_keys(
        ["capture", "higher", *options], f"{COMMON_KEYS} captured.id captured.path captured.stat"
    )
    assert_json_keys(["revert", "--path", install], "vllm fingerprint changed removed differing")


def test_matrix_keys(install, patch_options):
    keys = "releases.release releases.vllm.version releases.patches upstream_from"
    assert_json_keys(["matrix", install, *patch_options], keys)


def test_add_keys(install, tmp_path):
    (tmp_path / "limit.diff").write_text(DIFF)
    (tmp_path / "fixes").mkdir()
    options = ["--path", install, "--patches", tmp_path / "fixes", "--no-builtin"]
    keys = "vllm added.id added.path added.source added.status added.reason rebase"
    assert_json_keys(["add", tmp_path / "limit.diff", *options], keys)


def test_rebase_keys(install, patch_options, tmp_path):
    next_release = create_install(tmp_path / "next", "2.0", limit=5)
    keys = """
        from.release from.vllm.version to.release to.vllm.version in_progress warnings patches.id
        patches.path patches.status patches.reason patches.conflicts.path patches.conflicts.file
        patches.conflicts.problem patches.conflicts.upstream
    """
    assert_json_keys(["rebase", install, next_release, *patch_options], keys, exit_code=1)
    assert_json_keys(["rebase", "--abort", *patch_options], "restored kept")


def test_verify_url_keys():
    class ModelListHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "kimi"}]}')

    keys = f"url model fingerprint patches inactive draft_acceptance {CHECK_KEYS}"
    with HTTPServer(("127.0.0.1", 0), ModelListHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert_json_keys(["verify", "--url", url], keys, exit_code=1)
        server.shutdown()


@pytest.mark.long
def test_replay_keys(tmp_path):
    options = ["--path", copy_release("0.36.0", tmp_path), "--python", get_warm_python("0.36.0")]
    keys = "differing replies.line replies.id replies.repairs replies.differs"
    for side in ("stock", "patched"):
        for field in ("reasoning", "content", "tool_calls", "finish_reason"):
            keys += f" replies.{side}.{field}"
    assert_json_keys(["replay", REPOSITORY / "examples/replies.jsonl", *options], keys)
