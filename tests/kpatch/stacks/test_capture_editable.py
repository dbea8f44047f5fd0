"""Tests for packages that are installed with `pip install -e`, as AITER often is."""

import pytest

from tests.kpatch.helpers import run_cli, snapshot_directory
from tests.kpatch.stacks.rebase_fixture import COUNTER_PATH, apply_fix, make_git_diff, write_file

KERNEL = "// kernel\n"


def install_editable(capture_fixture, style, package="aiter"):
    """Install a checkout in `style`, and return the checkout and the package's directory."""
    checkout = capture_fixture.root / "checkout"
    root = checkout / "src" if style == "src-layout" else checkout
    directory = root / package
    write_file(directory, "__init__.py", "")
    write_file(directory, "ops.py", "BLOCK = 1\n")
    for path in ("setup.py", "csrc/__init__.py", "op_tests/test_ops.py"):
        write_file(checkout, path, "")
    write_file(checkout, "csrc/kernels/sort.cu", KERNEL)
    site_files = {
        "path-file": {"__editable__.kit-1.0.pth": f"{root}\n"},
        "src-layout": {"_kit.pth": f"{root}\n"},
        "egg-link": {"kit.egg-link": f"{root}\n.", "easy-install.pth": f"{root}\n"},
        "finder": {"__editable___kit_finder.py": f"MAPPING = { ({package: str(directory)})!r}\n"},
        "editables": {
            "_editable_impl_kit.py": f"F.map_module('{package}', '{directory}/__init__.py')"
        },
    }
    for name, text in site_files[style].items():
        write_file(capture_fixture.site, name, text)
    return checkout, directory


STYLES = ["path-file", "src-layout", "egg-link", "finder", "editables"]


@pytest.mark.parametrize(("style", "package"), [*((s, "aiter") for s in STYLES), ("finder", "kit")])
def test_captures_and_reverts_script_edits(capture_fixture, style, package):
    checkout, directory = install_editable(capture_fixture, style, package)
    stock = snapshot_directory(checkout)
    capture_fixture.run_capture("s", "--run", f"sed -i s/1/2/ {directory}/ops.py")
    assert f"+++ b/{package}/ops.py" in capture_fixture.read_diff("s")
    assert (directory / "ops.py").read_text() == "BLOCK = 2\n"
    run_cli("revert", "--path", capture_fixture.site)
    assert snapshot_directory(checkout) == stock


@pytest.mark.parametrize("style", STYLES)
def test_refuses_script_edit_beside_package(capture_fixture, style):
    checkout, directory = install_editable(capture_fixture, style)
    script = f"sed -i s/1/2/ {directory}/ops.py; echo // >> {checkout}/csrc/kernels/sort.cu"
    result = run_cli("capture", "s", *capture_fixture.options, "--run", script, expect=2)
    assert f"changed {checkout}/csrc/kernels/sort.cu, in the checkout" in result.stderr
    assert "was not undone" in result.stderr
    assert (directory / "ops.py").read_text() == "BLOCK = 1\n"
    assert not (capture_fixture.patches / "s.patch").exists()


def test_reports_editable_package_outside_snapshot(capture_fixture):
    checkout, _ = install_editable(capture_fixture, "finder", "kit")
    script = f"echo 'X = 1' >> {checkout}/k''it/ops.py"
    result = run_cli("capture", "s", *capture_fixture.options, "--run", script, expect=2)
    assert "--package kit" in result.stderr


def test_warns_about_checkout_tests_and_logs(capture_fixture):
    checkout, _ = install_editable(capture_fixture, "path-file")
    script = f"cd {checkout}; sed -i s/1/2/ aiter/ops.py; echo | tee run.log op_tests/test_ops.py"
    result = run_cli("capture", "s", *capture_fixture.options, "--run", script)
    assert f"nor undone: {checkout}/op_tests/test_ops.py, {checkout}/run.log." in result.stderr


def test_manual_capture_warns_about_editable_package(capture_fixture):
    install_editable(capture_fixture, "path-file")
    capture_fixture.edit_file(apply_fix)
    result = run_cli("capture", "s", *capture_fixture.options, "--base", capture_fixture.clean_site)
    assert "No RECORD lists the files of aiter" in result.stderr
    assert COUNTER_PATH in capture_fixture.read_diff("s")


@pytest.mark.parametrize(
    ("path", "other_section"),
    [
        ("csrc/kernels/sort.cu", ""),
        ("csrc/gemm_a4w6/gemm.cu", ""),
        ("csrc/topk.cu", make_git_diff("aiter/ops.py", "BLOCK = 1\n", "BLOCK = 2\n")),
    ],
)
def test_refuses_diff_to_editable_csrc(capture_fixture, monkeypatch, path, other_section):
    install_editable(capture_fixture, "path-file")
    sources = capture_fixture.root / "vllm-sources"
    write_file(sources, "csrc/topk.cu", KERNEL)
    monkeypatch.setattr("kpatch.native.sources.fetch_sources", lambda *_: sources)
    text = make_git_diff(path, KERNEL, "// fixed\n") + other_section
    write_file(capture_fixture.patches, "fix.patch", text)
    before = snapshot_directory(capture_fixture.root)
    stderr_text = run_cli("apply", *capture_fixture.options, expect=2).stderr
    assert f"the editable AITER's {path} (apply that to its checkout with git)" in stderr_text
    assert "vLLM's csrc" not in stderr_text
    assert snapshot_directory(capture_fixture.root) == before
