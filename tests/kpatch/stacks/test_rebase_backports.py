"""Tests for backports that landed between FROM and TO, with made-up releases and commits."""

import shlex
import shutil

import pytest

from kpatch.errors import KpatchError
from kpatch.operations.rebase import run
from kpatch.paths import compute_git_hash
from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.helpers import run_cli, snapshot_directory
from tests.kpatch.stacks.rebase_fixture import make_git_diff, write_file

PATH = "vllm/limits.py"
HEADER = "Source: https://github.com/vllm-project/vllm/pull/123\n\n"


def build_source(expression):
    return f"def get_limit(count):\n    size = 1\n    return {expression}\n"


STOCK, FIXED = build_source("count"), build_source("abs(count)")
EXTENDED, REWRITTEN = build_source("abs(count) * size"), build_source("count * size")
FIX = ("Fix negative limits (#123)", FIXED)
REVERT = ('Revert "Fix negative limits" (#130)', STOCK)
EXTEND, REWRITE = ("Scale limits (#140)", EXTENDED), ("Scale limits (#140)", REWRITTEN)


@pytest.fixture
def upgrade(rebase_fixture, monkeypatch):
    """A backport from 0.30.0 to 0.33.0. `releases` has the releases between them."""
    rebase_fixture.releases, rebase_fixture.fetched = {"0.31.0": STOCK, "0.32.0": STOCK}, []
    fetch_release = run.fetch_release

    def write_release(root, version, source):
        write_file(root, "vllm/__init__.py", "")
        write_file(root, "vllm/_version.py", f"__version__ = '{version}'\n")
        write_file(root, PATH, source)
        return root

    def fetch_fake_release(release, progress):
        if release not in ("0.31.0", "0.32.0"):
            return fetch_release(release, progress)
        rebase_fixture.fetched.append(release)
        if release not in rebase_fixture.releases:
            raise KpatchError("The index is unreachable.")
        return write_release(
            rebase_fixture.root / release, release, rebase_fixture.releases[release]
        )

    monkeypatch.setattr(run, "fetch_release", fetch_fake_release)
    write_release(rebase_fixture.old, "0.30.0", STOCK)
    write_release(rebase_fixture.new, "0.33.0", EXTENDED)
    rebase_fixture.save_diff("fix", HEADER + make_git_diff(PATH, STOCK, FIXED))
    return rebase_fixture


def create_repository(upgrade, *history):
    """Commit each (message, source) of `history` after v0.30.0. A string is a tag."""
    directory = upgrade.root / "clone"
    write_file(directory, "vllm/__init__.py", "")
    run_git(directory, "init", "-q")
    for entry in (("Start", STOCK), "v0.30.0", *history):
        if isinstance(entry, str):
            run_git(directory, "tag", entry)
        else:
            write_file(directory, PATH, entry[1])
            write_file(upgrade.new, PATH, entry[1])
            run_git(directory, "add", ".")
            run_git(directory, "commit", "-q", "--allow-empty", "-m", entry[0])
    return directory


@pytest.mark.parametrize(
    ("first", "second", "last", "status", "reason"),
    [
        (FIXED, EXTENDED, EXTENDED, "upstream", "0.31.0 has this change; disabled"),
        (STOCK, FIXED, EXTENDED, "upstream", "0.32.0 has this change; disabled"),
        (FIXED, FIXED, "LIMIT = 1\n", "upstream", "0.32.0 has this change; disabled"),
        (STOCK, EXTENDED, EXTENDED, "conflict", f"in {PATH}"),
        (FIXED, STOCK, EXTENDED, "conflict", "0.31.0 has this change, but"),
        (FIXED, FIXED, REWRITTEN, "conflict", "0.32.0 has this change, but 0.33.0 may have rev"),
        (FIXED, FIXED, STOCK.replace("1", "abs(1)"), "conflict", "0.32.0 has this change, but"),
    ],
)
def test_searches_releases_between(upgrade, first, second, last, status, reason):
    upgrade.releases = {"0.31.0": first, "0.32.0": second}
    write_file(upgrade.new, PATH, last)
    assert upgrade.run_rebase(expect=int(status == "conflict")) == {"fix": status}
    assert upgrade.get_reason("fix").startswith(reason)
    assert (upgrade.patches / "_fix.patch").exists() == (status == "upstream")


