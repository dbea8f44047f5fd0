"""Tests for `rebase --drop`, which removes a backport that upstream has in a different form."""

import pytest

from tests.kpatch.helpers import run_cli
from tests.kpatch.stacks.rebase_fixture import (
    EXCEPTIONS_PATH,
    apply_conflicting_edit,
    apply_distant_edit,
    apply_fix,
    replace_once,
)
from tests.kpatch.stacks.test_rebase_conflicts import add_comment_below_fix


def drop_diffs(rebase_fixture, *ids, expect=0):
    options = [word for patch_id in ids for word in ("--drop", patch_id)]
    return rebase_fixture.continue_rebase(*options, expect=expect)


@pytest.mark.parametrize("header", ["", "Requires: backport\n", "# Requires: backport.patch\r\n"])
def test_dependents_merge_with_upstream_version(rebase_fixture, header):
    text = rebase_fixture.create_diff("backport", apply_fix).read_bytes()
    rebase_fixture.create_diff(
        "next", add_comment_below_fix, base_edit=apply_fix, header=f"Why.\n{header}"
    )
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    assert rebase_fixture.run_rebase(expect=1) == {"backport": "conflict", "next": "waiting"}
    assert drop_diffs(rebase_fixture, "backport") == {"backport": "upstream", "next": "refreshed"}
    assert sorted(path.name for path in rebase_fixture.patches.iterdir()) == [
        "_backport.patch",
        "next.patch",
    ]
    assert rebase_fixture.read_diffs()["_backport.patch"] == text
    assert rebase_fixture.read_diffs()["next.patch"].startswith(b"Why.\ndiff ")
    assert rebase_fixture.apply_and_read() == add_comment_below_fix(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )


@pytest.mark.parametrize("final_action", ["continue", "abort"])
def test_drop_persists_during_conflict(rebase_fixture, final_action):
    rebase_fixture.create_diff("backport", apply_fix)
    rebase_fixture.create_diff(
        "next", lambda text: replace_once(text, "abs(num)", "abs(num) * 2"), base_edit=apply_fix
    )
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    before = rebase_fixture.read_diffs()
    rebase_fixture.run_rebase(expect=1)
    assert drop_diffs(rebase_fixture, "backport", expect=1) == {
        "backport": "upstream",
        "next": "conflict",
    }
    assert (
        "=======\n            self._value += int(num)\n"
        in rebase_fixture.get_conflict_path("next").read_text()
    )
    if final_action == "abort":
        run_cli("rebase", "--abort", "--patches", rebase_fixture.patches)
        assert rebase_fixture.read_diffs() == before
        return
    resolution = replace_once(
        apply_conflicting_edit(rebase_fixture.counter_source), "int(num)", "int(num) * 2"
    )
    rebase_fixture.get_conflict_path("next").write_text(resolution)
    assert rebase_fixture.continue_rebase() == {"backport": "upstream", "next": "refreshed"}
    assert rebase_fixture.apply_and_read() == resolution


def test_dependent_inherits_order_and_requirements(rebase_fixture):
    def apply_dependent_edit(text):
        return add_comment_below_fix(replace_once(text, "start: int = 1", "start: int = 2"))

    rebase_fixture.create_diff(
        "a-top",
        apply_dependent_edit,
        base_edit=lambda text: apply_fix(apply_distant_edit(text)),
        header="Requires: z-backport\n",
    )
    rebase_fixture.create_diff("b-errors", lambda text: text + "MORE = 1\n", path=EXCEPTIONS_PATH)
    rebase_fixture.create_diff("m-far", apply_distant_edit)
    rebase_fixture.create_diff("z-backport", apply_fix, header="Requires: b-errors\n")
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    assert rebase_fixture.run_rebase("--drop", "z-backport")["a-top"] == "refreshed"
    assert rebase_fixture.read_diffs()["a-top.patch"].startswith(
        b"Requires: b-errors\nAfter: m-far\n"
    )
    assert rebase_fixture.apply_and_read() == apply_dependent_edit(
        apply_distant_edit(apply_conflicting_edit(rebase_fixture.counter_source))
    )


def test_use_of_dropped_name_is_conflict(rebase_fixture):
    def apply_backport(text):
        return replace_once(text, "import threading\n", "import threading\n\nSTEP = 1\n")

    rebase_fixture.create_diff("backport", apply_backport)
    rebase_fixture.create_diff(
        "next", lambda text: replace_once(text, "+= num", "+= num * STEP"), base_edit=apply_backport
    )
    assert rebase_fixture.run_rebase("--drop", "backport", expect=1)["next"] == "conflict"
    assert "`STEP`" in rebase_fixture.get_conflict("next")["problem"]


def test_dependent_module_blocks_rebase(rebase_fixture):
    rebase_fixture.create_diff("backport", apply_fix)
    module, edit = (
        rebase_fixture.patches / "module.py",
        "def edit(tree):\n    tree.add('x.py', '')\n",
    )
    module.write_text(f"REQUIRES = ('backport',)\n{edit}")
    assert rebase_fixture.run_rebase("--drop", "backport", expect=1)["module"] == "conflict"
    assert rebase_fixture.report["in_progress"]
    module.write_text(edit)
    assert rebase_fixture.continue_rebase() == {"backport": "upstream", "module": "unchanged"}
    assert rebase_fixture.apply_and_read() == rebase_fixture.counter_source


def test_empty_resolution_updates_dependents(rebase_fixture):
    rebase_fixture.create_diff("backport", apply_fix)
    rebase_fixture.create_diff(
        "next", add_comment_below_fix, base_edit=apply_fix, header="Requires: backport\n"
    )
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    rebase_fixture.run_rebase(expect=1)
    rebase_fixture.get_conflict_path("backport").write_text(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )
    assert rebase_fixture.continue_rebase() == {"backport": "upstream", "next": "refreshed"}
    assert rebase_fixture.apply_and_read() == add_comment_below_fix(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )


def test_invalid_arguments_change_nothing(rebase_fixture):
    rebase_fixture.create_diff("backport", apply_fix)
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    rebase_fixture.run_rebase(expect=1)
    command = ["rebase", "--patches", rebase_fixture.patches, "--drop"]
    assert "Did you mean `backport`" in run_cli(*command, "backprt", "--continue", expect=2).stderr
    assert "not a diff" in run_cli(*command, "kimi-parsers", "--continue", expect=2).stderr
    assert "mutually exclusive" in run_cli(*command, "backport", "--abort", expect=2).stderr
    assert rebase_fixture.continue_rebase(expect=1) == {"backport": "conflict"}
