"""Tests for `kpatch rebase`, mostly with diffs that merge without conflicts."""

import os
import subprocess

import pytest

from tests.kpatch.helpers import run_cli, run_cli_json
from tests.kpatch.stacks.rebase_fixture import (
    CACHE_PATH,
    COUNTER_PATH,
    EXCEPTIONS_PATH,
    NEW_RELEASE,
    OLD_RELEASE,
    apply_conflicting_edit,
    apply_distant_edit,
    apply_fix,
    apply_nearby_edit,
    make_git_diff,
    read_release_file,
    replace_once,
    write_file,
)

MAIL_TEMPLATE = (
    "From {n:040} Mon Sep 17 00:00:00 2001\nFrom: A <a@example.com>\nSubject: [PATCH {n}/2] {title}"
    "\n\nWhy.\n---\n vllm/utils/counter.py | 2 +-\n 1 file changed\n\n{diff}-- \n2.39.5\n\n"
)


def apply_dependent_edit(text):
    return replace_once(text, "abs(num)", "abs(num) * 2")


def test_refreshed_unchanged_and_upstream_results(rebase_fixture):
    def apply_backport(text):
        return replace_once(text, "import threading\n", "import threading\nimport time\n")

    rebase_fixture.create_diff(
        "a-refreshed", apply_fix, header="Why it exists.\n\nBase: 0.27.1\n\n"
    ).chmod(0o664)
    rebase_fixture.create_diff(
        "b-unchanged", lambda text: text + "MORE = 1\n", path=EXCEPTIONS_PATH
    )
    rebase_fixture.create_diff("c-upstream", apply_backport)
    rebase_fixture.edit_upstream(lambda text: apply_backport(apply_nearby_edit(text)))
    before = rebase_fixture.read_diffs()
    assert list(rebase_fixture.run_rebase().values()) == ["refreshed", "unchanged", "upstream"]
    after = rebase_fixture.read_diffs()
    assert after.pop("a-refreshed.patch").startswith(b"Why it exists.\n\nBase: 0.28.0\n\ndiff ")
    assert after.items() < before.items()
    assert (rebase_fixture.patches / "a-refreshed.patch").stat().st_mode & 0o777 == 0o664
    assert sorted(os.listdir(rebase_fixture.patches)) == sorted(before)
    assert rebase_fixture.apply_and_read() == apply_fix(
        apply_backport(apply_nearby_edit(rebase_fixture.counter_source))
    )
    subprocess.run(
        ["git", "apply", rebase_fixture.patches / "a-refreshed.patch"],
        cwd=rebase_fixture.new,
        check=True,
    )


def test_rebase_of_dependent_diffs_is_idempotent(rebase_fixture):
    rebase_fixture.create_diff("1", apply_fix)
    rebase_fixture.create_diff("2", apply_dependent_edit, base_edit=apply_fix)
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"1": "refreshed", "2": "refreshed"}
    rebased_diffs = rebase_fixture.read_diffs()
    assert rebase_fixture.run_rebase() == {"1": "unchanged", "2": "unchanged"}
    assert rebase_fixture.read_diffs() == rebased_diffs
    assert rebase_fixture.apply_and_read() == apply_dependent_edit(
        apply_fix(apply_nearby_edit(rebase_fixture.counter_source))
    )


@pytest.mark.parametrize("rebased_id", ["1", "2"])
def test_partially_rebased_stack(rebase_fixture, rebased_id):
    rebase_fixture.create_diff(
        "1", apply_fix, base_edit=apply_nearby_edit if rebased_id == "1" else str
    )
    rebase_fixture.create_diff(
        "2",
        apply_dependent_edit,
        base_edit=lambda text: apply_fix(apply_nearby_edit(text) if rebased_id == "2" else text),
    )
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {
        patch_id: "unchanged" if patch_id == rebased_id else "refreshed" for patch_id in "12"
    }
    assert rebase_fixture.apply_and_read() == apply_dependent_edit(
        apply_fix(apply_nearby_edit(rebase_fixture.counter_source))
    )


def test_upstream_backport_gets_new_context(rebase_fixture):
    rebase_fixture.create_diff("fix", apply_fix, header="A backport.\n")
    rebase_fixture.edit_upstream(lambda text: apply_fix(apply_nearby_edit(text)))
    assert rebase_fixture.run_rebase() == {"fix": "upstream"}
    assert rebase_fixture.read_diffs()["fix.patch"].startswith(b"A backport.\n")
    status = run_cli_json(
        "status", "--path", rebase_fixture.new, "--patches", rebase_fixture.patches, "--no-builtin"
    )
    assert status["patches"][0]["status"] == "upstream"


