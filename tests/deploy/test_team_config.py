"""Test the image's build steps with a custom kpatch.toml."""

import json
import sys

import pytest

from kpatch.cli.shared.config import load_config
from tests.deploy.helpers import get_default_release, get_required_patches, run_command
from tests.kpatch.helpers import run_cli, run_cli_json
from tests.support import REPOSITORY, copy_release, fetch_release, get_warm_python


def run_fingerprint_step(tmp_path, config):
    (tmp_path / "kpatch.toml").write_text(config)
    options = ["--path", fetch_release(get_default_release()), "--config", tmp_path / "kpatch.toml"]
    status = run_cli_json("status", *options)
    (tmp_path / "status.json").write_text(json.dumps(status))
    script = REPOSITORY / "deploy/fingerprint.py"
    return status, run_command(sys.executable, script, tmp_path / "status.json", check=False)


@pytest.mark.parametrize(
    "config",
    [
        'skip = ["kimi-parsers", "cache-kernels"]',
        'skip = ["kimi-*", "cache-kernels", "aiter-causal"]',
        'only = ["server-info"]',
    ],
)
def test_skipped_patches_do_not_fail_build(tmp_path, config):
    status, process = run_fingerprint_step(tmp_path, config)
    pending = {patch["id"] for patch in status["patches"] if patch["status"] == "pending"}
    assert pending & get_required_patches()
    assert not pending & {"kimi-parsers", "length-flush"}
    assert (process.returncode, process.stdout) == (0, f"{status['fingerprint']}\n")


def test_inapplicable_required_patch_fails_build(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx803")
    _, process = run_fingerprint_step(tmp_path, 'only = ["cache-*", "server-info"]')
    assert (process.returncode, process.stdout) == (1, "")
    assert "cache-kernels cannot be applied to this base image: no kernels" in process.stderr


@pytest.mark.long
def test_verify_passes_without_parsers(tmp_path):
    root = copy_release(get_default_release(), tmp_path)
    options = ["--path", root, "--python", get_warm_python(get_default_release())]
    options += ["--skip", "kimi-parsers", "--skip", "cache-kernels"]
    run_cli("apply", *options)
    checks = {
        check["name"]: check["status"] for check in run_cli_json("verify", *options)["checks"]
    }
    assert (checks["kimi-requests"], checks["kimi-replies"]) == ("passed", "not run")


@pytest.mark.parametrize(
    ("config", "expected_directories"),
    [
        (None, ["vllm-patches"]),
        ('\ufeffskip = ["length-flush"]  # patches = []', ["vllm-patches"]),
        ("[tool.kpatch]\r\nonly = []\r\n", ["vllm-patches"]),
        ('patches = ["vllm-patches/ours"]', ["vllm-patches/ours"]),
        ('"patches"=[]', []),
    ],
)
def test_config_defaults_to_patch_directory(tmp_path, config, expected_directories):
    (tmp_path / "vllm-patches").mkdir()
    if config is not None:
        (tmp_path / "kpatch.toml").write_bytes(config.encode())
    run_command(sys.executable, REPOSITORY / "deploy/complete_config.py", tmp_path)
    assert load_config(tmp_path / "kpatch.toml").patches == tuple(
        tmp_path / name for name in expected_directories
    )
