"""Tests that run the commands in the manual, and check that the manual is complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kpatch.cli.main import load_all_commands
from kpatch.discovery.catalog import Catalog
from tests import hook_table
from tests.support import REPOSITORY, copy_release, get_warm_python

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def read_page(name):
    return (REPOSITORY / name).read_text()


def run_script(script, directory, target, release):
    """Run `script` with kpatch and pytest on PATH, and with `target` as the default vLLM."""
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "KPATCH_PYTHON": str(get_warm_python(release)),
        "PYTHONPATH": str(target),
    }
    completed_process = subprocess.run(
        ["bash", "-euc", script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    return completed_process.stdout


@pytest.mark.parametrize("patch_id", Catalog().sources)
@pytest.mark.quick
def test_every_patch_is_documented(patch_id):
    assert f"\n| `{patch_id}` | " in read_page("docs/patches.md")
    patch = Catalog().load_patch(patch_id)
    assert all([patch.why, patch.edits, patch.upstream, patch.remove_when])
    assert all(f"`{check.name}`" in read_page("docs/commands.md") for check in patch.checks)


@pytest.mark.quick
def test_every_command_and_option_is_documented():
    for name, command in load_all_commands().items():
        flags = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
        assert [
            name for name in (name, *flags) if f"`{name}" not in read_page("docs/commands.md")
        ] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
@pytest.mark.quick
def test_links_resolve(path):
    assert path.name == "README.md" or f"(docs/{path.name})" in read_page("README.md")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.long
@pytest.mark.first
def test_readme_commands_match_output(tmp_path):
    """In the README, `...` represents omitted text."""
    target = copy_release("0.36.0", tmp_path / "site")
    (transcript,) = re.findall(r"```console\n(.*?)```", read_page("README.md"), re.DOTALL)
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE)
    assert [command.split()[1] for command, _ in steps] == ["diff", "apply", "verify"]
    for command, expected_output in steps:
        actual_output = " ".join(
            run_script(f"exec 2>&1\n{command}", tmp_path, target, "0.36.0").split()
        )
        for segment in re.split(r"\.\.\.|\n", expected_output):
            assert " ".join(segment.split()) in actual_output


@pytest.mark.long
def test_writing_patches_tutorial_runs(tmp_path):
    target = copy_release("0.19.1", tmp_path / "site")
    text = read_page("docs/writing-patches.md")
    for name, content in re.findall(r"`([\w/.-]+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (table,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    scripts = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert [table in run_script(script, tmp_path, target, "0.19.1") for script in scripts] == [
        True
    ] * 3
    assert 'startswith("vllm:")' in (target / "vllm/v1/metrics/prometheus.py").read_text()


@pytest.mark.quick
def test_hook_table_is_current():
    assert hook_table.render_page() == read_page("docs/hook-reference.md"), (
        "run `python -m tests.hook_table`"
    )
