"""Tests that the fingerprint that a server computes equals the one that `status` reports."""

import json
import subprocess
import sys

import pytest

from tests.kpatch.helpers import (
    EDITED_PATH,
    make_mixed_diff,
    read_stock_file,
    run_cli_json,
    write_patches,
)
from tests.support import copy_release, get_warm_python, replace_file

# Skip vLLM's `__init__.py`, which needs its dependencies and is irrelevant here.
READ_IDENTITY_SCRIPT = """
import importlib.util, json, sys
sys.modules["vllm"] = importlib.util.module_from_spec(importlib.util.find_spec("vllm"))
from vllm._kpatch.server_info.record_reader import read_identity
print(json.dumps(read_identity()))
"""
OTHER_PACKAGE_DIFF = (
    "--- a/aiter/__init__.py\n+++ b/aiter/__init__.py\n@@ -1 +1 @@\n-A = 1\n+A = 2\n"
)


@pytest.mark.parametrize(
    "other_patches", [{}, {"other.patch": OTHER_PACKAGE_DIFF}], ids=["vllm", "with-aiter"]
)
@pytest.mark.parametrize(
    "manual_edit", [None, "# edited\n", ""], ids=["intact", "edited", "undone"]
)
def test_server_fingerprint_matches_status(tmp_path, other_patches, manual_edit):
    root = copy_release("0.19.1", tmp_path / "site")
    (root / "aiter").mkdir()
    (root / "aiter/__init__.py").write_text("A = 1\n")
    patches = write_patches(tmp_path / "fixes", {"tweak.patch": make_mixed_diff(), **other_patches})
    options = ["--path", root, "--only", "server-info", *patches]
    run_cli_json("apply", *options)
    if manual_edit is not None:
        replace_file(root / "vllm" / EDITED_PATH, read_stock_file(EDITED_PATH) + manual_edit)
    status = run_cli_json("status", *options, expect=None)
    process = subprocess.run(
        [sys.executable, "-c", READ_IDENTITY_SCRIPT], cwd=root, check=True, capture_output=True
    )
    applied = [patch["id"] for patch in status["patches"] if patch["status"] == "applied"]
    assert json.loads(process.stdout) == [status["fingerprint"], applied]
    assert ("tweak" in applied) == (manual_edit is None)


@pytest.mark.long
def test_verify_fails_without_metric(tmp_path):
    disable_metric_patch = """
        AFTER = "server-info"
        def edit(tree):
            module = tree.module("entrypoints/serve/instrumentator/metrics.py")
            module.expression("kpatch_server_info.register_metric").replace("(lambda same: same)")
    """
    options = ["--path", copy_release("0.15.1", tmp_path / "site"), "--only", "server-info"]
    options += ["--python", get_warm_python("0.15.1")]
    run_cli_json("apply", *options)
    assert run_cli_json("verify", *options)["ok"]
    options += write_patches(tmp_path / "fixes", {"silence.py": disable_metric_patch})
    run_cli_json("apply", *options)
    checks = run_cli_json("verify", *options, expect=1)["checks"]
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["server-info"]