def test_follows_rename_into_release_between(upgrade, monkeypatch):
    fetch_release = run.fetch_release

    def fetch_renamed_release(release, progress):
        root = fetch_release(release, progress)
        if release == "0.32.0":
            (root / PATH).rename(root / "vllm/bounds.py")
        return root

    monkeypatch.setattr(run, "fetch_release", fetch_renamed_release)
    upgrade.releases["0.32.0"] = FIXED
    assert upgrade.run_rebase() == {"fix": "upstream"}


def test_unavailable_release_ends_search(upgrade):
    upgrade.releases = {"0.31.0": FIXED}
    assert upgrade.run_rebase(expect=1) == {"fix": "conflict"}
    assert "Cannot search vLLM 0.32.0" in upgrade.report["warnings"][0]


def test_own_diff_fetches_no_release(upgrade):
    upgrade.save_diff("fix", make_git_diff(PATH, STOCK, FIXED))
    assert upgrade.run_rebase(expect=1) == {"fix": "conflict"}
    assert upgrade.fetched == []


@pytest.mark.parametrize(
    ("history", "status", "reason"),
    [
        ([FIX, EXTEND, "v0.33.0"], "upstream", "v0.33.0 contains commit"),
        ([FIX, REWRITE, "v0.33.0"], "upstream", "(#123)"),
        ([FIX, "v0.31.0", EXTEND], "upstream", "v0.31.0 contains commit"),
        ([FIX, "v0.31.0", REWRITE], "conflict", "may have reverted it"),
        ([FIX, "v0.31.0", REVERT, EXTEND], "conflict", "(#130) reverted it"),
        ([FIX, REVERT, EXTEND, "v0.33.0"], "conflict", "(#130) reverted it"),
        ([FIX, ("Revert a hack (#131)", STOCK), EXTEND, "v0.33.0"], "conflict", "(#131) reverted"),
        ([FIX, EXTEND, ("Revert #123 (#150)", REWRITTEN), "v0.33.0"], "conflict", "(#150) rev"),
        ([FIX, EXTEND, ("Revert #1234 (#150)", REWRITTEN), "v0.33.0"], "upstream", "(#123)"),
        ([FIX, REVERT, ("Reland #123 (#135)", FIXED), EXTEND, "v0.33.0"], "upstream", "(#135)"),
        ([FIX, REVERT, ("Revert #130 (#135)", FIXED), EXTEND, "v0.33.0"], "upstream", "(#135)"),
        ([("Fix limits (#123)", EXTENDED), "v0.33.0"], "conflict", "but the diff differs"),
        ([REWRITE, "v0.33.0", FIX, "v0.34.0", REWRITE], "conflict", f"in {PATH}"),
    ],
)
def test_searches_repository(upgrade, history, status, reason):
    repository = create_repository(upgrade, *history)
    before = snapshot_directory(repository)
    results = upgrade.run_rebase("--repo", repository, expect=int(status == "conflict"))
    assert results == {"fix": status}
    assert reason in upgrade.get_reason("fix")
    assert snapshot_directory(repository) == before


def test_revert_in_repository_overrides_release(upgrade):
    upgrade.releases["0.32.0"] = FIXED
    repository = create_repository(upgrade, FIX, "v0.32.0", REVERT, EXTEND, "v0.33.0")
    assert upgrade.run_rebase("--repo", repository, expect=1) == {"fix": "conflict"}


@pytest.mark.parametrize("header", ["From HASH Mon Sep 17 00:00:00 2001\n", "#123 --output=x\n"])
def test_finds_commit_by_header(upgrade, header):
    repository = create_repository(upgrade, FIX, EXTEND, "v0.33.0")
    commit_hash = run_git(repository, "rev-parse", "HEAD~").decode().strip()
    upgrade.save_diff(
        "fix", header.replace("HASH", commit_hash) + make_git_diff(PATH, STOCK, FIXED)
    )
    assert upgrade.run_rebase("--repo", repository) == {"fix": "upstream"}
    assert commit_hash[:10] in upgrade.get_reason("fix")


