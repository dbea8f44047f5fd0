"""Tests that `verify` passes only what it checked. The built-in checks are in tests/patches."""

import importlib.util
import os
import py_compile
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kpatch.discovery.catalog import Catalog
from tests.kpatch.helpers import ADDED_PATH, make_diff, run_cli, run_cli_json, write_patches
from tests.support import replace_file


@pytest.fixture
def root(minimal_install):
    """An install with an empty `__init__.py`, which any interpreter can import quickly."""
    replace_file(minimal_install / "vllm/__init__.py", "")
    return minimal_install


def apply_patch_with_checks(root, directory, module="ADDED = 1\n", check="return 'fine'"):
    declaration = """
        from pathlib import Path
        from kpatch import Check
        SCRIPT = Path(__file__).parent / "_check.py"
        MINE = Check("mine", SCRIPT, lambda host: {"root": str(host.root)})
        CHECKS = (MINE, Check("last", SCRIPT))
        def edit(tree):
            tree.add("data.txt", "x")
    """
    files = {"added.patch": make_diff(ADDED_PATH, "", module), "checked.py": declaration}
    options = ["--path", root, "--python", sys.executable, *write_patches(directory, files)]
    script = f"import os, unittest\ndef check(root=None):\n    if root:\n        {check}\n"
    replace_file(directory / "_check.py", script)
    run_cli("apply", *options)
    return options


def get_check_statuses(result):
    return {check["name"]: check["status"] for check in result["checks"] if check["needed"]}


def test_reports_every_check(root, tmp_path):
    options = apply_patch_with_checks(root, tmp_path / "p")
    result = run_cli_json("verify", *options)
    assert get_check_statuses(result) == dict.fromkeys(
        ["patches", "imports", "mine", "last"], "passed"
    )
    assert len(result["checks"]) == 4
    run_cli("verify", *options, "--fingerprint", result["fingerprint"])
    assert (
        get_check_statuses(run_cli_json("verify", *options, "--fingerprint", "", expect=1))[
            "fingerprint"
        ]
        == "failed"
    )
    run_cli("revert", *options)
    assert get_check_statuses(run_cli_json("verify", *options, expect=1)) == {
        "patches": "failed",
        **dict.fromkeys(["imports", "mine", "last"], "not run"),
    }


@pytest.mark.parametrize(
    ("check", "first_status", "last_status", "detail"),
    [
        ("assert 1 == 2, 'wrong bytes'", "failed", "passed", "wrong bytes"),
        ("return False", "failed", "passed", "returned False"),
        ("raise SystemExit(0)", "failed", "passed", "SystemExit"),
        ("raise unittest.SkipTest('no GPU')", "not run", "passed", "no GPU"),
        ("os._exit(0)", "failed", "not run", "exited with code 0"),
        ("os.kill(os.getpid(), 9)", "failed", "not run", "signal 9"),
    ],
)
def test_check_passes_only_by_returning(
    root, tmp_path, monkeypatch, check, first_status, last_status, detail
):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    junit = tmp_path / "reports/verify.xml"
    result = run_cli_json(
        "verify",
        *apply_patch_with_checks(root, tmp_path / "p", check=check),
        "--junit",
        junit,
        expect=1,
    )
    assert (get_check_statuses(result)["mine"], get_check_statuses(result)["last"]) == (
        first_status,
        last_status,
    )
    suite = ElementTree.parse(junit).find("testsuite")
    assert detail in suite.find("testcase[@name='mine']/failure").text
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))


def test_reports_checks_of_skipped_built_in_patch(root, tmp_path):
    options = apply_patch_with_checks(root, tmp_path / "p")[:6]
    checks = run_cli_json(
        "verify", *options, *(f"--skip={patch_id}" for patch_id in Catalog().sources)
    )["checks"]
    others = {(check["status"], check["detail"][-12:]) for check in checks if not check["needed"]}
    assert others == {("not run", "not selected")}


def test_fails_when_library_shadows_module(root, tmp_path):
    options = apply_patch_with_checks(root, tmp_path / "p")
    library = importlib.util.find_spec("libcst.native")  # Any real extension module works.
    name = Path(library.origin).name
    files = {"shadowed.patch": make_diff(f"{name.partition('.')[0]}.py", "", "X = 1\n")}
    options += write_patches(tmp_path / "p", files)
    shutil.copy(library.origin, root / "vllm" / name)
    assert "is compiled already" in run_cli("apply", *options).stderr
    assert "not from its patched source" in run_cli("verify", *options, expect=1).stdout


@pytest.mark.parametrize("module", ["import gone\n", "import os\nos._exit(0)\n"])
def test_fails_when_import_fails(root, tmp_path, module):
    result = run_cli_json(
        "verify", *apply_patch_with_checks(root, tmp_path / "p", module=module), expect=1
    )
    assert (get_check_statuses(result)["imports"], get_check_statuses(result)["mine"]) == (
        "failed",
        "not run",
    )


def test_suggests_python_only_if_not_passed(root, tmp_path):
    options = apply_patch_with_checks(root, tmp_path / "p", module="import no_such_module\n")
    assert "pass --python" not in run_cli("verify", *options, expect=1).stderr
    options = [option for option in options if option not in ("--python", sys.executable)]
    assert "pass --python" in run_cli("verify", *options, expect=1).stderr


def test_fails_on_stale_bytecode(root, tmp_path):
    options = apply_patch_with_checks(root, tmp_path / "p")
    replace_file(tmp_path / "old.py", "ADDED = 0\n")
    cached = (
        root / "vllm" / ADDED_PATH
    ).parent / f"__pycache__/tweak.{sys.implementation.cache_tag}.pyc"
    py_compile.compile(
        tmp_path / "old.py", cached, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    assert "stale bytecode" in run_cli("verify", *options, expect=1).stdout


def test_ignores_vllm_in_working_directory(root, tmp_path, monkeypatch):
    options = apply_patch_with_checks(root, tmp_path / "p")
    write_patches(tmp_path / "checkout/vllm", {"__init__.py": "raise ImportError"})
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["", "."]))
    assert run_cli_json("verify", *options)["ok"]