def test_drops_upstream_section(rebase_fixture):
    extra_diff = make_git_diff(
        EXCEPTIONS_PATH,
        read_release_file(EXCEPTIONS_PATH),
        read_release_file(EXCEPTIONS_PATH) + "MORE = 1\n",
    )
    rebase_fixture.save_diff(
        "both",
        make_git_diff(
            COUNTER_PATH, rebase_fixture.counter_source, apply_fix(rebase_fixture.counter_source)
        )
        + extra_diff,
    )
    rebase_fixture.edit_upstream(lambda text: apply_fix(apply_nearby_edit(text)))
    assert rebase_fixture.run_rebase() == {"both": "refreshed"}
    assert COUNTER_PATH.encode() not in rebase_fixture.read_diffs()["both.patch"]
    assert rebase_fixture.apply_and_read(EXCEPTIONS_PATH).endswith("MORE = 1\n")


def test_preserves_commit_series(rebase_fixture):
    first = make_git_diff(
        COUNTER_PATH, rebase_fixture.counter_source, apply_fix(rebase_fixture.counter_source)
    )
    second = make_git_diff(
        COUNTER_PATH,
        apply_fix(rebase_fixture.counter_source),
        apply_dependent_edit(apply_fix(rebase_fixture.counter_source)),
    )
    series = MAIL_TEMPLATE.format(n=1, title="First", diff=first) + MAIL_TEMPLATE.format(
        n=2, title="Next", diff=second
    )
    path = rebase_fixture.save_diff("series", series)
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"series": "refreshed"}
    assert rebase_fixture.apply_and_read() == apply_dependent_edit(
        apply_fix(apply_nearby_edit(rebase_fixture.counter_source))
    )
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-C", rebase_fixture.new]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Stock"], ["am", path]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    log = subprocess.check_output([*git, "log", "--format=%s"], text=True)
    assert log.split() == ["Next", "First", "Stock"]


def test_preserves_unrelated_sections(rebase_fixture):
    other_sections = [
        make_git_diff(path, "a\nb\nc\n", "a\nB\nc\n")
        for path in ("tests/test_x.py", "setup.py", "src/transformers/utils/logging.py")
    ]
    vllm_section = make_git_diff(
        COUNTER_PATH, rebase_fixture.counter_source, apply_fix(rebase_fixture.counter_source)
    )
    path = rebase_fixture.save_diff(
        "mixed", "".join([other_sections[0], vllm_section, *other_sections[1:]])
    )
    other_path = rebase_fixture.save_diff("other", other_sections[2])
    rebase_fixture.create_diff("then", apply_dependent_edit, base_edit=apply_fix)
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {
        "mixed": "refreshed",
        "other": "unchanged",
        "then": "refreshed",
    }
    assert path.read_text().startswith(other_sections[0])
    assert path.read_text().endswith("".join(other_sections[1:]))
    assert "num: int = 2" in path.read_text()
    assert other_path.read_text() == other_sections[2]


def test_rebases_other_package(rebase_fixture):
    for root in (rebase_fixture.old, rebase_fixture.new):
        write_file(root, "aiter/__init__.py", "")
        write_file(root, "aiter/counter.py", rebase_fixture.counter_source)
    rebase_fixture.create_diff("fix", apply_fix, path="aiter/counter.py")
    rebase_fixture.edit_upstream(apply_nearby_edit, "aiter/counter.py")
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read("aiter/counter.py") == apply_fix(
        apply_nearby_edit(rebase_fixture.counter_source)
    )


def test_preserves_path_style_and_line_endings(rebase_fixture):
    diff = make_git_diff(
        "utils/counter.py", rebase_fixture.counter_source, apply_fix(rebase_fixture.counter_source)
    ).partition("\n")[2]
    path = rebase_fixture.save_diff("fix", f"Grüße.\n{diff}".replace("\n", "\r\n"))
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    text = path.read_bytes()
    assert text.startswith("Grüße.\r\n--- a/utils/counter.py\r\n".encode())
    assert text.count(b"\n") == text.count(b"\r\n")
    assert rebase_fixture.apply_and_read() == apply_fix(
        apply_nearby_edit(rebase_fixture.counter_source)
    )


def test_release_with_different_line_endings(rebase_fixture):
    rebase_fixture.create_diff("fix", apply_fix)
    rebase_fixture.edit_upstream(lambda text: apply_nearby_edit(text).replace("\n", "\r\n"))
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read() == apply_fix(
        apply_nearby_edit(rebase_fixture.counter_source)
    ).replace("\n", "\r\n")


