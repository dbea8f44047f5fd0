"""Tests that untrusted text is escaped, and that no process state causes a traceback."""

import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from tests.kpatch.helpers import (
    KPATCH_COMMAND,
    run_cli,
    run_cli_json,
    run_in_terminal,
    write_patches,
)
from tests.support import replace_file, run_kpatch

CONTROL_TEXT = "<img src=x>\x1b]0;title\x07\x1b[2J\r\x9b\u202e"


def write_patch_with_check(
    root, directory, script="def check():\n    return 'fine'\n", text="mine", optional=False
):
    """Write a patch with a check, and return its options. vLLM is emptied to import quickly."""
    replace_file(root / "vllm/__init__.py", "")
    code = f"""
        {text!r}
        from pathlib import Path
        from kpatch import Check
        EDITS = {text!r}
        CHECKS = (Check({text!r}, Path(__file__).with_name("_check.py"), optional={optional}),)
        def edit(tree):
            tree.add("data.txt", {text!r})
            tree.note({text!r})
            tree.warn({text!r})
    """
    options = [
        "--path",
        root,
        "--python",
        sys.executable,
        *write_patches(directory, {"a.py": code}),
    ]
    replace_file(directory / "_check.py", script)
    return options


def test_escapes_control_characters(minimal_install, tmp_path):
    script = f"def check():\n    return {CONTROL_TEXT!r}\n"
    options = write_patch_with_check(minimal_install, tmp_path / "p", script, text=CONTROL_TEXT)
    junit = tmp_path / "verify.xml"
    runs = [[command, *options] for command in ("status", "diff", "apply")]
    runs += [["verify", *options, "--junit", junit], ["explain", "a", "--patches", tmp_path / "p"]]
    for arguments in runs:
        output = run_in_terminal(*arguments)
        assert "\\x1b[2J\\r\\x9b\\u202e" in "".join(output.split())
        assert output.replace("\n", "").replace("\t", "").isprintable()
    names = [case.get("name") for case in ElementTree.parse(junit).iter("testcase")]
    assert "<img src=x>\\x1b]0;title\\x07\\x1b[2J\\r\\x9b\\u202e" in names
    assert run_cli_json("status", *options)["patches"][0]["reason"] == CONTROL_TEXT


def test_escapes_patch_id_in_markdown(tmp_path):
    name = "<img src=x> [a](b) *c* `d`|_e_ f_g &amp;"
    options = write_patches(tmp_path, {f"{name}.py": "def edit(tree):\n    tree.add('x', '')\n"})
    row = run_cli("matrix", "0.19.1", "--markdown", *options).stdout.splitlines()[2]
    assert row == r"| &lt;img src=x&gt; \[a\](b) \*c\* \`d\`\|\_e\_ f_g &amp;amp; | pending |"


@pytest.mark.parametrize(
    ("redirection", "code"), [(">&-", 0), ("2>&-", 0), ("<&- >&- 2>&-", 0), (">/dev/full", 2)]
)
def test_handles_closed_or_full_streams(minimal_install, sample_patch_options, redirection, code):
    for command in ("status", "apply"):
        shell = [
            "sh",
            "-c",
            f'"$@" {redirection}',
            "sh",
            *KPATCH_COMMAND,
            command,
            "--path",
            minimal_install,
            *sample_patch_options,
        ]
        completed_process = subprocess.run(shell, capture_output=True, text=True)
        assert (completed_process.returncode, "Traceback" in completed_process.stderr) == (
            code,
            False,
        )
        assert "Exception ignored" not in completed_process.stderr
    assert (
        run_cli_json("status", "--path", minimal_install, *sample_patch_options)["patches"][0][
            "status"
        ]
        == "applied"
    )


