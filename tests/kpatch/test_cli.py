"""Tests for the output, the exit codes and invalid input of the commands."""

import os
import pty
import subprocess
import sys

import pytest

from kpatch import __version__
from kpatch.cli.main import load_all_commands
from tests.kpatch.helpers import (
    ADDED_PATH,
    EDITED_PATH,
    copy_minimal_release,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file, run_kpatch

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_git_apply_of_diff_matches_apply(minimal_install, sample_patch_options, tmp_path, newline):
    edge_case_patch = """
        def edit(tree):
            tree.add("empty.py", "")
            tree.add("a b/é.txt", "no last newline")
            tree.add_built("lib.so", lambda host: b"built", recipe="1", summary="a library")
    """
    options = [
        *sample_patch_options,
        *write_patches(tmp_path / "patches", {"odd.py": edge_case_patch}),
    ]
    git_install = copy_minimal_release(tmp_path / "twin")
    for tree in (minimal_install, git_install):
        replace_file(
            tree / "vllm" / EDITED_PATH, read_stock_file(EDITED_PATH).replace("\n", newline)
        )
    before = snapshot_directory(minimal_install)
    diff = run_cli(
        "diff", "--path", minimal_install, *options, "--exit-code", expect=1
    ).stdout_bytes
    assert snapshot_directory(minimal_install) == before
    assert diff.startswith(b"# vllm/lib.so: a library\n")
    subprocess.run(["git", "apply"], input=diff, cwd=git_install, check=True)
    run_cli("apply", "--path", minimal_install, *options)
    written = {
        path: state
        for path, state in snapshot_directory(minimal_install / "vllm").items()
        if not path.startswith("_kpatch")
    }
    del written["lib.so"]
    assert written == snapshot_directory(git_install / "vllm")
    assert run_cli("diff", "--path", minimal_install, *options, "--exit-code").stdout_bytes == diff


def test_builds_only_on_apply_with_new_recipe(minimal_install, tmp_path):
    def build_options(recipe):
        code = f"""
            def build(host):
                host.progress("building")
                return bytes([10 // {recipe}])
            def edit(tree):
                tree.add_built("lib.so", build, recipe="{recipe}", summary="a library")
        """
        return ["--path", minimal_install, *write_patches(tmp_path / "patches", {"built.py": code})]

    assert "ZeroDivisionError" in run_cli("apply", *build_options(0), expect=2).stderr
    assert not (minimal_install / "vllm/_kpatch").exists()
    runs = [("status", 1), ("diff", 1), ("apply", 1), ("apply", 1), ("apply", 2)]
    built = [
        "building" in run_cli(command, *build_options(recipe)).stderr for command, recipe in runs
    ]
    assert built == [False, False, True, False, True]
    assert (minimal_install / "vllm/lib.so").read_bytes() == b"\x05"


def test_diff_stat_counts_lines(minimal_install, sample_patch_options):
    lines = run_cli(
        "diff", "--stat", "--path", minimal_install, *sample_patch_options
    ).stdout.splitlines()
    assert lines[0].split() == [f"vllm/{EDITED_PATH}", "|", "+1", "-0"]
    assert lines[-1].startswith("5 files changed")


@pytest.mark.parametrize("command", ["status", "diff", "apply", "revert", "verify"])
def test_json_output_has_documented_keys(minimal_install, sample_patch_options, command):
    result = run_cli_json(
        command, "--path", minimal_install, *sample_patch_options, expect=int(command == "verify")
    )
    assert result["vllm"] == {"version": "0.19.1", "path": str(minimal_install / "vllm")}
    (patch,) = [patch for patch in result["patches"] if patch["id"] == "tweak"]
    assert set(patch) == {"id", "status", "reason", "files"}
    assert patch["status"] == ("applied" if command == "apply" else "pending")
    assert f"vllm/{ADDED_PATH}" in patch["files"]


@pytest.mark.parametrize("command", ["status", "diff"])
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colors_only_on_terminal(minimal_install, sample_patch_options, command, no_color):
    arguments = [command, "--path", minimal_install, *sample_patch_options]
    assert "\x1b" not in run_cli(*arguments).output
    controller, terminal = pty.openpty()
    environment = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm", "KPATCH_PAGER": ""}
    subprocess.run([sys.executable, "-m", "kpatch", *arguments], stdout=terminal, env=environment)
    assert (b"\x1b[" in os.read(controller, 4096)) == (not no_color)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--only", "kimi-parser"], 2, "Did you mean `kimi-parsers`?"),
        (["--skip", "zzz"], 2, "Choose from: "),
        (["--only", "length-flush", "--skip", "length-flush"], 2, "both"),
        (["--arch", "mi300"], 2, "not an architecture"),
        (["--only", "dflash-draft-backend"], 1, "required, but inapplicable"),
        (["--only", "dsa-device", "--require", "dflash-draft-backend"], 1, "required"),
    ],
)
def test_invalid_selection_writes_nothing(full_install, arguments, code, message):
    assert message in run_cli("apply", "--path", full_install, *arguments, expect=code).stderr
    assert not (full_install / "vllm/_kpatch").exists()


def test_fails_when_no_patch_applies(minimal_install, tmp_path):
    write_patches(tmp_path / "p", {"a.py": "def edit(tree):\n    tree.package('absent')\n"})
    options = ["--path", minimal_install, "--no-builtin", "--patches", tmp_path / "p"]
    assert "No selected patch applies" in run_cli("apply", *options, expect=1).stderr
    assert "no selected patch is applied" in run_cli("verify", *options, expect=1).stdout


@pytest.mark.parametrize("invalid_suffix", [b"def broken(:\n", b"\xff\xfe = 1\n", b"\0\0"])
def test_rejects_unparsable_source(full_install, invalid_suffix):
    path = full_install / "vllm/v1/attention/backends/rocm_aiter_fa.py"
    replace_file(path, path.read_bytes() + invalid_suffix)
    stderr_text = run_cli(
        "apply", "--path", full_install, "--only", "aiter-causal", expect=1
    ).stderr
    assert any(
        f"rocm_aiter_fa.py{message}" in stderr_text
        for message in (" does not parse", ", found other")
    )
    assert not (full_install / "vllm/_kpatch").exists()


def test_patched_install_does_not_import_libcst(full_install):
    options = ["--path", full_install, "--only", "aiter-causal"]
    run_cli("apply", *options)
    for command in ("status", "apply"):
        imported = run_kpatch(command, *options, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "click" in imported
        assert "libcst" not in imported


def test_version_help_and_completion():
    assert run_kpatch("--version").stdout == f"kpatch {__version__}\n"
    for command in load_all_commands():
        assert f"Examples:\n    kpatch {command}" in run_cli(command, "--help").stdout
    completion_variables = {"COMP_WORDS": "kpatch apply --only aiter-caus", "COMP_CWORD": "3"}
    completed = run_kpatch(env={"_KPATCH_COMPLETE": "bash_complete", **completion_variables})
    assert completed.stdout == "plain,aiter-causal\n"
