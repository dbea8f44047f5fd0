"""Tests of all built-in patches together, on every release and on modified releases."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from kpatch.environment.wheels import fetch_release
from tests.kpatch.helpers import (
    assert_record_matches_files,
    get_patch_states,
    run_cli,
    run_cli_json,
    snapshot_directory,
)
from tests.release_table import LISTED_RELEASES, get_documented_states
from tests.support import ENVIRONMENTS, RELEASES, copy_release, get_vllm_python, replace_file


def get_target_options(root, release):
    return ["--path", root, "--python", get_vllm_python(release), "--arch", "host"]


@pytest.mark.parametrize("release", LISTED_RELEASES)
def test_apply_and_revert_match_docs(tmp_path, release):
    root = copy_release(release, tmp_path / "site")
    patches = run_cli_json("apply", *get_target_options(root, release))["patches"]
    actual_states = {
        patch["id"]: patch["status"].replace("applied", "pending") for patch in patches
    }
    assert actual_states == get_documented_states(release)
    assert not [patch["reason"] for patch in patches if "skipped performance" in patch["reason"]]
    run_cli("revert", "--path", root)
    diff_command = ["diff", "-rq", "-x", "__pycache__", root, fetch_release(release)]
    assert subprocess.run(diff_command).returncode == 0
    shutil.rmtree(root)


@pytest.mark.long
def test_oldest_release_verifies(tmp_path):
    options = get_target_options(copy_release(RELEASES[0], tmp_path), RELEASES[0])
    run_cli("apply", *options)
    checks = run_cli_json("verify", *options)["checks"]
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["aiter-causal"]


def list_edited_files(root):
    patches = run_cli_json("status", "--path", root, "--arch", "host")["patches"]
    return sorted(
        {root / name for patch in patches for name in patch["files"] if "_kpatch" not in name}
    )


class EquivalentRewriter(ast.NodeTransformer):
    """Reverses keyword arguments and adds an optional parameter, without changing behavior."""

    def visit_Call(self, node):
        if all(keyword.arg for keyword in node.keywords):
            node.keywords.reverse()
        return self.generic_visit(node)

    def visit_FunctionDef(self, node):
        node.args.kwonlyargs.append(ast.arg("added_upstream"))
        node.args.kw_defaults.append(ast.Constant(None))
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef


@pytest.mark.parametrize("release", ENVIRONMENTS)
def test_equivalent_source_applies(tmp_path, release):
    """Reformat the files, add comments and a parameter, reorder keywords, and use CRLF."""
    root = copy_release(release, tmp_path)
    paths = list_edited_files(root)
    for path in paths:
        lines = ast.unparse(EquivalentRewriter().visit(ast.parse(path.read_text()))).splitlines()
        commented = [f"{line}  # new" if line.endswith(":") else line for line in lines]
        replace_file(path, "\r\n".join([*commented, ""]))
    patches = run_cli_json("apply", *get_target_options(root, release))["patches"]
    actual_states = {
        patch["id"]: patch["status"].replace("applied", "pending") for patch in patches
    }
    assert actual_states == get_documented_states(release)
    for path in paths:
        data = path.read_bytes()
        assert data.count(b"\n") == data.count(b"\r\n")


CHAT = "entrypoints/openai/chat_completion/serving.py"


@pytest.mark.parametrize("release", ["0.19.1", "0.36.0"])
@pytest.mark.parametrize(
    ("path", "old", "new", "construct"),
    [
        (CHAT, "class OpenAIServingChat(", "class ChatHandler(", "`OpenAIServingChat`"),
        (CHAT, "result_generator: Async", "outputs: Other", "`result_generator`"),
        (
            CHAT,
            "    async def chat_completion_full_generator(",
            "    def chat_completion_full_generator(): ...\n"
            "    async def chat_completion_full_generator(",
            "found 2",
        ),
        ("_custom_ops.py", "def concat_and_cache_mla(", "def write_mla(", "concat_and_cache_mla"),
    ],
)
def test_incompatible_source_is_drift(tmp_path, release, path, old, new, construct):
    root = copy_release(release, tmp_path)
    source = (root / "vllm" / path).read_text()
    assert old in source
    replace_file(root / "vllm" / path, source.replace(old, new))
    only = ["--only", "kimi-parsers" if path == CHAT else "cache-kernels"]
    stderr_text = run_cli("apply", *get_target_options(root, release), *only, expect=1).stderr
    assert f"vllm/{path}" in stderr_text.partition("drift: ")[2]
    assert construct in stderr_text
    assert not (root / "vllm/_kpatch").exists()


def run_as_read_only_user(*arguments):
    """Run kpatch as a user without write permission.

    Root switches to `nobody`. That user keeps the capability to read all files, because the
    interpreters may be in root's home directory.
    """
    command = [sys.executable, "-m", "kpatch", *map(str, arguments)]
    if os.geteuid() == 0:
        command[:0] = [
            *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
            *("--securebits=+no_setuid_fixup", "--inh-caps=+dac_read_search"),
            "--ambient-caps=+dac_read_search",
        ]
    environment = {**os.environ, "HOME": "/nonexistent", "USER": "nobody", "LC_ALL": "C"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.first
def test_patched_install_end_to_end(tmp_path):
    root = copy_release("0.19.1", tmp_path / "my site é")
    options = ["--path", root, "--python", get_vllm_python("0.19.1")]
    diff_bytes = run_cli("diff", *options, "--arch", "gfx942").stdout_bytes
    run_cli("verify", *options, "--arch", "gfx942", expect=1)
    applied = run_cli_json("apply", *options, "--arch", "gfx942")
    assert_record_matches_files(root)

    git_apply_root = copy_release("0.19.1", tmp_path / "twin")
    subprocess.run(["git", "apply"], input=diff_bytes, cwd=git_apply_root, check=True)
    sources = [
        {
            name: content
            for name, content in snapshot_directory(tree).items()
            if name.endswith(".py")
        }
        for tree in (root, git_apply_root)
    ]
    assert sources[0] == sources[1]

    patch_by_file = {
        name: patch["id"]
        for patch in applied["patches"]
        for name in patch["files"]
        if "_kpatch" not in name
    }
    for patch_id, name in {patch_id: name for name, patch_id in patch_by_file.items()}.items():
        patched_bytes = (root / name).read_bytes()
        replace_file(root / name, (fetch_release("0.19.1") / name).read_bytes())
        assert name in run_cli("verify", *options, "--only", patch_id, expect=1).stdout
        replace_file(root / name, patched_bytes)
    assert "pending" not in get_patch_states(*options).values()

    subprocess.run(["find", root, "-type", "d", "-exec", "chmod", "a-w", "{}", "+"], check=True)
    try:
        assert run_as_read_only_user("diff", *options).stdout == diff_bytes.decode()
        assert applied["fingerprint"] in run_as_read_only_user("status", *options).stdout
        assert "read-only" in run_as_read_only_user("revert", *options).stderr
        verify_process = run_as_read_only_user("verify", *options, "--json")
    finally:
        subprocess.run(["chmod", "-R", "u+w", root], check=True)
    assert verify_process.returncode == 0, verify_process.stdout
    checks = json.loads(verify_process.stdout)["checks"]
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["aiter-causal"]
