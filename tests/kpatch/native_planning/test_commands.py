"""Tests that each command handles a diff to csrc/ together with its Python part."""

import shutil

import pytest

from tests.kpatch.diffs.helpers import run_git, write_files
from tests.kpatch.helpers import run_cli, run_cli_json, snapshot_directory
from tests.kpatch.native_planning.fixture import (
    CACHE_PATH,
    LIBRARY_PATH,
    LIMITS_PATH,
    NATIVE_DIFF,
    NEXT_VERSION,
    PYTHON_DIFF,
    SCALE_PATH,
    SCALE_SOURCE,
    SCHEMA_DIFF,
    VERSION,
    make_source_diff,
)
from tests.kpatch.stacks.rebase_fixture import make_git_diff

PATCHED_SOURCE = SCALE_SOURCE.replace("first = 1", "first = 10")
DEPENDENT_DIFF = make_source_diff("second = 2", "second = 20", source=PATCHED_SOURCE)
MODULE_PATCH = "def edit(tree):\n    tree.add('extra.py', 'EXTRA = 1\\n')\n"


def remove_sources(native):
    """Simulate a later Docker stage."""
    shutil.rmtree(native.root / "cache")
    shutil.rmtree(native.root / "index")
    native.requested_paths.clear()
    native.builds.clear()


def test_applies_and_reverts_both_parts(native):
    native.save_diff("fix", NATIVE_DIFF + PYTHON_DIFF)
    before = snapshot_directory(native.site)
    assert native.get_states() == {"fix": "pending"}
    assert native.builds == []
    native.apply_patches()
    assert native.builds == [(("sm_90",), {SCALE_PATH: PATCHED_SOURCE.encode()})]
    assert native.read_file(LIMITS_PATH) == "LIMIT = 2\n"
    assert native.read_file("vllm/_custom_ops.py").endswith("\n_load_rebuilt_kernels()\n")
    result = native.get_results()["fix"]
    assert (result["status"], result["reason"]) == ("applied", f"rebuilds {SCALE_PATH} for sm_90")
    assert LIBRARY_PATH in result["files"]
    native.run_command("revert")
    assert snapshot_directory(native.site) == before


def test_python_diff_downloads_nothing(native):
    native.save_diff("fix", PYTHON_DIFF)
    native.run_command("apply")
    assert native.requested_paths == []
    assert '"native"' not in native.read_file("vllm/_kpatch/record.json")


@pytest.mark.parametrize(
    ("diff", "arch", "exit_code", "message"),
    [
        (NATIVE_DIFF, [], 2, "no GPU architecture is known"),
        (NATIVE_DIFF, ["--arch", "host"], 2, "no GPU architecture is known"),
        (make_source_diff("  int last", "#error\n  int last"), ["--arch=sm_90"], 2, "nvcc failed"),
        (SCHEMA_DIFF, ["--arch=sm_90"], 1, "csrc/torch_bindings.cpp cannot be built: it changes"),
        (DEPENDENT_DIFF, ["--arch=sm_90"], 1, f"does not apply to {SCALE_PATH}"),
        (NATIVE_DIFF + make_git_diff("cmake/a.cmake", "a\n", "b\n"), [], 2, "cmake/a.cmake"),
    ],
    ids=["no-arch", "host", "compile-error", "refusal", "drift", "cmake"],
)
def test_failure_writes_nothing(native, diff, arch, exit_code, message):
    native.save_diff("fix", PYTHON_DIFF + diff)
    before = snapshot_directory(native.site)
    assert message in native.run_command("apply", *arch, expect=exit_code).stderr
    assert snapshot_directory(native.site) == before


@pytest.mark.parametrize("has_module", [False, True])
def test_applied_install_needs_no_sources(native, has_module):
    """A module makes every command plan again."""
    before = snapshot_directory(native.site)
    native.publish_sdist(VERSION, {CACHE_PATH: "void fill(torch::Tensor& out) {}\n"})
    native.save_diff("fix", NATIVE_DIFF)
    native.save_diff("old", make_git_diff(CACHE_PATH, "x\n", "void fill(torch::Tensor& out) {}\n"))
    native.save_diff("other", PYTHON_DIFF)
    if has_module:
        (native.patches / "extra.py").write_text(MODULE_PATCH)
    native.apply_patches()
    remove_sources(native)
    assert "Nothing to change" in native.run_command("apply").stdout
    assert native.get_states().items() >= {"fix": "applied", "old": "upstream"}.items()
    assert "+  int first = 10;" in native.run_command("diff", "--exit-code").stdout
    native.run_command("revert", "--only", "other")
    assert native.get_states("--only", "fix") == {"fix": "applied"}
    native.run_command("revert", "--json")
    assert (native.builds, native.requested_paths) == ([], [])
    assert snapshot_directory(native.site) == before


