"""Tests for `kpatch capture --run`, with real scripts in real processes."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.kpatch.helpers import KPATCH_COMMAND, get_patch_states, run_cli, snapshot_directory
from tests.kpatch.stacks.rebase_fixture import (
    CACHE_PATH,
    COUNTER_PATH,
    EXCEPTIONS_PATH,
    apply_distant_edit,
    apply_fix,
    write_file,
)
from tests.kpatch.test_faults import FAULTS, NEVER_REACHED, run_with_fault

EDIT_SCRIPT = (
    f"cd $KPATCH_SITE; echo 'MORE = 1' >> {EXCEPTIONS_PATH}; rm {CACHE_PATH}; "
    "mkdir vllm/new; echo 'NEW = 1' > vllm/new/__init__.py"
)
LEGACY_SCRIPT = """
import importlib.util, pathlib, shutil
for package, name in (("vllm", "utils/counter.py"), ("acme", "x.py")):
    path = pathlib.Path(importlib.util.find_spec(package).origin).parent / name
    shutil.copy(path, f"{path}.bak")
    text = path.read_text()
    open(path, "w").write(text.replace("start: int = 0", "start: int = 1"))
print("patched")
"""


@pytest.fixture(autouse=True)
def offline_environment(capture_fixture, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.chdir(capture_fixture.root)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_script_runs_once_and_preserves_link_targets(capture_fixture, link):
    for path in (COUNTER_PATH, "acme/x.py"):
        (capture_fixture.site / path).unlink()
        link(capture_fixture.clean_site / path, capture_fixture.site / path)
    write_file(capture_fixture.root, "scripts/old.py", LEGACY_SCRIPT)
    write_file(
        capture_fixture.root, "scripts/run.sh", 'echo >> runs; python "$(dirname "$0")/old.py"'
    )
    capture_fixture.run_capture("old", "--run", "sh scripts/run.sh")
    assert (capture_fixture.root / "runs").read_text() == "\n"
    assert snapshot_directory(capture_fixture.clean_site) == capture_fixture.stock_snapshot
    assert (
        capture_fixture.read_file()
        == capture_fixture.read_file("acme/x.py")
        == apply_distant_edit(capture_fixture.counter_source)
    )
    capture_fixture.assert_round_trip()


def test_script_edits_adds_and_deletes_files(capture_fixture):
    capture_fixture.apply_diff("z-earlier", apply_fix)
    capture_fixture.run_capture(
        "script", "--run", f"{EDIT_SCRIPT}; sed -i 's/abs(num)/abs(num) * 2/' {COUNTER_PATH}"
    )
    assert "Requires: z-earlier" in capture_fixture.read_diff("script")
    assert "* 2" in capture_fixture.read_file()
    assert capture_fixture.read_file("vllm/new/__init__.py") == "NEW = 1\n"
    assert not (capture_fixture.site / CACHE_PATH).exists()
    capture_fixture.assert_round_trip()


@pytest.mark.parametrize(
    ("final_command", "exit_code", "expected_message"),
    [
        ("exit 3", 1, "exited with code 3"),
        ("mkdir -p vllm/a/b vllm/a/c; ln -s nowhere vllm/a/d; false", 1, "exited with code 1"),
        ("ln -s utils vllm/tools", 2, "a link"),
        ("kill -9 $$", 1, "signal 9"),
        ("rm -r vllm; false", 1, "exited with code 1"),
        (
            f"chmod 600 {COUNTER_PATH}; rm -r vllm/utils; touch vllm/utils; false",
            1,
            "exited with code 1",
        ),
        (
            f"rm {COUNTER_PATH}; mkdir {COUNTER_PATH}; touch {COUNTER_PATH}/x; false",
            1,
            "exited with code 1",
        ),
        ("echo '[' > vllm/_kpatch/record.json; false", 1, "exited with code 1"),
        (f"echo 'def (' >> {COUNTER_PATH}", 1, "cannot be captured"),
        (f"ln -sf ../exceptions.py {COUNTER_PATH}", 2, "a link"),
        ("printf '\\0' > vllm/data.bin", 2, "binary"),
    ],
)
def test_failing_script_restores_install(
    capture_fixture, final_command, exit_code, expected_message
):
    capture_fixture.apply_diff("earlier", apply_fix)
    assert expected_message in capture_fixture.run_failing_capture(
        "script", "--run", f"{EDIT_SCRIPT}; {final_command}", expect=exit_code
    )


def test_checks_script_preconditions(capture_fixture):
    assert "changed nothing" in capture_fixture.run_failing_capture(
        "script", "--run", "true", expect=1
    )
    capture_fixture.apply_diff("earlier", apply_fix)
    assert "already" in capture_fixture.run_failing_capture(
        "earlier", "--run", "touch ran", expect=2
    )
    capture_fixture.edit_file(apply_distant_edit)
    assert "Capture that edit first" in capture_fixture.run_failing_capture(
        "script", "--run", "touch ran", expect=1
    )


def test_preserves_unrelated_manual_edit(capture_fixture):
    capture_fixture.edit_file(apply_fix)
    capture_fixture.run_capture("script", "--run", EDIT_SCRIPT)
    assert COUNTER_PATH not in capture_fixture.read_diff("script")
    assert capture_fixture.read_file() == apply_fix(capture_fixture.counter_source)


def test_reports_package_outside_snapshot(capture_fixture):
    script = f"{EDIT_SCRIPT}; echo 'X = 1' >> ac''me/x.py"
    stderr_text = " ".join(
        run_cli("capture", "s", *capture_fixture.options, "--run", script, expect=2).stderr.split()
    )
    assert "changed acme/x.py" in stderr_text
    assert "--package acme" in stderr_text
    write_file(capture_fixture.site, "acme/x.py", capture_fixture.counter_source)
    assert snapshot_directory(capture_fixture.site) == capture_fixture.stock_snapshot
    capture_fixture.run_capture("s", "--run", script, "--package", "acme")
    capture_fixture.assert_round_trip()


def test_kills_background_processes(capture_fixture):
    capture_fixture.run_capture(
        "script", "--run", f"{EDIT_SCRIPT}; (sleep 0.3; echo 'LATE = 1' >> {COUNTER_PATH}) &"
    )
    time.sleep(0.6)
    assert capture_fixture.read_file() == capture_fixture.counter_source


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_recovers_from_signal_during_script(capture_fixture, signal_number):
    ready_file, stop_file = capture_fixture.root / "ready", capture_fixture.root / "stop"
    script = f"{EDIT_SCRIPT}; touch {ready_file}; until [ -e {stop_file} ]; do sleep 0.05; done"
    command = [
        sys.executable,
        "-m",
        "kpatch",
        "capture",
        "s",
        *capture_fixture.options,
        "--run",
        script,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(ready_file.exists)
            process.send_signal(signal_number)
            process.wait()
            if signal_number == signal.SIGKILL:
                assert (
                    "still running"
                    in run_cli("capture", "s", *capture_fixture.options, expect=2).stderr
                )
        finally:
            stop_file.touch()
    if signal_number == signal.SIGKILL:
        result = run_cli("apply", "--path", capture_fixture.site, expect=None)
        assert result.exit_code
        assert "capture --run" in " ".join(result.stderr.split())
        capture_fixture.edit_file(apply_fix)
        wait_until(
            lambda: run_cli("capture", "s", *capture_fixture.options, expect=None).exit_code == 1
        )
        backup_directory = capture_fixture.site / "vllm-kpatch-edits"
        assert (backup_directory / "script-1" / COUNTER_PATH).read_text() == apply_fix(
            capture_fixture.counter_source
        )
        shutil.rmtree(backup_directory)
    assert snapshot_directory(capture_fixture.site) == capture_fixture.stock_snapshot


@pytest.mark.parametrize("command_prefix", ["", "env -i setsid --wait "])
def test_nested_kpatch_is_read_only(capture_fixture, command_prefix):
    capture_fixture.apply_diff("earlier", apply_fix)
    kpatch, options = (
        shlex.join(map(str, arguments)) for arguments in (KPATCH_COMMAND, capture_fixture.options)
    )
    kpatch = f"timeout 120 {command_prefix}{kpatch}"
    script = f"{kpatch} status {options} > status && ! {kpatch} revert {options} 2> revert"
    capture_fixture.run_capture("script", "--run", f"{script} && ({EDIT_SCRIPT})")
    assert "1 patch: 1 applied." in (capture_fixture.root / "status").read_text()
    assert "but not write it" in (capture_fixture.root / "revert").read_text()
    assert get_patch_states(*capture_fixture.options) == {"earlier": "applied", "script": "applied"}


@pytest.mark.parametrize(
    ("waiting_command", "exit_code"),
    [(["apply", "--prune"], 0), (["capture", "s", "--run", "touch ran"], 2)],
)
def test_waiting_command_sees_captured_patch(capture_fixture, waiting_command, exit_code):
    capture_fixture.apply_diff("earlier", apply_fix)
    ready_file, stop_file = capture_fixture.root / "ready", capture_fixture.root / "stop"
    script = f"{EDIT_SCRIPT}; touch {ready_file}; until [ -e {stop_file} ]; do sleep 0.05; done"
    with subprocess.Popen(
        [*KPATCH_COMMAND, "capture", "s", *capture_fixture.options, "--run", script]
    ) as first:
        try:
            wait_until(ready_file.exists)
            second = subprocess.Popen(
                [*KPATCH_COMMAND, *waiting_command, *capture_fixture.options],
                stderr=subprocess.PIPE,
            )
            assert b"Waiting" in second.stderr.readline()
        finally:
            stop_file.touch()
    second.communicate()
    assert (first.returncode, second.returncode) == (0, exit_code)
    assert get_patch_states(*capture_fixture.options) == {"earlier": "applied", "s": "applied"}
    assert not (capture_fixture.root / "ran").exists()


def test_recovers_from_kill_at_any_step(capture_fixture):
    command = ["capture", "s", *capture_fixture.options, "--run", EDIT_SCRIPT]
    action, _, repeats = FAULTS["kill"]
    for step in itertools.count():
        for directory in (capture_fixture.site, capture_fixture.patches):
            shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(capture_fixture.clean_site, capture_fixture.site)
        if run_with_fault(command, step, action, repeats) == NEVER_REACHED:
            break
        if run_cli(*command, expect=None).exit_code:
            run_cli("apply", *capture_fixture.options)
        assert capture_fixture.read_file(EXCEPTIONS_PATH).count("MORE = 1") == 1, step
        run_cli("revert", "--path", capture_fixture.site)
        shutil.rmtree(capture_fixture.site / "vllm-kpatch-edits", ignore_errors=True)
        assert snapshot_directory(capture_fixture.site) == capture_fixture.stock_snapshot, step
    assert step > 20
