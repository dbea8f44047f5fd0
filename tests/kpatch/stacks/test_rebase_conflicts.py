"""Tests for rebase conflicts, `--continue`, `--abort`, and recovery from interruption."""

import itertools
import shutil
from functools import cache

import pytest

from kpatch.diffs import merge
from tests.kpatch.helpers import run_cli, run_cli_json
from tests.kpatch.stacks.rebase_fixture import (
    CACHE_PATH,
    COUNTER_PATH,
    EXCEPTIONS_PATH,
    apply_conflicting_edit,
    apply_distant_edit,
    apply_fix,
    make_git_diff,
    replace_once,
    write_file,
)
from tests.kpatch.test_faults import FAULTS, NEVER_REACHED, run_with_fault


def apply_resolution(text):
    return replace_once(text, "self._value += num\n", "self._value += abs(int(num))\n")


def add_comment_below_fix(text):
    return replace_once(text, "\n\n    def dec(", "\n\n    # Ours.\n    def dec(")


@pytest.fixture
def conflicted_rebase(rebase_fixture):
    """A stack with a conflicting diff, a diff that depends on it, and one that merges cleanly."""
    rebase_fixture.create_diff("1-fix", apply_fix, header="Why.\n")
    rebase_fixture.create_diff("2-next", add_comment_below_fix, base_edit=apply_fix)
    rebase_fixture.create_diff("3-other", apply_distant_edit)
    rebase_fixture.edit_upstream(
        lambda text: replace_once(apply_conflicting_edit(text), "= start\n", "= start  # New.\n")
    )
    rebase_fixture.before = rebase_fixture.read_diffs()
    rebase_fixture.resolution = replace_once(
        (rebase_fixture.new / COUNTER_PATH).read_text(), "int(num)", "abs(int(num))"
    )
    return rebase_fixture


def test_reports_and_resolves_conflict(conflicted_rebase):
    result = run_cli(*conflicted_rebase.command, expect=1)
    assert "\n+            self._value += int(num)\n" in result.stdout
    assert "# New." not in result.stdout
    assert "rebase --continue --patches" in " ".join(result.stderr.split())
    assert list(conflicted_rebase.run_rebase(expect=1).values()) == [
        "conflict",
        "waiting",
        "refreshed",
    ]
    diffs = conflicted_rebase.read_diffs()
    is_unchanged = [diffs[name] == text for name, text in sorted(conflicted_rebase.before.items())]
    assert is_unchanged == [True, True, False]
    assert conflicted_rebase.get_conflict("1-fix")["file"] == str(
        conflicted_rebase.get_conflict_path("1-fix")
    )
    assert (
        "<<<<<<< 1-fix.patch\n            self._value += abs(num)\n"
        "||||||| 0.27.1\n            self._value += num\n"
        "=======\n            self._value += int(num)\n>>>>>>> 0.28.0\n"
    ) in conflicted_rebase.get_conflict_path("1-fix").read_text()
    conflicted_rebase.get_conflict_path("1-fix").write_text(conflicted_rebase.resolution)
    assert set(conflicted_rebase.continue_rebase().values()) == {"refreshed"}
    assert conflicted_rebase.read_diffs()["1-fix.patch"].startswith(b"Why.\n")
    assert not (conflicted_rebase.patches / ".kpatch-rebase").exists()
    assert conflicted_rebase.apply_and_read() == apply_distant_edit(
        add_comment_below_fix(conflicted_rebase.resolution)
    )
    assert set(conflicted_rebase.run_rebase().values()) == {"unchanged"}


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text + "=======\n", "markers at line"),
        (
            lambda text: replace_once(text, "thread-safe counter", "\n>>>>>>> 0.28.0\n"),
            "markers at line",
        ),
        (lambda text: text + "def (\n", "does not compile"),
        (lambda text: "", "empty"),
    ],
)
def test_invalid_resolution_stays_in_conflict(conflicted_rebase, corrupt_text, expected_message):
    conflicted_rebase.run_rebase(expect=1)
    conflicted_rebase.get_conflict_path("1-fix").write_text(
        corrupt_text(conflicted_rebase.resolution)
    )
    assert conflicted_rebase.continue_rebase(expect=1)["1-fix"] == "conflict"
    assert expected_message in conflicted_rebase.get_conflict("1-fix")["problem"]
    assert conflicted_rebase.get_conflict_path("1-fix").read_text() == corrupt_text(
        conflicted_rebase.resolution
    )
    assert conflicted_rebase.read_diffs()["1-fix.patch"] == conflicted_rebase.before["1-fix.patch"]
    conflicted_rebase.get_conflict_path("1-fix").unlink()
    conflicted_rebase.continue_rebase(expect=1)
    assert "<<<<<<<" in conflicted_rebase.get_conflict_path("1-fix").read_text()


