"""Tests for `Partial: yes` and `--allow-partial`."""

import pytest

from tests.kpatch.native_planning.fixture import (
    LIMITS_PATH,
    NATIVE_DIFF,
    NEXT_VERSION,
    PYTHON_DIFF,
    SCHEMA_DIFF,
    make_source_diff,
)
from tests.kpatch.native_planning.test_commands import DEPENDENT_DIFF, remove_sources, run_rebase
from tests.kpatch.stacks.rebase_fixture import make_git_diff

REQUIREMENTS_DIFF = make_git_diff("requirements/common.txt", "a\n", "b\n")
CMAKE_DIFF = make_git_diff("CMakeLists.txt", "a\n", "b\n")


def test_header_allows_only_its_diff(native):
    native.save_diff("fix", f"# Partial: yes\n{REQUIREMENTS_DIFF}{PYTHON_DIFF}")
    assert "without its part for requirements/common.txt" in native.run_command("apply").stderr
    new_file_diff = make_git_diff("vllm/new.py", "", "x = 1\n")
    for header in ("", "Partial: no\n", "Partial: yes, as discussed\n"):
        native.save_diff("other", header + REQUIREMENTS_DIFF + new_file_diff)
        assert "other.patch" in native.run_command("apply", expect=2).stderr


@pytest.mark.parametrize("header", ["", "Partial: yes\n"])
def test_add_writes_header_once(native, header):
    (native.root / "fix.diff").write_text(header + CMAKE_DIFF + PYTHON_DIFF)
    native.run_command("add", native.root / "fix.diff", "--allow-partial")
    assert (native.patches / "fix.patch").read_text().count("Partial: yes\n") == 1
    assert native.get_states() == {"fix": "pending"}


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    "diff",
    [NATIVE_DIFF + CMAKE_DIFF, NATIVE_DIFF + SCHEMA_DIFF, DEPENDENT_DIFF],
    ids=["cmake", "refusal", "drift"],
)
def test_leaves_out_entire_native_part(native, diff, is_global):
    native.save_diff("fix", ("" if is_global else "Partial: yes\n") + diff + PYTHON_DIFF)
    options = ["--allow-partial"] * is_global
    assert "is applied without its part for csrc/" in native.run_command("apply", *options).stderr
    assert (native.builds, native.get_results(*options)["fix"]["files"]) == ([], [LIMITS_PATH])
    if native.requested_paths:
        remove_sources(native)
    native.run_command("diff", "--exit-code", *options)


def test_builds_other_diffs(native):
    native.save_diff("a", f"Partial: yes\n{NATIVE_DIFF}{SCHEMA_DIFF}{PYTHON_DIFF}")
    native.save_diff("b", f"Partial: yes\n{make_source_diff('= 7', '= 70')}{REQUIREMENTS_DIFF}")
    native.apply_patches()
    ((_, changes),) = native.builds
    (content,) = changes.values()
    assert (b"first = 1;" in content, b"last = 70;" in content) == (True, True)


def test_missing_architecture_is_not_left_out(native):
    native.save_diff("fix", NATIVE_DIFF + PYTHON_DIFF)
    stderr_text = native.run_command("apply", "--allow-partial", expect=2).stderr
    assert "delete its sections for csrc/" in stderr_text
    assert native.read_file(LIMITS_PATH) == "LIMIT = 1\n"


def test_native_only_diff_is_still_drift(native):
    native.save_diff("fix", f"Partial: yes\n{DEPENDENT_DIFF}")
    assert native.get_states(expect=1) == {"fix": "drift"}


def test_rebase_copies_unfitting_native_part_only_if_partial(native):
    native.publish_sdist(NEXT_VERSION)
    native.save_diff("fix", DEPENDENT_DIFF + PYTHON_DIFF)
    assert run_rebase(native, expect=1) == {"fix": "conflict"}
    assert run_rebase(native, "--allow-partial") == {"fix": "unchanged"}