def test_zero_context_diff_gains_context(rebase_fixture):
    def insert_line(text):
        return replace_once(
            text, "self._value -= num\n", "self._value -= num\n            print(num)\n"
        )

    rebase_fixture.create_diff("bare", insert_line, context=0)
    rebase_fixture.edit_upstream(lambda text: "# One.\n# Two.\n" + text)
    assert rebase_fixture.run_rebase() == {"bare": "refreshed"}
    assert rebase_fixture.run_rebase() == {"bare": "unchanged"}
    assert rebase_fixture.apply_and_read() == "# One.\n# Two.\n" + insert_line(
        rebase_fixture.counter_source
    )


def test_duplicate_added_lines_are_not_upstream(rebase_fixture):
    def insert_line(text):
        return replace_once(
            text, "self.counter = 0\n", "self.counter = 0\n        self.counter += 1\n"
        )

    rebase_fixture.create_diff("bare", insert_line, context=0)
    rebase_fixture.edit_upstream(lambda text: "# One.\n" + text)
    assert rebase_fixture.run_rebase() == {"bare": "refreshed"}
    assert rebase_fixture.apply_and_read() == "# One.\n" + insert_line(
        rebase_fixture.counter_source
    )


def test_rejects_line_numbers_from_other_base(rebase_fixture):
    rebase_fixture.create_diff(
        "bare", lambda text: replace_once(text, "ing\n\n", "ing\nX = 1\n\n"), context=0
    )
    path = rebase_fixture.patches / "bare.patch"
    path.write_text("Base: 0.26.0\n" + path.read_text())
    assert rebase_fixture.run_rebase(expect=1) == {"bare": "conflict"}


@pytest.mark.parametrize("stub", [None, "from vllm.counting.atomic import *\n"])
def test_follows_renamed_file(rebase_fixture, stub):
    rebase_fixture.create_diff("fix", apply_fix)
    (rebase_fixture.new / COUNTER_PATH).unlink()
    if stub:
        write_file(rebase_fixture.new, COUNTER_PATH, stub)
    write_file(
        rebase_fixture.new,
        "vllm/counting/atomic.py",
        apply_nearby_edit(rebase_fixture.counter_source),
    )
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert "renamed" in rebase_fixture.get_reason("fix")
    assert rebase_fixture.apply_and_read("vllm/counting/atomic.py") == apply_fix(
        apply_nearby_edit(rebase_fixture.counter_source)
    )
    assert rebase_fixture.apply_and_read() == stub


@pytest.mark.parametrize("vendors", [("amd", "nvidia", "xpu"), ("amd", "xpu"), ("xpu",)])
@pytest.mark.parametrize("original_state", ["nothing", "changed", "rewritten"])
def test_copied_file_is_conflict(rebase_fixture, original_state, vendors):
    """The last copy is the most similar, and is the only one into which the diff would merge."""
    text = rebase_fixture.create_diff("fix", apply_fix).read_bytes()
    copies = [f"vllm/{vendor}/counter.py" for vendor in vendors]
    for copy in copies:
        write_file(
            rebase_fixture.new,
            copy,
            rebase_fixture.counter_source
            if copy == copies[-1]
            else apply_distant_edit(apply_conflicting_edit(rebase_fixture.counter_source)),
        )
    rebase_fixture.edit_upstream(
        apply_conflicting_edit
        if original_state == "changed"
        else lambda _: "class AtomicCounter:\n    pass\n"
    )
    if original_state == "nothing":
        (rebase_fixture.new / COUNTER_PATH).unlink()
    if (original_state, len(vendors)) == ("nothing", 1):
        assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
        return
    assert rebase_fixture.run_rebase(expect=1) == {"fix": "conflict"}
    assert rebase_fixture.read_diffs() == {"fix.patch": text}
    problem = rebase_fixture.get_conflict("fix")["problem"]
    assert "renamed" not in problem
    assert all(str(rebase_fixture.get_conflict_path("fix", copy)) in problem for copy in copies)
    assert (
        rebase_fixture.get_conflict_path("fix", copies[-1]).read_text()
        == rebase_fixture.counter_source
    )


def test_follows_similar_renamed_files(rebase_fixture):
    sibling = apply_distant_edit(apply_nearby_edit(rebase_fixture.counter_source))
    write_file(rebase_fixture.old, "vllm/utils/sibling.py", sibling)
    write_file(rebase_fixture.new, "vllm/moved/sibling.py", sibling)
    write_file(rebase_fixture.new, "vllm/moved/counter.py", rebase_fixture.counter_source)
    (rebase_fixture.new / COUNTER_PATH).unlink()
    rebase_fixture.create_diff("fix", apply_fix)
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read("vllm/moved/counter.py") == apply_fix(
        rebase_fixture.counter_source
    )