@pytest.mark.parametrize(("body", "code"), [("return 'fine'", 0), ("assert 0", 1)])
def test_broken_pipe_keeps_report_and_exit_code(minimal_install, tmp_path, body, code):
    options = write_patch_with_check(minimal_install, tmp_path / "p", f"def check():\n    {body}\n")
    run_cli("apply", *options)
    reader, writer = os.pipe()
    os.close(reader)
    command = [*KPATCH_COMMAND, "verify", *options, "--junit", tmp_path / "verify.xml"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == code
    os.close(writer)
    assert ElementTree.parse(tmp_path / "verify.xml").find("testsuite").get("failures") == str(code)


@pytest.mark.parametrize(
    ("signal_number", "code"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_signal_to_verify_kills_subprocesses(minimal_install, tmp_path, signal_number, code):
    """The check and its child process hold a pipe, which reaches EOF only when both have exited."""
    os.mkfifo(tmp_path / "pipe")
    script = (
        f"import os, time\ndef check():\n    pipe = open({str(tmp_path / 'pipe')!r}, 'wb', 0)\n"
        "    os.fork() or pipe.write(b'x')\n    time.sleep(100)\n"
    )
    options = write_patch_with_check(minimal_install, tmp_path / "p", script)
    run_cli("apply", *options)
    with subprocess.Popen(
        [*KPATCH_COMMAND, "verify", *options],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        with open(tmp_path / "pipe", "rb", 0) as pipe:
            assert pipe.read(1) == b"x"
            process.send_signal(signal_number)
            start = time.monotonic()
            assert pipe.read() == b""
            assert time.monotonic() - start < 90
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == code


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [("raise unittest.SkipTest('no GPU')", "not run", 0), ("os._exit(0)", "failed", 1)],
)
def test_optional_check_may_skip_but_not_crash(minimal_install, tmp_path, body, status, code):
    script = f"import os, unittest\ndef check():\n    {body}\n"
    options = write_patch_with_check(minimal_install, tmp_path / "p", script, optional=True)
    run_cli("apply", *options)
    checks = run_cli_json("verify", *options, expect=code)["checks"]
    assert [check["status"] for check in checks if check["name"] == "mine"] == [status]


@pytest.mark.parametrize("name", ["kpatch.toml", "p/swap.toml"])
@pytest.mark.parametrize("text", ["why" + ".a" * 2000 + " = 1", "why = " + "[" * 5000])
def test_rejects_deeply_nested_toml(minimal_install, tmp_path, name, text):
    write_patches(tmp_path / "p", {"swap.toml": ""})
    replace_file(tmp_path / name, text)
    completed_process = run_kpatch(
        "status", "--path", minimal_install, "--patches", "p", "--only", "swap", cwd=tmp_path
    )
    assert (
        completed_process.returncode,
        completed_process.stderr[:6],
        name in completed_process.stderr,
    ) == (2, "error:", True)


@pytest.mark.parametrize("source", ["'-' * 50_000 + '1'", "'(' * 9999", "'1' + ' + 1' * 50_000"])
def test_deeply_nested_source_is_drift(minimal_install, tmp_path, source):
    files = {
        "a.py": f"def edit(tree):\n    tree.add('deep.py', 'x = ' + {source})\n",
        "b.py": "def edit(tree):\n    tree.module('deep.py').append('y = 1')\n",
    }
    completed_process = run_kpatch(
        "apply", "--path", minimal_install, *write_patches(tmp_path / "p", files)
    )
    assert (
        completed_process.returncode,
        "a.py would leave vllm/deep.py broken" in completed_process.stderr,
    ) == (1, True)


def test_prints_traceback_only_in_debug_mode(minimal_install):
    code = "import kpatch.environment.target as t, kpatch.__main__ as m"
    code += "; t.locate_target = None; m.run()"
    for debug, has_traceback in (("", False), ("1", True)):
        environment = {**os.environ, "KPATCH_DEBUG": debug}
        command = [sys.executable, "-c", code, "status"]
        stderr_text = subprocess.run(
            command, env=environment, capture_output=True, text=True
        ).stderr
        assert ("TypeError" in stderr_text, "Traceback (most" in stderr_text) == (
            True,
            has_traceback,
        )
