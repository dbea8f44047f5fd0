"""Test that each command reports the actual state of the install."""

import os
import shutil
import sys

import pytest

from kpatch.paths import compute_sha256
from tests.kpatch.helpers import (
    ADDED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    copy_minimal_release,
    get_patch_states,
    make_append_diff,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import copy_release, replace_file


def make_patch_module(line, path=EDITED_PATH):
    return f"def edit(tree):\n    tree.module({path!r}).append({line})\n"


def run_patches_check(*options):
    return run_cli_json("verify", *options, "--python", sys.executable, expect=None)["checks"][0]


@pytest.mark.parametrize("patch_id", ["mine", "dflash-draft-backend"])
def test_recognizes_patched_file_after_version_change(tmp_path, patch_id):
    root = copy_release("0.20.2", tmp_path / "site")
    shutil.rmtree(root / "vllm-0.20.2.dist-info")
    write_patches(tmp_path / "p", {"mine.py": make_patch_module("'MINE = 1'")})
    options = ["--path", root, "--patches", tmp_path / "p", "--only", patch_id]
    (patch,) = run_cli_json("apply", *options)["patches"]
    patched = {path: (root / path).read_text() for path in patch["files"]}
    replace_file(root / "vllm/_version.py", "__version__ = '0.20.3.dev1'\n")
    run_cli("apply", *options)
    assert {path: (root / path).read_text() for path in patched} == patched
    replace_file(root / "vllm/_version.py", "__version__ = '0.20.3.dev2'\n")
    run_cli("revert", "--path", root)
    for path in patched:
        assert (root / path).read_text() == read_stock_file(path.removeprefix("vllm/"), "0.20.2")


@pytest.mark.parametrize("kind", ["replacement", "module"])
def test_detects_changed_input_under_retained_patch(minimal_install, tmp_path, kind):
    pin = compute_sha256(read_stock_file(EDITED_PATH).encode())
    files = {
        "replacement": {
            "first.toml": (
                f'[[replace]]\npath = "vllm/{EDITED_PATH}"\nwith = "_in"\nsha256 = "{pin}"'
            )
        },
        "module": {"first.py": make_patch_module(f"open({str(tmp_path / 'a/_in')!r}).read()")},
    }[kind]
    first = ["--path", minimal_install, *write_patches(tmp_path / "a", files)]
    second = write_patches(tmp_path / "b", {"second.py": make_patch_module("'SECOND = 1'")})
    replace_file(tmp_path / "a/_in", "FIRST = 1\n")
    run_cli("apply", *first, *second)
    assert "first: already applied" in run_cli("apply", *first).stderr
    replace_file(tmp_path / "a/_in", "FIRST = 2\n")
    assert "pass its directory" in run_cli("apply", *first, expect=1).stderr
    assert run_patches_check(*first)["status"] == "failed"
    run_cli("apply", *first, *second)
    assert (minimal_install / "vllm" / EDITED_PATH).read_text().split()[-6:] == [
        "FIRST",
        "=",
        "2",
        "SECOND",
        "=",
        "1",
    ]


def test_skipped_applied_patch_fails_verify(minimal_install, tmp_path):
    files = {
        "a.patch": make_append_diff(EDITED_PATH, "A = 1"),
        "b.patch": make_append_diff(MOVED_PATH, "B = 1"),
    }
    run_cli("apply", "--path", minimal_install, *write_patches(tmp_path / "p", files))
    options = ["--path", minimal_install, "--patches", tmp_path / "p", "--only", "a", "--skip", "b"]
    assert get_patch_states(*options) == {"a": "applied", "b": "applied"}
    assert "skipped, but still applied" in run_cli("status", *options).stdout
    assert "b is applied: skipped" in run_patches_check(*options)["detail"]
    run_cli("apply", *options)
    assert get_patch_states(*options) == {"a": "applied"}
    assert run_patches_check(*options)["status"] == "passed"


def test_incomplete_unselected_patch_fails_verify(minimal_install, tmp_path):
    files = {
        "a.patch": make_append_diff(EDITED_PATH, "A = 1"),
        "b.patch": make_diff(ADDED_PATH, "", "B = 1\n"),
    }
    run_cli("apply", "--path", minimal_install, *write_patches(tmp_path / "p", files))
    (minimal_install / "vllm" / ADDED_PATH).unlink()
    check = run_patches_check("--path", minimal_install, "--patches", tmp_path / "p", "--only", "a")
    assert (check["status"], check["detail"].split()[0]) == ("failed", f"vllm/{ADDED_PATH}")


def test_detects_changed_directory_order(minimal_install, tmp_path):
    base = write_patches(tmp_path / "a", {"base.patch": make_append_diff(EDITED_PATH, "A = 1")})
    dependent_diff = make_diff(
        EDITED_PATH,
        read_stock_file(EDITED_PATH) + "A = 1\n",
        read_stock_file(EDITED_PATH) + "A = 2\n",
    )
    top = write_patches(tmp_path / "b", {"top.patch": dependent_diff})
    run_cli("apply", "--path", minimal_install, *base, *top)
    assert get_patch_states("--path", minimal_install, *top, *base, expect=1)["top"] == "drift"


def test_revert_removes_added_file_after_upgrade(minimal_install, sample_patch_options, tmp_path):
    run_cli("apply", "--path", minimal_install, *sample_patch_options)
    copy_minimal_release(minimal_install, "0.20.2")
    run_cli("revert", "--path", minimal_install)
    assert snapshot_directory(minimal_install / "vllm") == snapshot_directory(
        copy_minimal_release(tmp_path / "new", "0.20.2") / "vllm"
    )


@pytest.mark.parametrize("edited", [None, EDITED_PATH, MOVED_PATH, "mine.py"])
def test_revert_reports_differences_from_dist_record(full_install, tmp_path, edited):
    if edited:
        replace_file(full_install / "vllm" / edited, read_stock_file(EDITED_PATH) + "EARLIER = 1\n")
    options = write_patches(tmp_path / "p", {"a.patch": make_prepend_diff(EDITED_PATH, "# a")})
    run_cli("apply", "--path", full_install, *options)
    stdout = run_cli("revert", "--path", full_install).stdout
    if edited:
        assert stdout == f"vLLM is restored. These files differ from its RECORD: vllm/{edited}.\n"
    else:
        assert stdout == "vLLM is as it was shipped.\n"


def test_revert_message_without_dist_record(minimal_install, sample_patch_options):
    shutil.rmtree(minimal_install / "vllm-0.19.1.dist-info")
    run_cli("apply", "--path", minimal_install, *sample_patch_options)
    assert run_cli("revert", "--path", minimal_install).stdout.startswith("vLLM is restored.")


def test_revert_detects_edit_with_unchanged_mtime(full_install, sample_patch_options):
    path = full_install / "vllm/envs.py"
    status = path.stat()
    replace_file(path, path.read_bytes().replace(b"VLLM", b"vllm"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_cli("apply", "--path", full_install, *sample_patch_options)
    assert "vllm/envs.py" in run_cli("revert", "--path", full_install).stdout
