"""Tests for `kpatch diff` as a tool for review: order, attribution, filters and the pager."""

import re
import subprocess

import pytest

from tests.kpatch.helpers import (
    ADDED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    make_append_diff,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    run_in_terminal,
    snapshot_directory,
    write_patches,
)
from tests.support import copy_release, replace_file

PREFIX_PAGER = "sed 's/^/{}:/'"


@pytest.fixture
def options(minimal_install, tmp_path):
    files = {
        "added.patch": make_diff(ADDED_PATH, "", "ADDED = 1\n"),
        "bottom.patch": make_append_diff(EDITED_PATH, "BOTTOM = 1"),
        "counter.patch": make_prepend_diff(MOVED_PATH, "# counter"),
        "top.patch": make_prepend_diff(EDITED_PATH, "# top"),
    }
    return ["--path", minimal_install, *write_patches(tmp_path / "p", files)]


def get_paths(text):
    return re.findall(r"(?m)^diff --git a/vllm/(\S+)", text)


def get_hunk_authors(text):
    return re.findall(r"(?m)^@@ .*# (.*)$", text)


def test_prints_edits_first_and_names_patches(options):
    for _ in ("pending", "applied"):
        text = run_cli("diff", *options).stdout
        assert get_paths(text) == [EDITED_PATH, MOVED_PATH, ADDED_PATH]
        assert get_hunk_authors(text) == ["top", "bottom", "counter", "added"]
        run_cli("apply", *options)


def test_attributes_deleted_and_rewritten_lines(minimal_install, tmp_path):
    stock = read_stock_file(EDITED_PATH)
    shortened = stock.partition("\n")[2]
    files = {
        "a.patch": make_diff(EDITED_PATH, stock, shortened),
        "b.patch": make_diff(EDITED_PATH, shortened, shortened + "VALUE = 1\n"),
        "c.patch": "Requires: b\n\n"
        + make_diff(EDITED_PATH, shortened + "VALUE = 1\n", shortened + "VALUE = 2\n"),
    }
    text = run_cli("diff", "--path", minimal_install, *write_patches(tmp_path / "p", files)).stdout
    assert get_hunk_authors(text) == ["a", "b, c"]


def test_names_retained_patches(options):
    run_cli("apply", *options)
    text = run_cli("diff", *options[:2], "--no-builtin").stdout
    assert get_hunk_authors(text) == ["bottom, top", "bottom, top", "counter", "added"]


@pytest.mark.parametrize(
    ("patterns", "expected_paths"),
    [
        ([f"vllm/{EDITED_PATH}"], [EDITED_PATH]),
        (["utils/", "./vllm/extras"], [MOVED_PATH, ADDED_PATH]),
        (["*/count*.py"], [MOVED_PATH]),
        (["{root}/vllm/utils"], [MOVED_PATH]),
        (["vllm/util"], []),
    ],
)
def test_filters_paths(options, patterns, expected_paths):
    patterns = [pattern.format(root=options[1]) for pattern in patterns]
    result = run_cli("diff", *options, *patterns)
    assert get_paths(result.stdout) == expected_paths
    assert ("matches no changed file" in result.stderr) == (not expected_paths)
    stat = run_cli_json("diff", *options, *patterns)["stat"]
    assert [entry["path"] for entry in stat] == [f"vllm/{path}" for path in expected_paths]


def test_exit_code_and_edits_follow_filter(options):
    run_cli("apply", *options[:4], "--only", "counter")
    run_cli("diff", *options, "--exit-code", "utils")
    run_cli("diff", *options, "--exit-code", EDITED_PATH, expect=1)
    replace_file(options[1] / "vllm/mine.py", "MINE = 1\n")
    run_cli("diff", *options, "--edits", "--exit-code", MOVED_PATH)
    result = run_cli("diff", *options, "--edits", "--exit-code", "mine.py", expect=1)
    assert get_paths(result.stdout) == ["mine.py"]


