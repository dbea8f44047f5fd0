"""Tests that check declarations against vLLM's source, and that run-time code follows them."""

import ast
import json

import pytest

from kpatch.testing import plan
from tests.patches.harness import assert_drift, make_replacer, plan_modified_release
from tests.patches.hooks.test_mutants import PATCHES_WITH_HOOKS

pytestmark = pytest.mark.quick
RESPONSES_DIRECTORY = "entrypoints/openai/responses"
RESPONSES = f"{RESPONSES_DIRECTORY}/serving.py"


@pytest.mark.parametrize(
    ("version", "path", "old", "new", "expected_texts"),
    [
        (
            "0.36.0",
            RESPONSES,
            "self.msg_store",
            "self.msgs_store",
            ["`self.msg_store`", "`msgs_store`"],
        ),
        ("0.36.0", "parser/metrics.py", "is_streaming", "live", ["the parameter `is_streaming`"]),
        (
            "0.36.0",
            f"{RESPONSES_DIRECTORY}/utils.py",
            "    reasoning: str | None,\n    content: str | None,\n",
            "    content: str | None,\n    reasoning: str | None,\n",
            ["`reasoning` as parameter 1"],
        ),
        ("0.36.0", "outputs.py", "class CompletionOutput", "class Choice", ["`CompletionOutput`"]),
    ],
)
def test_drift_reports_missing_name(tmp_path, version, path, old, new, expected_texts):
    result = plan_modified_release("kimi-parsers", version, path, tmp_path, make_replacer(old, new))
    assert_drift(result, path, *expected_texts)


def test_syntax_error_is_drift(tmp_path):
    result = plan_modified_release(
        "kimi-parsers", "0.19.1", "outputs.py", tmp_path, make_replacer("class", "c l")
    )
    assert result.status == "drift"
    assert "vllm/outputs.py does not parse" in result.reason


@pytest.mark.parametrize(
    ("version", "expected_target"),
    [
        ("0.24.0", None),
        ("0.36.0", "entrypoints.openai.responses.utils:build_response_output_items"),
    ],
)
def test_saves_resolved_declarations(version, expected_target):
    surface_json = plan("kimi-parsers", version).text("_kpatch/kimi/runtime/surface/apis.json")
    assert json.loads(surface_json)["build_items"] == expected_target


def test_missing_conditional_declaration_is_drift(tmp_path):
    path = f"{RESPONSES_DIRECTORY}/utils.py"
    rename_function = make_replacer("def build_response_output_items", "def other")
    result = plan_modified_release("kimi-parsers", "0.36.0", path, tmp_path, rename_function)
    assert_drift(result, path, "build_response_output_items")


@pytest.mark.parametrize(
    ("version", "expected_target"), [("0.31.0", "v1.request:Request"), ("0.32.0", None)]
)
def test_skips_former_declaration_in_new_release(version, expected_target):
    surface_json = plan("kimi-parsers", version).text("_kpatch/kimi/runtime/surface/grammar.json")
    assert json.loads(surface_json)["RequestWithTokenLimit"] == expected_target


@pytest.mark.parametrize("patch", PATCHES_WITH_HOOKS)
def test_runtime_code_does_not_probe_attributes(patch):
    result = plan(patch, "0.19.1", arch=["host"])
    probes = [
        f"{path}:{node.lineno}"
        for path in result.files
        if path.startswith("_kpatch/") and path.endswith(".py")
        for node in ast.walk(ast.parse(result.text(path)))
        if isinstance(node, ast.Call)
        and (ast.unparse(node.func), len(node.args)) in (("hasattr", 2), ("getattr", 3))
    ]
    assert result.files
    assert not probes
