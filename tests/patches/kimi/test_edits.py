"""Tests of the Kimi patches' source edits: applicability, drift and installed files."""

import ast

import pytest

from kpatch.discovery.catalog import Catalog
from kpatch.testing import plan
from tests.support import copy_release, replace_file, run_kpatch

PATCHES = sorted(
    patch_id for patch_id, source in Catalog().sources.items() if source.path.parent.name == "kimi"
)
CHAT = "entrypoints/openai/chat_completion/serving.py"
RESPONSES = "entrypoints/openai/responses/serving.py"


@pytest.mark.parametrize("release", ["0.11.0", "0.15.1"])
@pytest.mark.parametrize("patch", PATCHES)
def test_old_release_is_inapplicable(patch, release):
    assert plan(patch, release).status == "inapplicable"


@pytest.mark.parametrize(
    ("patch", "path", "old", "new", "expected_name"),
    [
        ("kimi-parsers", CHAT, "class OpenAIServingChat(", "class Chat(", "OpenAIServingChat"),
        ("kimi-parsers", CHAT, "finish_reason_sent[i] = True", "break", "finish_reason_sent"),
        ("kimi-parsers", RESPONSES, "context: ConversationContext", "state: State", "context"),
        ("kimi-history-ids", "renderers/base.py", "def render_chat_async", "def f", "render_chat"),
    ],
)
def test_unknown_code_is_drift(tmp_path, patch, path, old, new, expected_name):
    source = copy_release("0.36.0", tmp_path) / "vllm" / path
    replace_file(source, source.read_text().replace(old, new))
    result = plan(patch, tmp_path)
    assert result.status == "drift"
    assert path in result.reason
    assert expected_name in result.reason


@pytest.mark.parametrize("release", ["0.19.1", "0.36.0"])
def test_added_lines_fit_vllm_line_length(release):
    files = plan("kimi-parsers", release).diff.split("\n+++ ")[1:]
    edits = [lines for lines in map(str.splitlines, files) if "_kpatch/" not in lines[0]]
    assert max(len(line) - 1 for lines in edits for line in lines if line[:1] == "+") <= 88


def test_edits_ignore_formatting(tmp_path):
    original_plan = plan("kimi-parsers", "0.19.1")
    edited_paths = [path for path in original_plan.files if not path.startswith("_kpatch/")]
    root = copy_release("0.19.1", tmp_path)
    for path in edited_paths:
        source = root / "vllm" / path
        replace_file(source, ast.unparse(ast.parse(source.read_text())))
    reformatted_plan = plan("kimi-parsers", tmp_path)
    for path in edited_paths:
        assert ast.dump(ast.parse(reformatted_plan.text(path))) == ast.dump(
            ast.parse(original_plan.text(path))
        )


@pytest.mark.parametrize("patch", PATCHES)
def test_installs_only_imported_runtime_modules(patch):
    result = plan(patch, "0.18.0")
    installed = {path for path in result.files if path.startswith("_kpatch/kimi/")}
    for path in (path for path in installed if path.endswith(".py")):
        for node in ast.walk(ast.parse(result.text(path))):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                module = "/".join([*path.split("/")[: -node.level], *node.module.split(".")])
                assert {f"{module}.py", f"{module}/__init__.py"} & set(result.files)
    assert ("_kpatch/kimi/runtime/grammar/tools/tag.py" in installed) == (
        patch == "kimi-strict-tools"
    )
    assert ("_kpatch/kimi/runtime/prompt/history_ids.py" in installed) == (
        patch in ("kimi-history-ids", "kimi-requests")  # the history cache imports it
    )


@pytest.mark.parametrize("value", ["0", "1"])
def test_warns_about_rust_frontend(tmp_path, value):
    root = copy_release("0.22.1", tmp_path)
    process = run_kpatch(
        "status", "--path", root, "--only=kimi-parsers", env={"VLLM_USE_RUST_FRONTEND": value}
    )
    assert ("Rust server" in process.stderr) == (value == "1")