def test_changed_inputs_rebuild(native):
    native.save_diff("fix", NATIVE_DIFF)
    native.apply_patches()
    native.save_diff("fix", NATIVE_DIFF + PYTHON_DIFF)
    native.apply_patches()
    assert len(native.builds) == 1
    assert native.get_states("--arch", "sm_100") == {"fix": "pending"}
    native.run_command("apply", "--arch", "sm_100")
    native.save_diff("fix", make_source_diff("first = 1", "first = 11"))
    native.run_command("apply")
    write_files(native.site, {"torch/__init__.py": b"__version__ = '9.0'\n"})
    native.run_command("apply")
    assert [names for names, _ in native.builds] == [("sm_90",), *[("sm_100",)] * 3]
    assert "first = 11" in native.read_file(LIBRARY_PATH)


def test_retains_library_without_patch_file(native):
    native.save_diff("fix", NATIVE_DIFF)
    native.apply_patches()
    remove_sources(native)
    (native.root / "extra.py").write_text(MODULE_PATCH)
    options = ["--path", native.site, "--no-builtin", "--patches", native.root / "extra.py"]
    run_cli("apply", *options)
    assert "must be regenerated" in run_cli("apply", *options, "--arch=sm_100", expect=1).stderr
    assert "first = 10" in native.run_command("diff").stdout
    assert native.get_states() == {"fix": "applied", "extra": "applied"}
    assert (native.builds, native.requested_paths) == ([], [])


def test_diffs_share_source_and_revert_separately(native):
    native.save_diff("a", NATIVE_DIFF)
    native.save_diff("b", DEPENDENT_DIFF + PYTHON_DIFF)
    assert "it depends on a" in native.get_results("--only", "b", expect=1)["b"]["reason"]
    native.apply_patches()
    both_edits = PATCHED_SOURCE.replace("second = 2", "second = 20")
    assert native.builds == [(("sm_90",), {SCALE_PATH: both_edits.encode()})]
    assert native.read_file("vllm/_custom_ops.py").count("\n_load_rebuilt_kernels()") == 1
    native.run_command("revert", "--only", "b")
    assert native.builds[1:] == [(("sm_90",), {SCALE_PATH: PATCHED_SOURCE.encode()})]
    assert "second = 20" not in native.read_file(LIBRARY_PATH)
    assert native.get_states() == {"a": "applied", "b": "pending"}


def test_upstream_source_needs_no_library(native):
    native.publish_sdist(VERSION, {SCALE_PATH: PATCHED_SOURCE})
    native.save_diff("fix", NATIVE_DIFF + PYTHON_DIFF)
    native.run_command("apply")
    assert native.get_results()["fix"]["files"] == [LIMITS_PATH]


def test_diff_output_applies_to_checkout(native):
    native.save_diff("fix", NATIVE_DIFF + PYTHON_DIFF)
    (native.root / "review.diff").write_text(native.run_command("diff").stdout)
    checkout, _ = native.create_checkout()
    shutil.copytree(native.site / "vllm", checkout / "vllm")
    run_git(checkout, "apply", native.root / "review.diff")
    assert (checkout / SCALE_PATH).read_text() == PATCHED_SOURCE
    assert (checkout / LIMITS_PATH).read_text() == "LIMIT = 2\n"


def test_verify_checks_library_without_patch_file(native):
    native.save_diff("fix", NATIVE_DIFF)
    native.apply_patches()
    remove_sources(native)
    report = run_cli_json("verify", "--path", native.site, "--no-builtin", expect=1)
    # The made-up vLLM cannot be imported, so the last check does not run.
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert statuses == {"patches": "passed", "imports": "failed", "rebuilt-kernels": "not run"}


def test_reports_replaced_op(native):
    (native.patches / "kernels.py").write_text(f"REPLACED_OPS = ('scale', 'fill')\n{MODULE_PATCH}")
    native.save_diff("fix", NATIVE_DIFF)
    native.apply_patches()
    assert native.get_results()["kernels"]["reason"] == "not used for scale, which fix rebuilds"
    assert "fix rebuilds scale, so kernels is not used" in native.run_command("status").stderr
    native.run_command("revert", "--only", "fix")
    assert native.get_results("--skip", "fix")["kernels"]["reason"] == ""


@pytest.mark.parametrize("prefixes", [("old/", "new/"), ("a/vllm/", "b/vllm/"), ("", "")])
def test_resolves_path_styles(native, prefixes):
    hunks = NATIVE_DIFF[NATIVE_DIFF.index("@@") :]
    header = f"--- /dev/null\n+++ {prefixes[1]}csrc/README.md\n@@ -0,0 +1 @@\n+Notes\n"
    names = f"--- {prefixes[0]}{SCALE_PATH}\n+++ {prefixes[1]}{SCALE_PATH}\n"
    native.save_diff("fix", header + names + hunks)
    native.apply_patches()
    assert native.builds[0][1] == {SCALE_PATH: PATCHED_SOURCE.encode()}
    assert not (native.site / "vllm/csrc").exists()


