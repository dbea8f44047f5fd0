"""Tests for command-line conventions: hints, GPU names, `--quiet`, `--color` and the help."""

import pytest
from click.shell_completion import ShellComplete

from kpatch.cli.main import load_all_commands, main
from kpatch.environment.architectures import KNOWN_NAMES, parse_architectures
from tests.kpatch.helpers import run_cli, run_cli_json, run_in_terminal, write_patches

ARCHITECTURE_PATCH = """
    def edit(tree):
        tree.add("architectures.txt", " ".join(tree.architectures.names))
"""


@pytest.mark.parametrize("command", ["apply", "revert", "rebase"])
@pytest.mark.parametrize("option", ["--dry-run", "--dryrun", "-n"])
def test_dry_run_suggests_no_destructive_option(command, option):
    stderr_text = run_cli(command, option, expect=2).stderr
    assert "Did you mean" not in stderr_text
    assert ("`kpatch diff`" in stderr_text) == (command != "rebase")


def test_misspelled_option_keeps_suggestion():
    assert "--prune" in run_cli("apply", "--prun", expect=2).stderr


@pytest.mark.parametrize(
    ("value", "expected_names"),
    [
        ("MI300X", ("gfx942",)),
        ("mi355x,gfx950", ("gfx950",)),
        ("H100 h200 b200", ("sm_100", "sm_90")),
    ],
)
def test_gpu_name_becomes_architecture(value, expected_names):
    assert parse_architectures([value]).names == expected_names


def test_gpu_name_after_architecture_changes_nothing(minimal_install, tmp_path):
    patch_options = write_patches(tmp_path / "p", {"a.py": ARCHITECTURE_PATCH})
    options = ["--path", minimal_install, *patch_options]
    (tmp_path / "kpatch.toml").write_text('arch = ["Mi325X"]\n')
    assert run_cli_json("apply", *options, "--arch", "gfx942")["changed"]
    assert not run_cli_json("apply", *options, "--arch", "mi300x")["changed"]
    assert not run_cli_json("apply", *options, "--config", tmp_path / "kpatch.toml")["changed"]
    assert run_cli_json("apply", *options, "--arch", "mi355x")["changed"]
    assert (minimal_install / "vllm/architectures.txt").read_text() == "gfx950"


def test_completes_architectures():
    def complete_value(prefix):
        completion = ShellComplete(main, {}, "kpatch", "_KPATCH_COMPLETE")
        return [item.value for item in completion.get_completions(["apply", "--arch"], prefix)]

    assert complete_value("mi35") == ["mi350x", "mi355x"]
    assert complete_value("H1") == ["H100"]
    assert complete_value("") == list(KNOWN_NAMES)
    assert parse_architectures(KNOWN_NAMES).names


@pytest.mark.parametrize("arguments", [["--quiet", "apply"], ["apply", "-q"]])
def test_quiet_hides_only_progress(minimal_install, tmp_path, arguments):
    code = "def edit(tree):\n    tree.warn('careful')\n    tree.add('new.py', 'NEW = 1')\n"
    options = ["--path", minimal_install, *write_patches(tmp_path / "p", {"a.py": code})]
    result = run_cli(*arguments, *options)
    assert result.stderr == "warning: careful\n"
    assert "fingerprint: " in result.stdout
    assert "error: " in run_cli(*arguments, "--path", tmp_path, expect=2).stderr
    assert "a: already applied" in run_cli("apply", *options).stderr


@pytest.mark.parametrize("command", ["status", "diff"])
def test_color_option_overrides_terminal(minimal_install, sample_patch_options, command):
    options = ["--path", minimal_install, *sample_patch_options]
    assert "\x1b[" in run_cli(command, "--color", *options).stdout
    assert "\x1b[" in run_cli("--color=always", command, *options).stdout
    assert "\x1b[" not in run_cli(command, *options).stdout
    assert "\x1b[" not in run_cli(command, "--color", "--json", *options).stdout
    assert "\x1b[" in run_in_terminal(command, "--color=always", *options, NO_COLOR="1")
    output = run_in_terminal(command, "--color=never", *options, NO_COLOR=None, TERM="xterm")
    assert "\x1b[" not in output


def test_help_has_complete_descriptions():
    help_text = " ".join(run_cli("--help").stdout.split())
    for name, command in load_all_commands().items():
        description = " ".join(command.help.partition("\n\n")[0].split())
        assert f"{name} {description}" in help_text
