"""Tests for diffs that interact with built-in patches, on real releases."""

import re

import pytest

from kpatch.api.patch import Patch
from kpatch.environment.target import locate_target
from kpatch.environment.wheels import fetch_release
from kpatch.patches.kimi.parsers import HOOKS
from kpatch.patches.kimi.runtime import server_config
from kpatch.planning.planner import make_plan
from kpatch.store.install import Install
from tests.kpatch.helpers import get_patch_states, run_cli, run_cli_json
from tests.kpatch.stacks.rebase_fixture import (
    NEW_RELEASE,
    OLD_RELEASE,
    make_git_diff,
    read_release_file,
    write_file,
)
from tests.support import RELEASES, copy_release

BUILT_IN_ID, BACKEND_PATH = "aiter-causal", "vllm/v1/attention/backends/rocm_aiter_fa.py"


def test_captures_and_rebases_edit_of_built_in_code(tmp_path):
    old, new = (
        copy_release(OLD_RELEASE, tmp_path / "old"),
        copy_release(NEW_RELEASE, tmp_path / "new"),
    )
    patch_options = ["--patches", tmp_path / "fixes"]
    (patch,) = run_cli_json("apply", "--path", old, "--only", BUILT_IN_ID)["patches"]
    runtime_path = next(path for path in patch["files"] if "_kpatch/aiter" in path)
    patched = (old / BACKEND_PATH).read_text()
    line = next(line for line in patched.splitlines(True) if "_kpatch" in line)
    write_file(old, BACKEND_PATH, patched.replace(line, f"{line}OURS = 1\n"))
    write_file(old, runtime_path, (old / runtime_path).read_text() + "OURS = 2\n")
    stat = run_cli_json("capture", "mine", "--path", old, *patch_options)["captured"]["stat"]
    assert [(entry["added"], entry["removed"]) for entry in stat] == [(1, 0), (1, 0)]
    assert f"Requires: {BUILT_IN_ID}\n" in (tmp_path / "fixes/mine.patch").read_text()
    run_cli("rebase", old, new, *patch_options, "--only", "mine")
    run_cli("apply", "--path", new, *patch_options, "--only", "mine")
    assert get_patch_states("--path", new, *patch_options, "--only", "mine") == dict.fromkeys(
        (BUILT_IN_ID, "mine"), "applied"
    )
    assert f"{line}OURS = 1\n" in (new / BACKEND_PATH).read_text()
    assert (new / runtime_path).read_text().endswith("OURS = 2\n")
    run_cli("revert", "--path", old)
    assert (old / BACKEND_PATH).read_text() == read_release_file(BACKEND_PATH)


def test_rebases_without_conflicting_built_in(tmp_path):
    site = copy_release(OLD_RELEASE, tmp_path / "old")
    run_cli("apply", "--path", site, "--only", BUILT_IN_ID)
    lines, patched = (
        read_release_file(BACKEND_PATH).splitlines(True),
        (site / BACKEND_PATH).read_text().splitlines(True),
    )
    index = next(number for number, line in enumerate(lines) if line != patched[number])
    edited = "".join([*lines[:index], "# Ours.\n", *lines[index:]])
    write_file(
        tmp_path,
        "fixes/clash.patch",
        make_git_diff(BACKEND_PATH, read_release_file(BACKEND_PATH), edited),
    )
    only = ["--only", BUILT_IN_ID, "--only", "clash"]
    report = run_cli_json("rebase", site, NEW_RELEASE, "--patches", tmp_path / "fixes", *only)
    assert any(
        f"clash is rebased without {BUILT_IN_ID}" in warning for warning in report["warnings"]
    )


def test_warns_about_diff_to_bypassed_parser(tmp_path):
    site, patch_directory = copy_release("0.36.0", tmp_path / "site"), tmp_path / "fixes"
    paths = [str(path.relative_to(site)) for path in site.glob("vllm/**/kimi_k[23]*.py")]
    paths = [path for path in paths if "parser" in path]
    assert len(paths) == 6
    for number, path in enumerate(paths):
        text = (site / path).read_text()
        write_file(
            patch_directory, f"fix-{number}.patch", make_git_diff(path, text, text + "OURS = 1\n")
        )
    options = ["--path", site, "--patches", patch_directory, "--only", "fix-*"]
    assert run_cli_json("apply", *options)["warnings"] == []
    for command in ("apply", "status"):
        stderr_text = run_cli(command, *options, "--only", "kimi-parsers").stderr
        assert all(f"{path} has no effect, because kimi-parsers" in stderr_text for path in paths)
    assert run_cli_json("apply", *options, "--skip", "kimi-parsers")["warnings"] == []


@pytest.mark.parametrize("release", RELEASES)
def test_hooks_declare_parsers_of_every_format(release):
    root = fetch_release(release)
    names = "|".join(model_format.name for model_format in server_config._FORMATS)
    expected_paths = {
        path.relative_to(root / "vllm").as_posix()
        for directory in ("tool_parsers", "reasoning", "parser")
        for path in (root / "vllm" / directory).glob("*.py")
        if re.search(rf"(?m)^(class )?({names})\w*Parser\b", path.read_text())
    }
    actual_paths = set()

    def collect_paths(tree):
        actual_paths.update(path for hook in HOOKS if hook.bypasses for path in hook.bypasses(tree))

    make_plan([Patch("probe", root, collect_paths)], Install(locate_target(path=root)))
    assert actual_paths == expected_paths
    assert len(actual_paths) >= 2


def test_broken_built_in_fails_rebase(tmp_path):
    new, patch_directory = copy_release("0.36.0", tmp_path / "new"), tmp_path / "fixes"
    write_file(
        new,
        BACKEND_PATH,
        read_release_file(BACKEND_PATH, "0.36.0").replace(
            "class AiterFlashAttentionImpl", "class Other"
        ),
    )
    write_file(patch_directory, "mine.patch", make_git_diff("vllm/mine.py", "", "MINE = 1\n"))
    command = ["rebase", "0.36.0", new, "--patches", patch_directory, "--only", "mine"]
    patches = run_cli_json(*command, "--only", BUILT_IN_ID, expect=1)["patches"]
    assert [(patch["id"], patch["status"]) for patch in patches] == [
        (BUILT_IN_ID, "conflict"),
        ("mine", "unchanged"),
    ]
    run_cli(*command)