@pytest.mark.long
def test_vendor_copies_in_real_releases(rebase_fixture):
    path = "vllm/model_executor/models/qwen3_5.py"
    copies = [f"vllm/models/qwen3_5/{vendor}/model.py" for vendor in ("amd", "nvidia", "xpu")]
    before, new_source, xpu = (
        read_release_file(path, "0.28.0"),
        read_release_file(path, "0.35.0"),
        read_release_file(copies[2], "0.35.0"),
    )
    lines = [line for line in before.splitlines(True) if before.count(line) == 1 and line in xpu]
    copy_only_line = next(line for line in lines if line not in new_source)
    for name, line in (("lost", copy_only_line), ("stays", lines[0])):
        rebase_fixture.save_diff(
            name, make_git_diff(path, before, replace_once(before, line, f"{line[:-1]}  # Ours.\n"))
        )
    report = run_cli_json(
        "rebase", "0.28.0", "0.35.0", "--patches", rebase_fixture.patches, "--no-builtin", expect=1
    )
    conflicting_patch, unchanged_patch = report["patches"]
    assert (conflicting_patch["status"], unchanged_patch["status"]) == ("conflict", "unchanged")
    (conflict,), (warning,) = conflicting_patch["conflicts"], report["warnings"]
    assert conflict["path"] == path
    assert all(copy in conflict["problem"] and copy in warning for copy in copies)


def test_diff_with_rename_add_and_delete(rebase_fixture):
    hunks = make_git_diff(
        COUNTER_PATH, rebase_fixture.counter_source, apply_fix(rebase_fixture.counter_source)
    ).split("\n", 3)[3]
    rebase_fixture.save_diff(
        "all",
        f"diff --git a/{COUNTER_PATH} b/vllm/count.py\nrename from {COUNTER_PATH}\n"
        "rename to vllm/count.py\n"
        f"--- a/{COUNTER_PATH}\n+++ b/vllm/count.py\n{hunks}"
        + make_git_diff("vllm/added.py", "", "ADDED = 1\n")
        + make_git_diff(CACHE_PATH, read_release_file(CACHE_PATH), ""),
    )
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"all": "refreshed"}
    paths = ("vllm/count.py", "vllm/added.py", COUNTER_PATH, CACHE_PATH)
    assert list(map(rebase_fixture.apply_and_read, paths)) == [
        apply_fix(apply_nearby_edit(rebase_fixture.counter_source)),
        "ADDED = 1\n",
        None,
        None,
    ]


def test_code_moved_within_file_is_no_conflict(rebase_fixture):
    def swap_classes(text):
        top, first, second = text.split("\n\nclass ")
        return "\n\nclass ".join([top, second, first])

    def edit_increment(text):
        return replace_once(text, "self.counter += 1", "self.counter += 2")

    rebase_fixture.create_diff("fix", edit_increment)
    rebase_fixture.edit_upstream(swap_classes)
    assert rebase_fixture.run_rebase() == {"fix": "unchanged"}


def test_hunk_avoids_duplicate_code(rebase_fixture):
    """Only the duplicate still matches, so applying the old diff would patch the wrong class."""
    duplicate_class = rebase_fixture.counter_source[
        rebase_fixture.counter_source.index("class AtomicCounter") :
    ].replace("Atomic", "Other", 1)
    write_file(rebase_fixture.old, COUNTER_PATH, rebase_fixture.counter_source + duplicate_class)
    write_file(
        rebase_fixture.new,
        COUNTER_PATH,
        apply_nearby_edit(rebase_fixture.counter_source) + duplicate_class,
    )
    rebase_fixture.create_diff(
        "fix", lambda _: apply_fix(rebase_fixture.counter_source) + duplicate_class
    )
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert (
        rebase_fixture.apply_and_read()
        == apply_fix(apply_nearby_edit(rebase_fixture.counter_source)) + duplicate_class
    )