def test_base_header_places_hunk_without_context(native):
    diff = make_git_diff(SCALE_PATH, SCALE_SOURCE, f"// Note\n{SCALE_SOURCE}", context=0)
    native.save_diff("fix", f"Base: {VERSION}\n{diff}")
    native.apply_patches()
    assert native.builds[0][1] == {SCALE_PATH: f"// Note\n{SCALE_SOURCE}".encode()}


def test_hunks_decide_name_that_flashinfer_also_ships(native):
    shipped_path = f"flashinfer/data/{SCALE_PATH}"
    write_files(native.site, {"flashinfer/__init__.py": b"", shipped_path: b"int a;\n"})
    native.save_diff("theirs", make_git_diff(SCALE_PATH, "int a;\n", "int b;\n"))
    assert native.get_results()["theirs"]["files"] == [shipped_path]
    assert native.requested_paths == []
    native.save_diff("ours", NATIVE_DIFF)
    assert LIBRARY_PATH in native.get_results()["ours"]["files"]


def test_diff_for_missing_package_downloads_nothing(native):
    native.save_diff("fix", NATIVE_DIFF + make_git_diff("aiter/ops/a.py", "a = 1\n", "a = 2\n"))
    assert native.get_states(expect=1) == {"fix": "inapplicable"}
    assert native.requested_paths == []


def test_matrix_uses_sources_of_each_release(native):
    native.publish_sdist(NEXT_VERSION, {SCALE_PATH: PATCHED_SOURCE})
    native.save_diff("fix", NATIVE_DIFF)
    native.save_diff("schema", SCHEMA_DIFF)
    releases = [native.site, native.create_install("next", NEXT_VERSION)]
    source_option = ["--vllm-source", native.publish_sdist(VERSION)]
    report = run_cli_json("matrix", *releases, *native.options[2:], *source_option, expect=1)
    assert [[patch["status"] for patch in column["patches"]] for column in report["releases"]] == [
        ["pending", "drift"],
        ["upstream", "drift"],
    ]
    assert (native.builds, native.requested_paths) == ([], [NEXT_VERSION])


def run_rebase(native, *arguments, expect=0):
    releases = [native.site, native.create_install("next", NEXT_VERSION)]
    report = run_cli_json("rebase", *releases, *native.options[2:], *arguments, expect=expect)
    return {patch["id"]: patch["status"] for patch in report["patches"]}


def test_rebase_merges_native_hunks(native):
    next_source = SCALE_SOURCE.replace("third = 3", "third = 30")
    native.publish_sdist(NEXT_VERSION, {SCALE_PATH: next_source})
    native.save_diff("fix", f"Partial: yes\n\n{NATIVE_DIFF}{PYTHON_DIFF}")
    assert run_rebase(native) == {"fix": "refreshed"}
    assert (native.patches / "fix.patch").read_text().startswith("Partial: yes\n")
    native.site = native.root / "next"
    native.apply_patches()
    assert native.builds[0][1] == {SCALE_PATH: next_source.replace("= 1;", "= 10;").encode()}


def test_rebase_resolves_native_conflict(native):
    native.publish_sdist(NEXT_VERSION, {SCALE_PATH: SCALE_SOURCE.replace("= 1;", "= 5;")})
    native.save_diff("fix", NATIVE_DIFF)
    assert run_rebase(native, expect=1) == {"fix": "conflict"}
    conflict_path = native.patches / ".kpatch-rebase/conflicts/fix" / SCALE_PATH
    assert "<<<<<<<" in conflict_path.read_text()
    conflict_path.write_text(PATCHED_SOURCE)
    assert run_rebase(native, "--continue") == {"fix": "refreshed"}
    assert "-  int first = 5;\n+  int first = 10;" in (native.patches / "fix.patch").read_text()


@pytest.mark.parametrize("path", ["csrc/include/moe.h", "csrc/other_project.cu"])
def test_rebase_keeps_sources_of_other_project(native, path):
    native.publish_sdist(NEXT_VERSION)
    native.save_diff("fix", make_git_diff(path, "a\n", "b\n"))
    assert run_rebase(native) == {"fix": "unchanged"}


def test_add_rebases_native_hunks(native):
    native.publish_sdist(NEXT_VERSION, {SCALE_PATH: SCALE_SOURCE.replace("= 3;", "= 30;")})
    base, native.site = native.site, native.create_install("next", NEXT_VERSION)
    (native.root / "fix.diff").write_text(NATIVE_DIFF)
    output = native.run_command("add", native.root / "fix.diff", "--base", base).stdout
    assert f"rebased from {VERSION}" in output
    assert native.get_states() == {"fix": "pending"}


def test_add_does_not_save_refused_diff(native):
    (native.root / "fix.diff").write_text(SCHEMA_DIFF)
    assert "cannot be built" in native.run_command("add", native.root / "fix.diff", expect=1).stderr
    assert (list(native.patches.iterdir()), native.requested_paths) == ([], [VERSION])
