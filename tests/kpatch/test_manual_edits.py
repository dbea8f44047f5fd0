"""Tests that `status --edits` and `diff` show manual edits."""

import subprocess

import pytest

from tests.kpatch.helpers import (
    EDITED_PATH,
    MOVED_PATH,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    write_patches,
)
from tests.support import replace_file


@pytest.fixture
def patched_options(full_install, tmp_path):
    files = {"top.patch": make_prepend_diff(EDITED_PATH, "# top")}
    options = ["--path", full_install, *write_patches(tmp_path / "p", files)]
    run_cli("apply", *options)
    return options


def append_line(path, line):
    replace_file(path, f"{path.read_text()}{line}\n")


def get_changed_lines(diff):
    return [
        line for line in diff.splitlines() if line[0] in "+-" and line[:3] not in ("+++", "---")
    ]


def test_reports_no_edits(patched_options):
    assert "No file was edited manually." in run_cli("status", "--edits", *patched_options).stdout
    assert run_cli("diff", "--edits", "--exit-code", *patched_options).stdout == ""


def test_reports_each_edit_kind(full_install, patched_options):
    append_line(full_install / "vllm" / EDITED_PATH, "IN_PATCHED = 1")
    append_line(full_install / "vllm" / MOVED_PATH, "IN_STOCK = 1")
    replace_file(full_install / "vllm/mine.py", "NEW = 1\n")
    (full_install / "vllm/py.typed").unlink()
    for leftover in ("envs.py.orig", "envs.py~", ".envs.py.swp"):
        replace_file(full_install / "vllm" / leftover, "")
    write_patches(full_install / "plugin-1.dist-info", {"RECORD": "vllm/plugged.py,,\n"})
    replace_file(full_install / "vllm/plugged.py", "")
    edits = run_cli_json("status", "--edits", *patched_options, expect=1)["edits"]
    assert {edit["path"]: edit["kind"] for edit in edits} == {
        f"vllm/{EDITED_PATH}": "changed",
        f"vllm/{MOVED_PATH}": "changed",
        "vllm/mine.py": "added",
        "vllm/py.typed": "deleted",
    }
    diff = run_cli("diff", "--edits", "--exit-code", *patched_options, expect=1).stdout
    assert [line for line in get_changed_lines(diff) if line[0] == "+"] == [
        "+IN_PATCHED = 1",
        "+NEW = 1",
        "+IN_STOCK = 1",
    ]
    subprocess.run(
        ["git", "apply", "--reverse"], input=diff, text=True, cwd=full_install, check=True
    )
    assert run_cli_json("status", "--edits", *patched_options)["edits"] == []


def test_diff_shows_edit_that_blocks_apply(full_install, patched_options):
    append_line(full_install / "vllm" / EDITED_PATH, "IN_PATCHED = 1")
    result = run_cli("diff", *patched_options, expect=1)
    assert get_changed_lines(result.stdout) == ["+IN_PATCHED = 1"]
    assert "kpatch capture" in result.stderr
    without_patch_file = run_cli("diff", "--path", full_install, "--no-builtin", expect=1)
    assert get_changed_lines(without_patch_file.stdout) == ["+# top", "+IN_PATCHED = 1"]
    assert "shown with its patches' edits" in without_patch_file.stderr


def test_diff_omits_edits_of_unpatched_files(full_install, patched_options):
    replace_file(full_install / "vllm" / MOVED_PATH, read_stock_file(MOVED_PATH) + "IN_STOCK = 1\n")
    result = run_cli("diff", *patched_options)
    assert get_changed_lines(result.stdout) == ["+# top"]
    assert f"vllm/{MOVED_PATH}" in result.stderr
