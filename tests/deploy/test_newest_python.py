"""Test kpatch and vLLM in separate environments, on the default base image's Python version."""

import json

import pytest

from tests.deploy.helpers import (
    copy_checkout,
    get_default_release,
    get_required_patches,
    run_command,
)
from tests.deploy.newest_python import VERSION, prepare_python_environment
from tests.support import copy_release, run_uv

pytestmark = [pytest.mark.long, pytest.mark.first]


def test_apply_and_verify(tmp_path):
    python = prepare_python_environment()
    assert run_command(python, "--version").stdout.startswith(f"Python {VERSION}.")
    run_uv("venv", "--python", python, tmp_path / "kpatch")
    run_uv("pip", "install", "--python", tmp_path / "kpatch", copy_checkout(tmp_path / "checkout"))
    kpatch, root = (
        tmp_path / "kpatch/bin/kpatch",
        copy_release(get_default_release(), tmp_path / "site"),
    )
    options = ["--path", root, "--python", python, "--json"]

    applied = json.loads(run_command(kpatch, "apply", *options, "--arch", "gfx942").stdout)
    assert {
        patch["id"] for patch in applied["patches"] if patch["status"] == "applied"
    } >= get_required_patches()
    checks = json.loads(run_command(kpatch, "verify", *options).stdout)["checks"]
    (not_run,) = (check for check in checks if check["status"] != "passed")
    assert (not_run["name"], not_run["status"]) == ("aiter-causal", "not run")
    assert "needs AITER and an AMD GPU" in not_run["detail"]
    assert {check["name"] for check in checks} > {"imports", "cache-kernels", "kimi-replies"}