def test_full_and_short_forms_on_newest_release(tmp_path):
    site = copy_release("0.36.0", tmp_path / "site")
    user_paths = ["_kpatch/mine.py", "mine.py"]
    user_diff = "".join(make_diff(path, "", "MINE = 1\n") for path in user_paths)
    write_patches(tmp_path / "p", {"mine.patch": user_diff})
    options = ["--path", site, "--patches", tmp_path / "p", "--skip", "cache-kernels"]
    full, short = (run_cli("diff", *options, *flags).stdout for flags in ([], ["--no-runtime"]))
    summary, _, body = short.partition("\n")
    runtime_paths = get_paths(full.removeprefix(body))
    assert short.count("\n") < 1500
    assert get_paths(short)[-2:] == user_paths
    assert all(path.startswith("_kpatch/") for path in runtime_paths)
    assert summary.startswith(f"# vllm/_kpatch/: {len(runtime_paths)} run-time files")
    assert len(get_hunk_authors(full)) == full.count("\n@@ ")
    assert re.search(r"# kimi-parsers\n( .*\n)+\+ +@kimi_registry.wrap_tool_parser_lookup", full)
    subprocess.run(["git", "apply", "--check"], input=short.encode(), cwd=site, check=True)
    run_cli("apply", *options)
    paths = get_paths(full)
    for command in (["git", "apply"], ["patch", "-p1", "--silent"]):
        copy = copy_release("0.36.0", tmp_path / command[0])
        subprocess.run(command, input=full.encode(), cwd=copy, check=True)
        actual, expected = (
            [(root / "vllm" / p).read_bytes() for p in paths] for root in (copy, site)
        )
        assert actual == expected


def test_output_is_valid_patch_file(options, tmp_path):
    reused = write_patches(tmp_path / "q", {"all.patch": run_cli("diff", *options).stdout})
    fingerprint = run_cli_json("apply", *options)["fingerprint"]
    run_cli("revert", *options[:2])
    assert run_cli_json("apply", *options[:2], *reused)["fingerprint"] == fingerprint


def test_short_form_keeps_edited_runtime_file(full_install, tmp_path):
    options = ["--path", full_install, "--only", "aiter-causal"]
    (patch,) = run_cli_json("apply", *options)["patches"]
    path = next(path for path in patch["files"] if "_kpatch/aiter" in path).removeprefix("vllm/")
    text = (full_install / "vllm" / path).read_text()
    diff = "Requires: aiter-causal\n\n" + make_diff(path, text, text + "MINE = 1\n")
    options += write_patches(tmp_path / "p", {"mine.patch": diff})
    short = run_cli("diff", *options, "--no-runtime").stdout
    assert [name for name in get_paths(short) if name.startswith("_kpatch/")] == [path]


@pytest.mark.parametrize(
    ("variables", "flags", "prefix"),
    [
        ({"KPATCH_PAGER": PREFIX_PAGER.format("own"), "PAGER": "false"}, [], "own:"),
        ({"KPATCH_PAGER": None, "PAGER": PREFIX_PAGER.format("user")}, [], "user:"),
        ({"KPATCH_PAGER": "", "PAGER": "false"}, [], ""),
        ({"KPATCH_PAGER": "false"}, ["--no-pager"], ""),
        ({"KPATCH_PAGER": "no-such-pager 2>/dev/null"}, [], ""),
        ({"KPATCH_PAGER": None, "PAGER": None, "TERM": "xterm", "PATH": "/nonexistent"}, [], ""),
    ],
)
def test_selects_pager(options, variables, flags, prefix):
    expected_lines = [prefix + line for line in run_cli("diff", *options).stdout.splitlines()]
    output = run_in_terminal("diff", *options, *flags, expect=0, **variables)
    assert output.splitlines() == expected_lines


def test_default_pager_is_less_with_colors(options, tmp_path):
    replace_file(tmp_path / "less", '#!/bin/sh\necho "options $LESS"\nexec /bin/cat\n')
    (tmp_path / "less").chmod(0o755)
    variables = dict.fromkeys(("KPATCH_PAGER", "PAGER", "LESS", "NO_COLOR"))
    output = run_in_terminal("diff", *options, **variables, TERM="xterm", PATH=str(tmp_path))
    assert output.startswith("options FRX\n\x1b[1mdiff --git")


def test_pipe_uses_no_pager(options, monkeypatch):
    monkeypatch.setenv("KPATCH_PAGER", "false")
    assert get_paths(run_cli("diff", *options).stdout)


@pytest.mark.parametrize("pager", ["head -n 1", "head -n 1; kill -INT $PPID"])
def test_pager_may_exit_early(minimal_install, tmp_path, pager):
    files = {"large.patch": make_diff("large.txt", "", "a line of text\n" * 20_000)}
    options = ["--path", minimal_install, *write_patches(tmp_path / "p", files)]
    before = snapshot_directory(minimal_install)
    output = run_in_terminal("diff", *options, "--exit-code", expect=1, KPATCH_PAGER=pager)
    assert output == "diff --git a/vllm/large.txt b/vllm/large.txt\n"
    assert snapshot_directory(minimal_install) == before
