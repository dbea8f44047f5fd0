"""Tests for applying unified diffs in the formats and encodings that users save them in."""

import subprocess

import pytest

from kpatch.diffs.parser import MAX_MEGABYTES
from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.helpers import (
    ADDED_PATH,
    DELETED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    copy_minimal_release,
    get_patch_states,
    make_append_diff,
    make_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with three commits on real files. The second edits a line of the first."""
    directory = copy_minimal_release(tmp_path_factory.mktemp("repository"))
    package = directory / "vllm"

    def commit_all(message):
        run_git(directory, "add", "-A")
        run_git(directory, "commit", "-qm", message)

    run_git(directory, "init", "-q")
    commit_all("Stock")
    run_git(directory, "tag", "stock")
    replace_file(
        package / EDITED_PATH,
        read_stock_file(EDITED_PATH).replace("\nclass ", "\n# première\nclass ", 1),
    )
    (package / ADDED_PATH).parent.mkdir(parents=True)
    replace_file(package / ADDED_PATH, "ADDED = 1")
    replace_file(package / "extras/__init__.py", "")
    commit_all(
        "Add a tweak\n\nIt quotes a diff:\n\n--- a/vllm/x.py\n+++ b/vllm/x.py\n@@ -1 +1 @@\n-a"
    )
    replace_file(
        package / EDITED_PATH, (package / EDITED_PATH).read_text().replace("première", "deuxième")
    )
    replace_file(package / "utils/déplacé.py", read_stock_file(MOVED_PATH) + "\n\nMOVED = True\n")
    (package / MOVED_PATH).unlink()
    commit_all("Move the counter")
    (package / DELETED_PATH).unlink()
    for name in ("tests", "docs"):
        (directory / name).mkdir()
        replace_file(directory / name / "tweak.txt", "text\n")
    commit_all("Drop the scripts")
    return directory


GIT_COMMANDS = {
    "git-diff": ["diff", "stock"],
    "no-prefix": ["diff", "--no-prefix", "stock"],
    "no-renames": ["diff", "--no-renames", "stock"],
    "no-context": ["diff", "-U0", "stock"],
    "coloured": ["diff", "--color=always", "stock"],
    "format-patch": ["format-patch", "--stdout", "stock"],
    "log": ["log", "-p", "--reverse", "stock.."],
}
ENCODINGS = {
    "as-is": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "no-last-newline": lambda data: data.rstrip(),
    "stripped": lambda data: b"\n".join(line.rstrip() for line in data.split(b"\n")),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("diff_format", GIT_COMMANDS)
def test_all_formats_and_encodings_apply(
    repository, minimal_install, tmp_path, diff_format, encoding
):
    data = ENCODINGS[encoding](run_git(repository, *GIT_COMMANDS[diff_format]))
    options = write_patches(tmp_path / "patches", {"pr.patch": data})
    assert "docs/tweak.txt" in run_cli("apply", "--path", minimal_install, *options).stderr
    files = {
        path: entry
        for path, entry in snapshot_directory(minimal_install / "vllm").items()
        if not path.startswith("_kpatch")
    }
    assert files == snapshot_directory(repository / "vllm")
    assert get_patch_states("--path", repository, *options) == {"pr": "upstream"}


def test_completes_partially_upstream_series(repository, minimal_install, tmp_path):
    first_commit_diff = run_git(repository, "diff", "stock", "HEAD~2")
    subprocess.run(["git", "apply"], input=first_commit_diff, cwd=minimal_install, check=True)
    series = {"pr.patch": run_git(repository, "format-patch", "--stdout", "stock")}
    stderr_text = run_cli(
        "apply", "--path", minimal_install, *write_patches(tmp_path / "patches", series)
    ).stderr
    assert "already present" in stderr_text
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == (
        repository / "vllm" / EDITED_PATH
    ).read_text()


@pytest.mark.parametrize(
    "names",
    [
        ("vllm/exceptions.py.orig", "vllm/exceptions.py"),
        ("vllm.orig/exceptions.py", "vllm/exceptions.py"),
        ("old/vllm/exceptions.py", "new/vllm/exceptions.py"),
        ("./vllm/exceptions.py", "./vllm/exceptions.py"),
        ("/usr/lib/python3/dist-packages/vllm/exceptions.py", "/home/me/exceptions.py"),
    ],
)
def test_resolves_plain_diff_names(minimal_install, tmp_path, names):
    hunks = make_append_diff(EDITED_PATH, "END = 1").split("\n", 2)[2]
    text = "--- {}\t2026-01-01 10:00:00\n+++ {}\t2026-01-01 10:01:00\n".format(*names) + hunks
    run_cli(
        "apply", "--path", minimal_install, *write_patches(tmp_path / "patches", {"fix.diff": text})
    )
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == read_stock_file(
        EDITED_PATH
    ) + "END = 1\n"


BLOCK = "".join(f"line_{n} = {n}\n" for n in range(9))
FIXED = BLOCK.replace("line_4 = 4", "line_4 = 44")
SHORTER = BLOCK.replace("line_4 = 4\n", "")
PADDING = "pad = 0\n" * 5


@pytest.mark.parametrize(
    ("change", "installed_text", "state", "expected"),
    [
        (FIXED, PADDING + BLOCK, "pending", PADDING + FIXED),
        (FIXED, BLOCK.replace("\n", "\r\n"), "pending", FIXED.replace("\n", "\r\n")),
        (FIXED, PADDING + FIXED, "upstream", None),
        (FIXED, BLOCK + BLOCK, "pending", FIXED + BLOCK),
        (FIXED, PADDING + BLOCK + BLOCK, "drift", "several"),
        (FIXED, PADDING + BLOCK + FIXED, "pending", PADDING + FIXED + FIXED),
        (FIXED, FIXED + BLOCK, "drift", "several"),
        (FIXED, BLOCK.replace("line_1 = 1", "line_1 = 7"), "drift", "found 'line_1 = 7'"),
        (FIXED, BLOCK.replace("line_4 = 4", "line_4  = 4"), "drift", "line 5"),
        (SHORTER, PADDING + SHORTER, "upstream", None),
        (SHORTER, PADDING, "drift", "found no similar lines"),
        (BLOCK + "end = 1\n", BLOCK + "end = 1\n", "upstream", None),
        (BLOCK + "end = 1\n", BLOCK + PADDING, "drift", "at the end of the file"),
        ("top = 1\n" + BLOCK, "top = 1\n" + BLOCK, "upstream", None),
        (BLOCK.removesuffix("line_8 = 8\n"), BLOCK, "pending", BLOCK.removesuffix("line_8 = 8\n")),
    ],
)
def test_hunk_offset_and_ambiguity(
    minimal_install, tmp_path, change, installed_text, state, expected
):
    replace_file(minimal_install / "vllm/block.py", installed_text)
    files = {"fix.patch": make_diff("block.py", BLOCK, change)}
    options = ["--path", minimal_install, *write_patches(tmp_path / "patches", files)]
    (patch,) = run_cli_json("status", *options, expect=int(state == "drift"))["patches"]
    assert patch["status"] == state
    if state == "pending":
        run_cli("apply", *options)
        assert (minimal_install / "vllm/block.py").read_bytes() == expected.encode()
    elif state == "drift":
        assert "fix.patch:3 does not apply to vllm/block.py" in patch["reason"]
        assert expected in patch["reason"]


def test_drift_in_one_file_writes_nothing(minimal_install, tmp_path):
    text = (
        make_append_diff(EDITED_PATH, "A = 1")
        + make_append_diff(MOVED_PATH, "B = 1")
        + make_append_diff(DELETED_PATH, "C = 1")
    )
    replace_file(minimal_install / "vllm" / DELETED_PATH, "other = 1\n")
    before = snapshot_directory(minimal_install)
    run_cli(
        "apply",
        "--path",
        minimal_install,
        *write_patches(tmp_path / "p", {"three.patch": text}),
        expect=1,
    )
    assert snapshot_directory(minimal_install) == before


def test_rejects_diff_with_syntax_error(minimal_install, tmp_path):
    options = write_patches(
        tmp_path / "patches", {"bad.patch": make_append_diff(EDITED_PATH, "def (")}
    )
    assert (
        "bad.patch would leave"
        in run_cli("apply", "--path", minimal_install, *options, expect=1).stderr
    )
    assert not (minimal_install / "vllm/_kpatch").exists()


def test_build_file_requires_allow_partial(minimal_install, tmp_path):
    build_diff = "--- a/CMakeLists.txt\n+++ b/CMakeLists.txt\n@@ -1 +1 @@\n-a\n+b\n"
    files = {"pr.diff": build_diff + make_append_diff(EDITED_PATH, "END = 1")}
    options = ["--path", minimal_install, *write_patches(tmp_path / "patches", files)]
    stderr_text = run_cli("apply", *options, expect=2).stderr
    assert "CMakeLists.txt" in stderr_text
    assert "--allow-partial" in stderr_text
    assert (
        "without its part for CMakeLists.txt"
        in run_cli("apply", *options, "--allow-partial").stderr
    )
    assert "END = 1" in (minimal_install / "vllm" / EDITED_PATH).read_text()


def make_new_file_diff(path):
    return f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x = 1\n"


INVALID_DIFFS = {
    "empty": (lambda: "", "is empty"),
    "web-page": (
        lambda: "\n<!DOCTYPE html>\n<html>" + make_append_diff(EDITED_PATH, "X = 1"),
        "web page",
    ),
    "prose": (lambda: "404: Not Found\n", "no unified diff"),
    "binary": (lambda: bytes(range(256)) * 9, "no unified diff"),
    "too-large": (lambda: "x" * (MAX_MEGABYTES * 2**20 + 1), "size limit"),
    "parent": (lambda: make_new_file_diff("b/vllm/../../outside.py"), "outside"),
    "absolute": (lambda: make_new_file_diff("/tmp/outside.py"), "outside"),
    "record-file": (lambda: make_new_file_diff("b/vllm/_kpatch/record.json"), "outside"),
    "tests-only": (lambda: make_new_file_diff("b/tests/test_x.py"), "nothing in this diff"),
    "truncated": (
        lambda: make_new_file_diff("b/vllm/x.py").replace("+1 @@", "+1,30 @@"),
        "bad.patch:5",
    ),
    "no-numbers": (
        lambda: "diff --git a/vllm/x b/vllm/x\n--- a/vllm/x\n+++ b/vllm/x\n@@\n-a\n",
        "numbers",
    ),
    "line-beyond-counts": (lambda: make_new_file_diff("b/vllm/x.py") + "+y = 2\n", "bad.patch:5"),
    "broken-header": (
        lambda: make_new_file_diff("b/vllm/x.py") + "@@ ... @@\n+y = 2\n",
        "bad.patch:5",
    ),
}


@pytest.mark.parametrize("kind", INVALID_DIFFS)
def test_rejects_invalid_diff(minimal_install, tmp_path, kind):
    make_text, message = INVALID_DIFFS[kind]
    options = write_patches(tmp_path / "patches", {"bad.patch": make_text()})
    before = snapshot_directory(minimal_install)
    assert message in run_cli("apply", "--path", minimal_install, *options, expect=2).stderr
    assert snapshot_directory(minimal_install) == before