def test_merge_with_syntax_error_is_conflict(rebase_fixture):
    def add_parameter(text):
        return replace_once(text, "self, start: int = 0", "self, start: int = 0, step: int = 1")

    def add_global_statement(text):
        return replace_once(text, "        self.counter = start\n", "        global step\n")

    rebase_fixture.create_diff("fix", add_parameter)
    rebase_fixture.edit_upstream(add_global_statement)
    assert (
        rebase_fixture.run_rebase(expect=1)
        == rebase_fixture.continue_rebase(expect=1)
        == {"fix": "conflict"}
    )
    assert "does not compile" in rebase_fixture.get_conflict("fix")["problem"]
    resolution = (
        rebase_fixture.get_conflict_path("fix").read_text().replace("step: int", "stride: int")
    )
    rebase_fixture.get_conflict_path("fix").write_text(resolution)
    assert rebase_fixture.continue_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read() == resolution


def test_resolves_conflicts_in_any_order(rebase_fixture):
    def set_default_start(text, start_value=2):
        return replace_once(text, "start: int = 0", f"start: int = {start_value}")

    rebase_fixture.create_diff("1", apply_fix)
    rebase_fixture.create_diff("2", apply_distant_edit)
    rebase_fixture.edit_upstream(lambda text: apply_conflicting_edit(set_default_start(text)))
    assert rebase_fixture.run_rebase(expect=1) == {"1": "conflict", "2": "conflict"}
    rebase_fixture.get_conflict_path("2").write_text(
        apply_conflicting_edit(set_default_start(rebase_fixture.counter_source, 3))
    )
    assert rebase_fixture.continue_rebase(expect=1) == {"1": "conflict", "2": "refreshed"}
    rebase_fixture.get_conflict_path("1").write_text(
        apply_resolution(set_default_start(rebase_fixture.counter_source))
    )
    rebase_fixture.continue_rebase()
    assert rebase_fixture.apply_and_read() == apply_resolution(
        set_default_start(rebase_fixture.counter_source, 3)
    )


def test_accepting_upstream_disables_diff(rebase_fixture):
    text = rebase_fixture.create_diff("fix", apply_fix).read_bytes()
    rebase_fixture.create_diff("other", apply_distant_edit)
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    rebase_fixture.run_rebase(expect=1)
    rebase_fixture.get_conflict_path("fix").write_text(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )
    assert rebase_fixture.continue_rebase()["fix"] == "upstream"
    assert rebase_fixture.read_diffs()["_fix.patch"] == text
    assert rebase_fixture.apply_and_read() == apply_distant_edit(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )


