"""Test helpers that create diffs with the real `diff` and `git`, and apply them in memory."""

import os
import subprocess

from kpatch.diffs.parser import read_diff
from kpatch.discovery.diff_patch import create_diff_patch
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import InMemorySources

_NO_CONFIG = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}


def run_command(directory, *command, stdin=None):
    """Run `command`, and accept exit code 1, which diff and git use to report a difference."""
    environment = {**os.environ, **_NO_CONFIG, "GIT_CEILING_DIRECTORIES": str(directory.parent)}
    process = subprocess.run(
        command, cwd=directory, input=stdin, capture_output=True, env=environment
    )
    assert process.returncode in (0, 1), process.stderr
    return process


def run_git(directory, *arguments):
    identity = ["-c", "user.name=kpatch tests", "-c", "user.email=tests@example.invalid"]
    process = run_command(directory, "git", *identity, *arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def write_files(directory, files):
    for path, data in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).unlink(missing_ok=True)
        if data is not None:
            (directory / path).write_bytes(data)


def create_patch(directory, text, name="fix"):
    data = text.encode() if isinstance(text, str) else text
    return create_diff_patch(
        name, read_diff(directory / f"{name}.patch", data), allow_partial=False
    )


def apply_in_memory(patches, files, version="0.19.1"):
    """Return the result of the last patch, and the content of all files after all patches."""
    plan = make_plan(patches, InMemorySources(files, version))
    after = {**files, **{path: change.planned_content for path, change in plan.changes.items()}}
    existing_files = {path: data for path, data in after.items() if data is not None}
    return plan.results[patches[-1].id], existing_files