def test_unbound_name_is_conflict(rebase_fixture):
    rebase_fixture.create_diff(
        "fix", lambda text: replace_once(text, "+= num\n", "+= threading.active_count()\n")
    )
    rebase_fixture.edit_upstream(
        lambda text: text.replace("import threading", "from threading import Lock")
    )
    rebase_fixture.edit_upstream(lambda text: replace_once(text, "threading.Lock", "Lock"))
    assert (
        rebase_fixture.run_rebase(expect=1)
        == rebase_fixture.continue_rebase(expect=1)
        == {"fix": "conflict"}
    )
    assert "`threading` is read, but not bound" in rebase_fixture.get_conflict("fix")["problem"]
    resolution = replace_once(
        rebase_fixture.get_conflict_path("fix").read_text(),
        "from threading",
        "import threading\nfrom threading",
    )
    rebase_fixture.get_conflict_path("fix").write_text(resolution)
    assert rebase_fixture.continue_rebase() == {"fix": "refreshed"}
    assert rebase_fixture.apply_and_read() == resolution


def test_applies_modules_without_rewriting_them(rebase_fixture):
    module = rebase_fixture.patches / "a-module.py"
    text = (
        "def edit(tree):\n"
        "    tree.module('utils/counter.py').statement('self._value += num')"
        ".replace('self._value += abs(num)')\n"
    )
    module.write_text(text)
    rebase_fixture.create_diff("b-diff", apply_dependent_edit, base_edit=apply_fix)
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"a-module": "unchanged", "b-diff": "refreshed"}
    assert rebase_fixture.apply_and_read() == apply_dependent_edit(
        apply_fix(apply_nearby_edit(rebase_fixture.counter_source))
    )
    (rebase_fixture.patches / "b-diff.patch").unlink()
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    assert rebase_fixture.run_rebase(expect=1) == {"a-module": "conflict"}
    assert module.read_text() == text
    assert not rebase_fixture.report["in_progress"]


def test_preserves_symlink_to_diff(rebase_fixture):
    link_target = rebase_fixture.create_diff("fix", apply_fix).rename(
        rebase_fixture.root / "kept-elsewhere"
    )
    (rebase_fixture.patches / "fix.patch").symlink_to(link_target)
    rebase_fixture.edit_upstream(apply_nearby_edit)
    assert rebase_fixture.run_rebase() == {"fix": "refreshed"}
    assert (rebase_fixture.patches / "fix.patch").is_symlink()
    assert "num: int = 2" in link_target.read_text()


def test_same_file_name_in_two_directories(rebase_fixture):
    for name, edit in (("a", apply_fix), ("b", apply_distant_edit)):
        write_file(
            rebase_fixture.root,
            f"mods/{name}/fix.patch",
            make_git_diff(
                COUNTER_PATH, rebase_fixture.counter_source, edit(rebase_fixture.counter_source)
            ),
        )
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    command = [
        "rebase",
        rebase_fixture.old,
        rebase_fixture.new,
        "--patches",
        rebase_fixture.root / "mods/*",
        "--no-builtin",
    ]
    first, second = run_cli_json(*command, expect=1)["patches"]
    assert (first["status"], second["status"]) == ("conflict", "unchanged")
    write_file(
        rebase_fixture.root, first["conflicts"][0]["file"], apply_fix(rebase_fixture.counter_source)
    )
    assert run_cli_json(*command)["patches"][0]["status"] == "refreshed"


def test_renamed_file_in_real_releases(rebase_fixture):
    renamed = "vllm/entrypoints/serve/utils/error_response.py"
    before = read_release_file(renamed)
    rebase_fixture.save_diff("fix", make_git_diff(renamed, before, before + "\n\nTEAM = 1\n"))
    report = run_cli_json(
        "rebase", OLD_RELEASE, NEW_RELEASE, "--patches", rebase_fixture.patches, "--no-builtin"
    )
    assert report["patches"][0]["status"] == "refreshed"
    assert (
        b"b/vllm/entrypoints/serve/exception_handling/error_"
        in rebase_fixture.read_diffs()["fix.patch"]
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([OLD_RELEASE], "two releases"),
        (["--continue"], "No rebase is in progress"),
        (["--abort"], "No rebase is in progress"),
        (["--abort", "--continue"], "mutually exclusive"),
        ([OLD_RELEASE, "next"], "not a release"),
    ],
)
def test_rejects_invalid_arguments(rebase_fixture, arguments, expected_message):
    rebase_fixture.create_diff("fix", apply_fix)
    assert (
        expected_message
        in run_cli("rebase", *arguments, "--patches", rebase_fixture.patches, expect=2).stderr
    )


def test_reports_missing_git(rebase_fixture, monkeypatch):
    text = rebase_fixture.create_diff("fix", apply_fix).read_bytes()
    rebase_fixture.edit_upstream(apply_nearby_edit)
    monkeypatch.setenv("PATH", "")
    assert "needs git" in run_cli(*rebase_fixture.command, expect=2).stderr
    assert rebase_fixture.read_diffs() == {"fix.patch": text}
