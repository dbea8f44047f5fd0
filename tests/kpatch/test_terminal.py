"""Tests for the output on a terminal of 80 columns."""

import pytest

from kpatch.cli.shared.wrapping import wrap_text
from tests.kpatch.helpers import (
    EDITED_PATH,
    MOVED_PATH,
    make_diff,
    make_prepend_diff,
    run_cli,
    run_in_terminal,
    write_patches,
)

PURPOSE = "Keep the counter from running away when " + "very " * 20 + "many requests come."
LONG_ID = "0001-" + "-".join(["as-git-format-patch-names-them"] * 2)


@pytest.fixture
def patch_options(minimal_install, tmp_path):
    files = {
        "counter.patch": f"{PURPOSE}\n\nMore words.\n\n" + make_prepend_diff(MOVED_PATH, "# top"),
        f"{LONG_ID}.patch": make_prepend_diff(EDITED_PATH, "# top"),
        "mismatch.patch": make_diff(EDITED_PATH, "NOT_THERE = 1\n" * 2, "NOT_THERE = 2\n"),
    }
    write_patches(tmp_path / "p", files)
    return ["--path", minimal_install, "--no-builtin", "--patches", tmp_path / "p"]


def test_status_table_fits_and_reports_drift_once(patch_options):
    lines = run_in_terminal("status", *patch_options).splitlines()
    table = lines[next(index for index, line in enumerate(lines) if line.startswith("PATCH")) :]
    assert max(map(len, table)) <= 80
    margin = table[0].index("REASON")
    rows = table[
        1 : next(index for index, line in enumerate(table) if line.startswith("fingerprint"))
    ]
    assert [row[:margin].split() for row in rows[1:] if row[:margin].strip()] == [
        ["pending"],
        ["counter", "pending"],
        ["mismatch", "drift"],
    ]
    assert rows[0] == LONG_ID
    text = " ".join(" ".join(row[margin:] for row in rows[1:]).split())
    assert f"changes vllm/{EDITED_PATH} {PURPOSE[:-1]} mismatch.patch" in text
    assert " ".join(lines).count("mismatch.patch:") == text.count("mismatch.patch:")


def test_piped_status_has_summary_and_unwrapped_lines(patch_options):
    lines = run_cli("status", *patch_options, "--skip", "mismatch").stdout.splitlines()
    assert lines[-1] == "2 patches: 2 pending. Next: `kpatch apply`."
    assert any(PURPOSE[:-1] in line for line in lines)
    run_cli("apply", *patch_options, "--skip", "mismatch")
    last = run_cli("status", *patch_options, expect=1).stdout.splitlines()[-1]
    assert last == "3 patches: 2 applied, 1 drift."


def test_splits_wide_matrix(patch_options, monkeypatch):
    monkeypatch.chdir(patch_options[1].parent)
    releases = [f"{'./' * index}{patch_options[1].name}" for index in range(1, 9)]
    lines = run_in_terminal(
        "matrix", *releases, *patch_options[2:], "--only", "counter"
    ).splitlines()
    assert max(map(len, lines)) <= 80
    assert [word for line in lines if line[:6] == "patch " for word in line.split()[1:]] == releases
    assert " ".join(lines).count("pending") == len(releases)


@pytest.mark.parametrize(
    ("text", "split_words", "lines"),
    [
        ("then run `kpatch apply` again", False, ["then run", "`kpatch apply`", "again"]),
        ("see vllm/v1/core/sched/utils.py", False, ["see", "vllm/v1/core/sched/utils.py"]),
        ("see vllm/v1/core/sched/utils.py", True, ["see vllm/v1/", "core/sched/", "utils.py"]),
        ("  an indented line goes on", False, ["  an indented", "  line goes on"]),
        ("x" * 20, True, ["x" * 16, "x" * 4]),
    ],
)
def test_wraps_text(text, split_words, lines):
    assert wrap_text(text, 16, split_words=split_words).split("\n") == lines
