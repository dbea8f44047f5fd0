"""Tests for locating vLLM in real install layouts."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.kpatch.helpers import (
    assert_record_matches_files,
    copy_minimal_release,
    run_cli,
    run_cli_json,
    snapshot_directory,
)
from tests.support import replace_file, run_kpatch


@pytest.fixture
def venv(tmp_path):
    directory = tmp_path / "my env é"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    return directory


def get_site_packages(venv):
    return Path(sysconfig.get_path("purelib", vars={"base": venv}))


def test_defaults_to_active_venv_without_importing_vllm(venv, sample_patch_options):
    site = copy_minimal_release(get_site_packages(venv))
    replace_file(site / "vllm/__init__.py", "raise SystemExit('imported')\n")
    c_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for command in ("status", "diff", "apply", "revert"):
        completed_process = run_kpatch(
            command, *sample_patch_options, env={"VIRTUAL_ENV": str(venv), **c_locale}
        )
        assert completed_process.returncode == 0, completed_process.stderr
    completed_process = run_kpatch(
        "status", "--json", *sample_patch_options, env={"VIRTUAL_ENV": str(venv)}
    )
    assert json.loads(completed_process.stdout)["vllm"] == {
        "version": "0.19.1",
        "path": str(site / "vllm"),
    }


FINDER = """
import importlib.machinery, sys
class Finder:
    find_spec = staticmethod(lambda name, *_: importlib.machinery.PathFinder.find_spec(name, [%r]))
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("style", ["path-file", "finder"])
def test_patches_editable_install(venv, minimal_install, sample_patch_options, style):
    site = get_site_packages(venv)
    shutil.move(minimal_install / "vllm-0.19.1.dist-info", site)
    replace_file(site / "vllm-0.19.1.dist-info/RECORD", "__editable__.vllm.pth,,\n")
    replace_file(site / "finder.py", FINDER % str(minimal_install))
    replace_file(
        site / "__editable__.vllm.pth",
        f"{minimal_install}\n" if style == "path-file" else "import finder\n",
    )
    installed, checkout = snapshot_directory(site), snapshot_directory(minimal_install)
    vllm_info = run_cli_json("apply", "--python", venv / "bin/python", *sample_patch_options)[
        "vllm"
    ]
    assert vllm_info == {"version": "0.19.1", "path": str(minimal_install / "vllm")}
    assert snapshot_directory(site) == installed
    run_cli("revert", "--python", venv)
    assert snapshot_directory(minimal_install) == checkout


def test_queries_interpreter_outside_venv(tmp_path, sample_patch_options, monkeypatch):
    packages = copy_minimal_release(tmp_path / "usr/local/lib/python3/dist-packages")
    monkeypatch.setenv("PYTHONPATH", str(packages))
    monkeypatch.chdir(copy_minimal_release(tmp_path / "a checkout"))
    vllm_info = run_cli_json(
        "apply", "--python", Path(sys.executable).resolve(), *sample_patch_options
    )["vllm"]
    assert vllm_info["path"] == str(packages / "vllm")
    assert_record_matches_files(packages)


@pytest.mark.parametrize(
    ("built", "installed", "expected", "is_untested"),
    [
        ("0.19.2rc1.dev42+g1234abc", "0.19.2rc1.dev42+g1234abc", "0.19.2rc1.dev42+g1234abc", False),
        ("0.36.0", "0.36.0+rocm720", "0.36.0+rocm720", False),
        ("0.99.0", None, "0.99.0", True),
        (None, "0.19.1", "0.19.1", False),
        (None, None, "unknown", False),
    ],
)
def test_detects_version(
    minimal_install, sample_patch_options, built, installed, expected, is_untested
):
    shutil.move(
        minimal_install / "vllm-0.19.1.dist-info",
        minimal_install / f"vllm-{installed}.dist-info" if installed else minimal_install / "x",
    )
    replace_file(
        minimal_install / "vllm/_version.py",
        f"__version__ = version = '{built}'\n" if built else "",
    )
    result = run_cli_json("apply", "--path", minimal_install / "vllm", *sample_patch_options)
    assert result["vllm"]["version"] == expected
    assert any("newer than" in warning for warning in result["warnings"]) == is_untested


def test_rejects_unusable_target(venv, tmp_path):
    for arguments, message in [
        (["--python", venv / "bin/python"], "No vLLM is installed"),
        (["--python", tmp_path / "gone"], "no Python interpreter"),
        (["--python", shutil.which("true")], "does not work as a Python"),
        (["--path", tmp_path], "holds no vLLM"),
        (["--path", tmp_path / "gone"], "is not a directory"),
    ]:
        for command in ("status", "diff", "apply", "verify", "revert"):
            assert message in run_cli(command, *arguments, expect=2).stderr