@pytest.mark.parametrize(
    "edited_source", [build_source("abs(count) + 1"), FIXED + "LIMIT = 1\n", build_source("0")]
)
def test_edited_backport_is_not_upstream(upgrade, edited_source):
    """The diff keeps the pull request's header and blob hashes."""
    upgrade.releases["0.31.0"] = FIXED
    upgrade.releases["0.32.0"] = EXTENDED
    repository = create_repository(upgrade, FIX, EXTEND, "v0.33.0")
    index = f"index {compute_git_hash(STOCK.encode())}..{compute_git_hash(FIXED.encode())} 100644"
    text = make_git_diff(PATH, STOCK, edited_source).replace("\n", f"\n{index}\n", 1)
    upgrade.save_diff("fix", HEADER + text)
    assert upgrade.run_rebase("--repo", repository, expect=1) == {"fix": "conflict"}


def test_backport_with_other_package_is_not_upstream(upgrade):
    repository = create_repository(upgrade, FIX, EXTEND, "v0.33.0")
    other_section = make_git_diff("aiter/ops.py", "A = 1\n", "A = 2\n")
    upgrade.save_diff("fix", HEADER + make_git_diff(PATH, STOCK, FIXED) + other_section)
    assert upgrade.run_rebase("--repo", repository, expect=1) == {"fix": "conflict"}


def test_continue_remembers_repository(upgrade):
    repository = create_repository(upgrade, FIX, EXTEND, "v0.33.0")
    write_file(upgrade.old, "vllm/own.py", "A = 1\n")
    write_file(upgrade.new, "vllm/own.py", "A = 3\n")
    upgrade.save_diff("own", make_git_diff("vllm/own.py", "A = 1\n", "A = 2\n"))
    result = run_cli(*upgrade.command, "--repo", repository, expect=1)
    assert not upgrade.get_conflict_path("fix", PATH).exists()
    assert [line.split()[0] for line in result.stdout.splitlines()[-5:-2]] == [
        "PATCH",
        "fix",
        "own",
    ]
    upgrade.get_conflict_path("own", "vllm/own.py").write_text("A = 4\n")
    result = run_cli(*shlex.split(result.stderr.splitlines()[-1].partition("run: kpatch")[2]))
    assert "1 upstream, 1 refreshed" in result.stdout
    assert result.stdout.endswith(f": kpatch apply --patches {upgrade.patches} --no-builtin\n")


def test_warns_about_incomplete_clone(upgrade):
    repository = create_repository(upgrade, FIX, EXTEND, "v0.33.0")
    shallow = upgrade.root / "shallow"
    run_git(upgrade.root, "clone", "-q", "--depth=1", repository.as_uri(), shallow)
    assert upgrade.run_rebase("--repo", shallow, expect=1) == {"fix": "conflict"}
    assert "git fetch --unshallow" in upgrade.report["warnings"][0]
    run_git(repository, "tag", "-d", "v0.33.0")
    assert upgrade.run_rebase("--repo", repository, expect=1) == {"fix": "conflict"}
    assert "git fetch --tags" in upgrade.report["warnings"][0]


def test_rejects_wrong_repository(upgrade):
    repository = create_repository(upgrade)
    run_git(repository, "tag", "-d", "v0.30.0")
    run_git(repository, "mv", "vllm", "other")
    run_git(repository, "commit", "-qm", "Rename")
    command = [*upgrade.command, "--repo", repository]
    assert "is not a clone of vLLM" in run_cli(*command, expect=2).stderr
    shutil.rmtree(repository / ".git")
    assert "git cannot read" in run_cli(*command, expect=2).stderr


def test_output_is_short_for_large_stack(upgrade):
    for index in range(25):
        upgrade.save_diff(f"new-{index}", make_git_diff(f"vllm/new_{index}.py", "", "A = 1\n"))
    write_file(upgrade.new, PATH, REWRITTEN + "# A comment.\n" * 50)
    lines = run_cli(*upgrade.command, expect=1).stdout.splitlines()
    assert len(lines) == 7
    assert lines[-1].endswith("1 conflict, 25 unchanged.")
