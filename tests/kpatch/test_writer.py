"""Tests for the writer: links, modes, RECORD, bytecode and concurrent runs."""

import fcntl
import os
import py_compile
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kpatch.environment.target import locate_target
from kpatch.store.install import Install
from kpatch.store.record import Record
from kpatch.store.transaction import ExpectedFile, prepare_transaction
from kpatch.store.writer import commit_transaction
from tests.kpatch.helpers import (
    ADDED_PATH,
    DELETED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    assert_record_matches_files,
    copy_minimal_release,
    get_patch_states,
    run_cli,
    run_cli_json,
    snapshot_directory,
)
from tests.support import replace_file

pytestmark = pytest.mark.quick
NOBODY = 65534


def test_apply_is_idempotent_and_revertible(full_install, sample_patch_options):
    stock = snapshot_directory(full_install)
    assert run_cli_json("apply", "--path", full_install, *sample_patch_options)["changed"]
    assert_record_matches_files(full_install)
    modification_times = {path: path.stat().st_mtime_ns for path in full_install.rglob("*")}
    assert not run_cli_json("apply", "--path", full_install, *sample_patch_options)["changed"]
    assert modification_times == {path: path.stat().st_mtime_ns for path in full_install.rglob("*")}
    run_cli("revert", "--path", full_install)
    assert snapshot_directory(full_install) == stock
    assert not run_cli_json("revert", "--path", full_install, *sample_patch_options)["changed"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_does_not_write_through_links(minimal_install, sample_patch_options, tmp_path, link):
    cache = snapshot_directory(minimal_install)
    linked = shutil.copytree(minimal_install, tmp_path / "linked", copy_function=link)
    run_cli("apply", "--path", linked, *sample_patch_options)
    assert "TWEAKED" in (linked / "vllm" / EDITED_PATH).read_text()
    assert snapshot_directory(minimal_install) == cache
    run_cli("revert", "--path", linked)
    assert snapshot_directory(linked) == snapshot_directory(minimal_install) == cache


@pytest.mark.parametrize("directory", ["vllm", "vllm/utils", "vllm-0.19.1.dist-info"])
def test_rejects_symlinked_directory(minimal_install, sample_patch_options, tmp_path, directory):
    shutil.move(minimal_install / directory, tmp_path / "shared")
    (minimal_install / directory).symlink_to(tmp_path / "shared")
    before = snapshot_directory(tmp_path)
    assert (
        "leads outside"
        in run_cli("apply", "--path", minimal_install, *sample_patch_options, expect=2).stderr
    )
    assert snapshot_directory(tmp_path) == before


def test_preserves_modes_and_owners(minimal_install, sample_patch_options):
    owner = NOBODY if os.geteuid() == 0 else os.geteuid()
    for path in minimal_install.rglob("*"):
        os.chown(path, owner, -1)
    (minimal_install / "vllm" / EDITED_PATH).chmod(0o750)
    (minimal_install / "vllm" / DELETED_PATH).chmod(0o711)
    stock = snapshot_directory(minimal_install)
    umask = os.umask(0o077)
    try:
        run_cli("apply", "--path", minimal_install, *sample_patch_options)
        assert (minimal_install / "vllm" / EDITED_PATH).stat().st_mode & 0o777 == 0o750
        assert (minimal_install / "vllm" / ADDED_PATH).stat().st_mode == (
            minimal_install / "vllm/__init__.py"
        ).stat().st_mode
        assert (minimal_install / "vllm/_kpatch").stat().st_mode == (
            minimal_install / "vllm"
        ).stat().st_mode
        assert {path.stat().st_uid for path in minimal_install.rglob("*")} == {owner}
        run_cli("revert", "--path", minimal_install)
    finally:
        os.umask(umask)
    assert snapshot_directory(minimal_install) == stock
    assert {path.stat().st_uid for path in minimal_install.rglob("*")} == {owner}


def test_pip_uninstall_leaves_nothing(full_install, sample_patch_options, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    for entry in full_install.iterdir():
        shutil.move(entry, site)
    python = venv / "bin/python"
    run_cli("apply", "--python", python, *sample_patch_options, "--only", "aiter-causal")
    subprocess.run([python, "-m", "compileall", "-q", site / "vllm/_kpatch"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "uninstall", "-qy", "vllm"], check=True)
    assert list(site.iterdir()) == []


@pytest.mark.parametrize("command", ["apply", "revert"])
def test_deletes_stale_bytecode(
    minimal_install, sample_patch_options, tmp_path, command, monkeypatch
):
    if command == "revert":
        run_cli("apply", "--path", minimal_install, *sample_patch_options)
    source = minimal_install / "vllm" / EDITED_PATH
    prefix = tmp_path / "prefix"
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(prefix))
    tags = ("cpython-310", "cpython-312", "cpython-313.opt-2", "pypy39")
    stale = [source.parent / f"__pycache__/exceptions.{tag}.pyc" for tag in tags]
    stale += [source.with_suffix(".pyc"), minimal_install / "vllm/scripts.pyc"]
    stale += [Path(f"{prefix}{source.parent}/exceptions.cpython-311.pyc")]
    unrelated = source.parent / "__pycache__/_version.cpython-312.pyc"
    for path in (*stale, unrelated):
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(source, path, invalidation_mode=unchecked)
    run_cli(command, "--path", minimal_install, *sample_patch_options)
    assert [path for path in (*stale, unrelated) if path.exists()] == [unrelated]


def test_concurrent_runs_wait_for_lock(minimal_install, sample_patch_options, tmp_path):
    reference = copy_minimal_release(tmp_path / "alone")
    run_cli("apply", "--path", reference, *sample_patch_options)
    command = [
        sys.executable,
        "-m",
        "kpatch",
        "apply",
        "--path",
        minimal_install,
        *sample_patch_options,
    ]
    lock_descriptor = os.open(minimal_install / "vllm", os.O_RDONLY)
    fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(3)]
    assert all("Waiting" in process.stderr.readline() for process in processes)
    assert not (minimal_install / "vllm/_kpatch").exists()
    os.close(lock_descriptor)
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sum("Nothing to change" in output for output in outputs) == 2
    assert snapshot_directory(minimal_install) == snapshot_directory(reference)