def test_lines_moved_to_another_file(rebase_fixture):
    top, atomic = rebase_fixture.counter_source.split("class AtomicCounter")
    rebase_fixture.create_diff("fix", apply_fix)
    write_file(rebase_fixture.new, COUNTER_PATH, top)
    rebase_fixture.edit_upstream(
        lambda text: f"{text}import threading\nclass AtomicCounter{atomic}", EXCEPTIONS_PATH
    )
    assert rebase_fixture.run_rebase(expect=1) == {"fix": "conflict"}
    assert (
        str(rebase_fixture.get_conflict_path("fix", EXCEPTIONS_PATH))
        in rebase_fixture.get_conflict("fix")["problem"]
    )
    rebase_fixture.get_conflict_path("fix").write_text(top)
    rebase_fixture.get_conflict_path("fix", EXCEPTIONS_PATH).write_text(
        apply_fix(rebase_fixture.get_conflict_path("fix", EXCEPTIONS_PATH).read_text())
    )
    write_file(
        rebase_fixture.get_conflict_path("fix", ""),
        CACHE_PATH,
        (rebase_fixture.new / CACHE_PATH).read_text() + "MORE = 1\n",
    )
    write_file(
        rebase_fixture.get_conflict_path("fix", ""), f"{COUNTER_PATH}~", "An editor's backup."
    )
    assert rebase_fixture.continue_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read(EXCEPTIONS_PATH) == apply_fix(
        (rebase_fixture.new / EXCEPTIONS_PATH).read_text()
    )
    assert rebase_fixture.apply_and_read(CACHE_PATH).endswith("MORE = 1\n")
    assert b"counter.py" not in rebase_fixture.read_diffs()["fix.patch"]


@pytest.mark.parametrize("case", ["upstream deleted", "the diff deletes", "so does upstream"])
def test_file_missing_on_one_side(rebase_fixture, case):
    path, expected = COUNTER_PATH, None
    extra = make_git_diff("vllm/extra.py", "", "EXTRA = 1\n")
    if case == "upstream deleted":
        rebase_fixture.create_diff("fix", apply_fix, header=extra)
        (rebase_fixture.new / COUNTER_PATH).unlink()
    elif case == "the diff deletes":
        rebase_fixture.create_diff("fix", lambda _: "", header=extra)
        rebase_fixture.edit_upstream(apply_distant_edit)
    else:
        path, expected = "vllm/extra.py", "EXTRA = 3\n"
        rebase_fixture.save_diff("fix", extra)
        write_file(rebase_fixture.new, path, "EXTRA = 2\n")
    assert rebase_fixture.run_rebase(expect=1) == {"fix": "conflict"}
    assert case in rebase_fixture.get_conflict("fix")["problem"]
    rebase_fixture.get_conflict_path("fix", path).write_text(expected or "")
    assert rebase_fixture.continue_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read(path) == expected


def test_inapplicable_diff_does_not_block_others(rebase_fixture):
    text = rebase_fixture.create_diff(
        "lost", lambda text: replace_once(text, "int(num)", "1"), base_edit=apply_conflicting_edit
    ).read_bytes()
    rebase_fixture.create_diff("other", lambda text: text + "MORE = 1\n", path=EXCEPTIONS_PATH)
    assert rebase_fixture.run_rebase(expect=1) == {"lost": "conflict", "other": "unchanged"}
    assert "applies to neither" in rebase_fixture.get_reason("lost")
    assert not rebase_fixture.report["in_progress"]
    assert rebase_fixture.read_diffs()["lost.patch"] == text


def test_continues_after_diff_is_edited_or_deleted(conflicted_rebase):
    conflicted_rebase.run_rebase(expect=1)
    conflicted_rebase.save_diff(
        "1-fix",
        make_git_diff(
            COUNTER_PATH,
            (conflicted_rebase.new / COUNTER_PATH).read_text(),
            conflicted_rebase.resolution,
        ),
    )
    (conflicted_rebase.patches / "2-next.patch").unlink()
    assert conflicted_rebase.continue_rebase() == {"1-fix": "unchanged", "3-other": "refreshed"}
    assert conflicted_rebase.apply_and_read() == apply_distant_edit(conflicted_rebase.resolution)


