"""Inject each kind of fault at every file system write of `apply` and `revert`."""

import errno
import gc
import itertools
import os
import shutil
import signal
import stat
import sys

import pytest

from tests.kpatch.helpers import (
    EDITED_PATH,
    OTHER_PACKAGE_PATH,
    add_transformers,
    make_append_diff,
    make_append_module,
    make_prepend_diff,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file

WRITE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.chown"}
NEVER_REACHED = 99


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_interrupt():
    raise KeyboardInterrupt


def make_os_error_fault(code):
    def raise_os_error():
        raise OSError(code, os.strerror(code))

    return raise_os_error


# Each value is the fault, the expected exit code, and the number of consecutive steps that fail. A
# broken disk also fails the rollback.
FAULTS = {
    "kill": (kill_process, -signal.SIGKILL, 1),
    "ctrl-c": (raise_interrupt, 130, 1),
    "full-disk": (make_os_error_fault(errno.ENOSPC), 2, 1),
    "broken-disk": (make_os_error_fault(errno.EIO), 2, 10**6),
}


def run_with_fault(arguments, step, fault, repeats):
    """Run kpatch in a forked process, and call `fault` from write number `step`, `repeats` times.

    Audit events report every file system change, whichever function makes it.
    """
    child_pid = os.fork()
    if child_pid:
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    steps = itertools.count()

    def inject_fault(before=lambda: None):
        if step <= next(steps) < step + repeats:
            before()
            fault()

    def handle_audit_event(event, details):
        if event in WRITE_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            inject_fault()

    def sync_with_fault(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            inject_fault(before=lambda: os.ftruncate(descriptor, status.st_size // 2))
        else:
            inject_fault()

    code = 98
    try:
        gc.disable()
        sys.dont_write_bytecode = True
        os.fsync = sync_with_fault
        sys.addaudithook(handle_audit_event)
        code = run_cli(*arguments, expect=None).exit_code
        code = code if next(steps) > step else NEVER_REACHED
    finally:
        os._exit(code)


@pytest.mark.parametrize("fault_name", FAULTS)
@pytest.mark.parametrize("scenario", ["apply", "revert", "apply-another-selection"])
@pytest.mark.long
@pytest.mark.first
def test_recovers_from_fault_at_every_step(
    minimal_install, sample_patch_options, tmp_path, scenario, fault_name, monkeypatch
):
    """`tweak` edits, adds, deletes and renames in vLLM, and `with-tweak` edits transformers."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    fault, exit_code, repeats = FAULTS[fault_name]
    directory = tmp_path / "patches"
    files = {
        "zz-top.patch": make_prepend_diff(EDITED_PATH, "# top"),
        "with-tweak.py": make_append_module({OTHER_PACKAGE_PATH: ""}),
    }
    write_patches(directory, files)
    add_transformers(minimal_install)
    # RECORD is read and written at every step, and most of its rows are for absent files.
    for record in minimal_install.glob("*.dist-info/RECORD"):
        rows = record.read_text().splitlines(True)
        replace_file(
            record, "".join(row for row in rows if (minimal_install / row.split(",")[0]).is_file())
        )
    common_options = ["--path", minimal_install, "--patches", directory]
    selection = [*common_options, "--only", "*tweak"]
    other_selection = [*common_options, "--only", "zz-top", "--skip", "*tweak"]
    stock = snapshot_directory(minimal_install)
    run_cli("apply", *other_selection)
    with_other = snapshot_directory(minimal_install)
    selection += ["--skip", "zz-top"]
    run_cli("apply", *selection)
    patched = snapshot_directory(minimal_install)
    prepare, command = {
        "apply": (["revert", *common_options], ["apply", *selection]),
        "revert": (["apply", *selection], ["revert", *common_options]),
        "apply-another-selection": (["apply", *other_selection], ["apply", *selection]),
    }[scenario]
    run_cli(*prepare)
    (minimal_install / "vllm/__pycache__").mkdir()
    (minimal_install / "vllm/__pycache__/exceptions.cpython-312.pyc").write_bytes(b"stale")
    before = snapshot_directory(minimal_install)
    saved, stopped = shutil.copytree(minimal_install, tmp_path / "saved"), tmp_path / "stopped"

    def restore_install(source):
        shutil.rmtree(minimal_install)
        shutil.copytree(source, minimal_install)

    for step in itertools.count():
        restore_install(saved)
        code = run_with_fault(command, step, fault, repeats)
        if code == NEVER_REACHED:
            break
        assert code == exit_code, step
        after_fault = snapshot_directory(minimal_install)
        if after_fault not in (stock, patched, with_other):
            report = run_cli_json("verify", *selection, expect=1)
            assert report["interrupted"], step
            assert "applied" not in [patch["status"] for patch in report["patches"]]
        if scenario == "apply" and fault_name in ("ctrl-c", "full-disk"):
            assert after_fault in (before, patched), step
        shutil.copytree(minimal_install, stopped)
        run_cli("apply", *selection)
        assert snapshot_directory(minimal_install) == patched, step
        assert scenario == "revert" or not list(minimal_install.rglob("*.pyc"))
        restore_install(stopped)
        shutil.rmtree(stopped)
        run_cli("revert", "--path", minimal_install)
        assert snapshot_directory(minimal_install) == stock, step
        assert scenario == "apply" or not list(minimal_install.rglob("*.pyc"))
    assert step > 20


def test_recovers_from_kill_during_recovery(minimal_install, tmp_path, monkeypatch):
    """Each run writes a new version of the patch, and is killed one step later."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    stock = snapshot_directory(minimal_install)
    for step in itertools.count():
        files = {"tweak.patch": make_append_diff(EDITED_PATH, f"VERSION = {step}")}
        options = ["--path", minimal_install, *write_patches(tmp_path / "patches", files)]
        code = run_with_fault(["apply", *options], step, kill_process, 1)
        if code == NEVER_REACHED:
            break
        assert code == -signal.SIGKILL
    assert (minimal_install / "vllm" / EDITED_PATH).read_text().count("VERSION =") == 1
    run_cli("revert", "--path", minimal_install)
    assert snapshot_directory(minimal_install) == stock
