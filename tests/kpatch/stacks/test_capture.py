"""Tests for `kpatch capture` with manual edits."""

import itertools
import os
import shutil
import subprocess
import zipfile

import pytest

from tests.kpatch.helpers import get_patch_states, run_cli, snapshot_directory
from tests.kpatch.stacks.capture_fixture import install_distribution
from tests.kpatch.stacks.rebase_fixture import (
    CACHE_PATH,
    COUNTER_PATH,
    EXCEPTIONS_PATH,
    apply_distant_edit,
    apply_fix,
    apply_nearby_edit,
    make_git_diff,
    replace_once,
    write_file,
)
from tests.kpatch.test_faults import FAULTS, NEVER_REACHED, run_with_fault


def append_constant(text):
    return text + "MORE = 1\n"


@pytest.fixture
def package_index(capture_fixture, monkeypatch):
    """A package index that contains only the acme wheel, used with an empty cache."""
    directory = capture_fixture.root / "index"
    directory.mkdir()
    with zipfile.ZipFile(directory / "acme_kit-1.0-py3-none-any.whl", "w") as wheel:
        for file in capture_fixture.clean_site.glob("acme*/*"):
            wheel.write(file, file.relative_to(capture_fixture.clean_site))
        wheel.writestr("acme_kit-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))
    monkeypatch.setenv(
        "KPATCH_CACHE", str(capture_fixture.root.parent / f"{capture_fixture.root.name}-cache")
    )
    return directory


def test_captures_only_manual_edits(capture_fixture):
    capture_fixture.apply_diff("earlier", apply_fix)
    capture_fixture.edit_file(apply_distant_edit)
    capture_fixture.edit_file(lambda text: text + "UNENDED = 1", EXCEPTIONS_PATH)
    write_file(capture_fixture.site, "vllm/team/__init__.py", "")
    write_file(capture_fixture.site, "vllm/team/E=8,N=1 x.json", "{}\n")
    (capture_fixture.site / CACHE_PATH).unlink()
    edited = {path: capture_fixture.read_file(path) for path in (COUNTER_PATH, EXCEPTIONS_PATH)}
    captured = capture_fixture.run_capture("mine", "-m", "Why.\n--- not a header")["captured"]
    assert len(captured["stat"]) == 5
    assert capture_fixture.read_diff("mine").startswith("Why.\n")
    assert "abs(num)" not in capture_fixture.read_diff("mine")
    assert "Requires" not in capture_fixture.read_diff("mine")
    assert {path: capture_fixture.read_file(path) for path in edited} == edited
    assert not (capture_fixture.site / "vllm-kpatch-edits").exists()
    capture_fixture.assert_round_trip()
    subprocess.run(["git", "apply", captured["path"]], cwd=capture_fixture.clean_site, check=True)
    assert (capture_fixture.clean_site / COUNTER_PATH).read_text() == apply_distant_edit(
        capture_fixture.counter_source
    )


def test_requires_only_overlapping_patches(capture_fixture):
    def double_increment(text):
        return replace_once(text, "abs(num)", "abs(num) * 2")

    capture_fixture.apply_diff("m-fix", apply_fix)
    capture_fixture.apply_diff("n-far", apply_distant_edit)
    capture_fixture.apply_diff("z-twice", double_increment, base_edit=apply_fix)
    capture_fixture.edit_file(apply_nearby_edit)
    capture_fixture.run_capture("a-first-by-name")
    assert "\nRequires: m-fix, z-twice\n" in capture_fixture.read_diff("a-first-by-name")
    capture_fixture.assert_round_trip()
    run_cli("revert", *capture_fixture.options, "--only", "n-far")
    assert capture_fixture.read_file() == apply_nearby_edit(
        double_increment(apply_fix(capture_fixture.counter_source))
    )


def test_orders_after_diff_with_overlapping_context(capture_fixture):
    def edit_counter(text):
        return replace_once(text, "self.counter = 0", "self.counter = -1")

    write_file(
        capture_fixture.patches,
        "z.patch",
        make_git_diff(
            COUNTER_PATH,
            capture_fixture.counter_source,
            edit_counter(capture_fixture.counter_source),
            12,
        ),
    )
    run_cli("apply", *capture_fixture.options)
    capture_fixture.edit_file(apply_distant_edit)
    capture_fixture.run_capture("a")
    assert "\nAfter: z\n" in capture_fixture.read_diff("a")
    capture_fixture.assert_round_trip()


def test_keeps_pending_patches_pending(capture_fixture):
    capture_fixture.apply_diff("later", apply_fix)
    run_cli("revert", "--path", capture_fixture.site)
    capture_fixture.edit_file(append_constant, EXCEPTIONS_PATH)
    capture_fixture.run_capture("mine")
    assert get_patch_states(*capture_fixture.options) == {"later": "pending", "mine": "applied"}


def test_extends_context_for_repeated_lines(capture_fixture):
    repeated_source = "".join(
        f"class C{n}:\n" + "    x = 0\n" * 4 + "    y = 0\n" + "    z = 0\n" * 4 for n in "12"
    )
    install_distribution(capture_fixture.site, "twins", "1", {"twins/__init__.py": repeated_source})
    base = shutil.copytree(capture_fixture.site, capture_fixture.root / "base")
    capture_fixture.edit_file(
        lambda text: text[::-1].replace("0 = y", "1 = y", 1)[::-1], "twins/__init__.py"
    )
    capture_fixture.run_capture("mine", "--base", base, "--package", "twins")
    assert " class C2:\n" in capture_fixture.read_diff("mine")


@pytest.mark.parametrize("source", ["directory", "package", "wheel", "index"])
def test_finds_originals_of_other_package(capture_fixture, package_index, source):
    capture_fixture.edit_file(apply_fix, "acme/x.py")
    os.utime(capture_fixture.site / "acme/x.py", (2**31, 2**31))
    base = {
        "directory": capture_fixture.clean_site,
        "package": capture_fixture.clean_site / "acme",
        "wheel": next(package_index.iterdir()),
    }
    capture_fixture.run_capture("mine", *(["--base", base[source]] if source in base else []))
    assert "+++ b/acme/x.py" in capture_fixture.read_diff("mine")
    capture_fixture.assert_round_trip()


def test_fails_without_original(capture_fixture, package_index):
    capture_fixture.edit_file(apply_fix)
    capture_fixture.edit_file(append_constant, EXCEPTIONS_PATH)
    write_file(
        capture_fixture.clean_site, COUNTER_PATH, apply_distant_edit(capture_fixture.counter_source)
    )
    stderr_text = capture_fixture.run_failing_capture(
        "mine", "--base", capture_fixture.clean_site, expect=2
    )
    assert f"no original of {COUNTER_PATH}: RECORD's hash does not match" in stderr_text
    capture_fixture.run_capture(
        "mine", "--base", capture_fixture.clean_site, "--exclude", "vllm/utils"
    )
    assert capture_fixture.get_changed_lines("mine") == ["+MORE = 1"]
    assert capture_fixture.read_file() == apply_fix(capture_fixture.counter_source)


def test_local_build_uses_index_originals(capture_fixture):
    (capture_fixture.site / "vllm-0.27.1.dist-info").rename(
        capture_fixture.site / "vllm-0.27.1+rocm721.dist-info"
    )
    capture_fixture.stock_snapshot = snapshot_directory(capture_fixture.site)
    capture_fixture.edit_file(apply_fix)
    capture_fixture.run_capture("mine")
    capture_fixture.assert_round_trip()


def test_compares_with_base_without_record(capture_fixture):
    shutil.rmtree(capture_fixture.site / "vllm-0.27.1.dist-info")
    capture_fixture.stock_snapshot = snapshot_directory(capture_fixture.site)
    capture_fixture.edit_file(apply_fix)
    write_file(capture_fixture.site, "vllm/added.py", "X = 1\n")
    assert "no RECORD" in capture_fixture.run_failing_capture("mine", expect=1)
    assert "not the build" in capture_fixture.run_failing_capture(
        "mine", "--base", "0.28.0", expect=2
    )
    report = capture_fixture.run_capture("mine", "--base", capture_fixture.clean_site)
    assert len(report["captured"]["stat"]) == 2
    capture_fixture.assert_round_trip()


def test_requires_unchanged_applied_patches(capture_fixture):
    capture_fixture.apply_diff("earlier", apply_fix)
    capture_fixture.edit_file(apply_distant_edit)
    write_file(
        capture_fixture.patches,
        "earlier.patch",
        capture_fixture.read_diff("earlier").replace("abs(", "int("),
    )
    assert "earlier would write it differently" in capture_fixture.run_failing_capture(
        "mine", expect=2
    )
    (capture_fixture.patches / "earlier.patch").unlink()
    assert "earlier patched it, but was not given" in capture_fixture.run_failing_capture(
        "mine", expect=2
    )


def test_invalid_input_changes_nothing(capture_fixture):
    assert "no edit" in capture_fixture.run_failing_capture("mine", expect=1)
    capture_fixture.edit_file(lambda text: text + "def (\n")
    assert "cannot be captured" in capture_fixture.run_failing_capture("mine", expect=1)
    capture_fixture.edit_file(lambda text: text + "\0")
    assert "binary" in capture_fixture.run_failing_capture("mine", expect=2)
    for name in ("../up", "_hidden", "a,b", ""):
        assert "is not a valid patch name" in capture_fixture.run_failing_capture(name, expect=2)
    assert "no package `absent`" in capture_fixture.run_failing_capture(
        "mine", "--package", "absent", expect=2
    )
    assert (
        "--patches" in run_cli("capture", "mine", "--path", capture_fixture.site, expect=2).stderr
    )


@pytest.mark.parametrize("is_applied", [True, False])
def test_rejects_duplicate_name(capture_fixture, is_applied):
    capture_fixture.apply_diff("mine", apply_fix)
    if not is_applied:
        run_cli("revert", "--path", capture_fixture.site)
    capture_fixture.edit_file(append_constant, EXCEPTIONS_PATH)
    assert "such as `mine-2`" in capture_fixture.run_failing_capture("mine", expect=2)


def test_ignores_backups_and_line_endings(capture_fixture):
    capture_fixture.edit_file(lambda text: apply_fix(text).replace("\n", "\r\n"))
    for name in ("utils/counter.py.orig", "utils/.counter.py.swp", "__pycache__/x.pyc", "x.py~"):
        write_file(capture_fixture.site, f"vllm/{name}", "Left.\n")
    write_file(capture_fixture.site, "vllm/dump.pt", b"\0")
    capture_fixture.run_capture("mine.patch")
    assert len(capture_fixture.get_changed_lines("mine")) == 2
    assert capture_fixture.read_file() == apply_fix(capture_fixture.counter_source)


def test_kill_at_any_step_preserves_edits(capture_fixture):
    capture_fixture.apply_diff("earlier", apply_fix)
    capture_fixture.edit_file(apply_distant_edit)
    capture_fixture.edit_file(append_constant, EXCEPTIONS_PATH)
    initial_copy = shutil.copytree(
        capture_fixture.root, capture_fixture.root.with_name(f"{capture_fixture.root.name}-start")
    )
    edited = [capture_fixture.read_file(), capture_fixture.read_file(EXCEPTIONS_PATH)]
    command = ["capture", "mine", *capture_fixture.options]
    action, _, repeats = FAULTS["kill"]
    for step in itertools.count():
        shutil.rmtree(capture_fixture.root)
        shutil.copytree(initial_copy, capture_fixture.root)
        if run_with_fault(command, step, action, repeats) == NEVER_REACHED:
            break
        assert [
            capture_fixture.read_file(),
            capture_fixture.read_file(EXCEPTIONS_PATH),
        ] == edited, step
        if "kpatch apply" in " ".join(run_cli(*command, expect=None).stderr.split()):
            run_cli("apply", *capture_fixture.options)
        assert [
            capture_fixture.read_file(),
            capture_fixture.read_file(EXCEPTIONS_PATH),
        ] == edited, step
        assert get_patch_states(*capture_fixture.options) == {
            "earlier": "applied",
            "mine": "applied",
        }, step
        run_cli("revert", "--path", capture_fixture.site)
        assert snapshot_directory(capture_fixture.site) == capture_fixture.stock_snapshot, step
    assert step > 10


@pytest.mark.parametrize("use_script", [False, True])
def test_captures_files_in_tooling_directories(capture_fixture, use_script):
    names = ["vllm/tools/helper.py", "vllm/tests/x.py", "vllm/docs/x.md", "vllm/.settings"]
    script = (
        f"cd {capture_fixture.site}; mkdir vllm/tools vllm/tests vllm/docs; echo 'X = 1' | tee "
    )
    script += " ".join(names)
    if not use_script:
        subprocess.run(script, shell=True, check=True)
    report = capture_fixture.run_capture("mine", *(["--run", script] if use_script else []))
    stat = report["captured"]["stat"]
    assert [entry["path"] for entry in stat] == sorted(names)
    capture_fixture.assert_round_trip()


def test_rejects_edit_with_missing_dependency(capture_fixture):
    capture_fixture.edit_file(lambda text: text + "TABLE = missing\n")
    assert "`missing` is read, but not bound" in capture_fixture.run_failing_capture(
        "mine", expect=1
    )
    capture_fixture.edit_file(lambda text: replace_once(text, "= missing", "= 'scales.bin'"))
    write_file(capture_fixture.site, "vllm/scales.bin", b"\0")
    assert "mention vllm/scales.bin" in capture_fixture.run_failing_capture("mine", expect=2)
    capture_fixture.run_capture("mine", "--exclude", "vllm/scales.bin")


def test_requires_base_without_record(capture_fixture):
    shutil.rmtree(capture_fixture.site / "vllm-0.27.1.dist-info")
    capture_fixture.apply_diff("earlier", apply_fix)
    capture_fixture.edit_file(apply_distant_edit)
    capture_fixture.edit_file(append_constant, EXCEPTIONS_PATH)
    assert "Pass --base" in capture_fixture.run_failing_capture("mine", expect=1)