def test_other_selection_or_release_keeps_resolution(conflicted_rebase):
    conflicted_rebase.run_rebase(expect=1)
    conflicted_rebase.get_conflict_path("1-fix").write_text(conflicted_rebase.resolution)
    assert conflicted_rebase.run_rebase("--only", "3-other", expect=1) == {"3-other": "refreshed"}
    backwards = run_cli(
        "rebase",
        conflicted_rebase.new,
        conflicted_rebase.old,
        "--patches",
        conflicted_rebase.patches,
        expect=2,
    )
    assert "in progress" in backwards.stderr
    conflicted_rebase.continue_rebase()
    assert conflicted_rebase.apply_and_read() == apply_distant_edit(
        add_comment_below_fix(conflicted_rebase.resolution)
    )


@pytest.mark.parametrize("is_edited", [False, True])
def test_abort_restores_unedited_diffs(conflicted_rebase, is_edited):
    conflicted_rebase.run_rebase(expect=1)
    if is_edited:
        conflicted_rebase.before["3-other.patch"] = (
            b"Mine.\n" + conflicted_rebase.read_diffs()["3-other.patch"]
        )
        conflicted_rebase.save_diff("3-other", conflicted_rebase.before["3-other.patch"])
    aborted = run_cli_json("rebase", "--abort", "--patches", conflicted_rebase.patches)
    assert aborted["kept" if is_edited else "restored"] == [
        str(conflicted_rebase.patches / "3-other.patch")
    ]
    assert conflicted_rebase.read_diffs() == conflicted_rebase.before
    assert not (conflicted_rebase.patches / ".kpatch-rebase").exists()


def test_corrupt_state_changes_nothing(conflicted_rebase):
    conflicted_rebase.run_rebase(expect=1)
    texts = conflicted_rebase.read_diffs()
    (conflicted_rebase.patches / ".kpatch-rebase/state.json").write_text("[")
    assert "is corrupt" in run_cli(*conflicted_rebase.command, expect=2).stderr
    assert conflicted_rebase.read_diffs() == texts


@pytest.mark.parametrize(
    ("phase", "fault"),
    [("start", "kill"), ("continue", "kill"), ("continue", "full-disk"), ("abort", "kill")],
)
@pytest.mark.long
def test_recovers_from_fault_at_any_step(conflicted_rebase, phase, fault, monkeypatch):
    # Cache the git merges. Otherwise, most fault injection steps would hit git's temporary files,
    # which do not matter.
    monkeypatch.setattr(merge, "_run_git_merge", cache(merge._run_git_merge))
    command = conflicted_rebase.command
    if phase != "start":
        conflicted_rebase.run_rebase(expect=1)
        conflicted_rebase.get_conflict_path("1-fix").write_text(conflicted_rebase.resolution)
    if phase == "abort":
        command = ["rebase", "--abort", "--patches", conflicted_rebase.patches]
    initial_copy = shutil.copytree(conflicted_rebase.patches, conflicted_rebase.root / "start")
    initial_diffs = conflicted_rebase.read_diffs()
    run_cli(*command, expect=None)
    final_diffs = conflicted_rebase.read_diffs()
    assert initial_diffs != final_diffs
    action, _, repeats = FAULTS[fault]
    for step in itertools.count():
        shutil.rmtree(conflicted_rebase.patches)
        shutil.copytree(initial_copy, conflicted_rebase.patches)
        outcome = run_with_fault(command, step, action, repeats)
        if outcome == NEVER_REACHED:
            break
        assert all(
            conflicted_rebase.read_diffs()[name] in (initial_diffs[name], final_diffs[name])
            for name in initial_diffs
        ), step
        retry_result = run_cli(*command, expect=None)
        assert conflicted_rebase.read_diffs() == final_diffs, (step, retry_result.output)
        if phase == "start":
            assert "<<<<<<<" in conflicted_rebase.get_conflict_path("1-fix").read_text()
            run_cli("rebase", "--abort", "--patches", conflicted_rebase.patches)
            assert conflicted_rebase.read_diffs() == initial_diffs, step
        assert sorted(path.name for path in conflicted_rebase.patches.iterdir()) == sorted(
            initial_diffs
        ), step
    assert step > 5