@pytest.mark.parametrize("directory", ["vllm", "vllm/utils", "vllm-0.19.1.dist-info"])
def test_rejects_read_only_install(minimal_install, sample_patch_options, directory):
    (minimal_install / directory).chmod(0o555)
    before = snapshot_directory(minimal_install)
    assert (
        "read-only"
        in run_cli("apply", "--path", minimal_install, *sample_patch_options, expect=2).stderr
    )
    assert snapshot_directory(minimal_install) == before
    assert get_patch_states("--path", minimal_install, *sample_patch_options) == {
        "tweak": "pending"
    }


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("last_newline", [True, False])
def test_preserves_record_line_endings(minimal_install, sample_patch_options, ending, last_newline):
    (record_path,) = minimal_install.glob("*.dist-info/RECORD")
    data = ending.join(record_path.read_bytes().splitlines()) + ending * last_newline
    replace_file(record_path, data)
    run_cli("apply", "--path", minimal_install, *sample_patch_options)
    assert_record_matches_files(minimal_install)
    run_cli("revert", "--path", minimal_install)
    assert record_path.read_bytes() == data


PATHS = [
    EDITED_PATH,
    DELETED_PATH,
    MOVED_PATH,
    ADDED_PATH,
    "a b/é.txt",
    'with,comma"quote.py',
    "_kpatch/x/y.so",
]
FILE_CONTENTS = st.dictionaries(st.sampled_from(PATHS), st.none() | st.binary(max_size=20))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(FILE_CONTENTS, min_size=1, max_size=4))
def test_result_depends_only_on_last_write(series):
    def write_files(root, contents):
        install = Install(locate_target(path=root))
        files = {
            f"vllm/{path}": ExpectedFile(content, ("sample",))
            for path, content in contents.items()
            if content != install.read_original(f"vllm/{path}")
        }
        commit_transaction(
            prepare_transaction(install, files, Record(install.version) if files else None), print
        )

    with tempfile.TemporaryDirectory() as temp_directory:
        root, direct = (
            copy_minimal_release(Path(temp_directory, name)) for name in ("series", "direct")
        )
        stock = snapshot_directory(root)
        for contents in series:
            write_files(root, contents)
            install = Install(locate_target(path=root))
            assert all(
                install.environment.read_file(f"vllm/{path}") == data
                for path, data in contents.items()
            )
            assert_record_matches_files(root)
        write_files(direct, series[-1])
        assert snapshot_directory(root) == snapshot_directory(direct)
        write_files(root, {})
        assert snapshot_directory(root) == stock
