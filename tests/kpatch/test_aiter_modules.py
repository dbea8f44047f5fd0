"""Tests for patches to AITER's C++ sources, on a small package with AITER's layout."""

import difflib
import itertools
import json
import os
import shutil
import subprocess
import tracemalloc

import pytest

from kpatch.environment.dist_record import format_row
from kpatch.paths import STAGED_SUFFIX
from kpatch.store.aiter_modules import ModuleUpdate
from kpatch.store.install import Install
from tests.kpatch.helpers import (
    assert_record_matches_files,
    get_patch_states,
    make_append_module,
    run_cli,
    run_cli_json,
    snapshot_directory,
    uninstall_distribution,
    write_patches,
)
from tests.kpatch.test_faults import FAULTS, NEVER_REACHED, run_with_fault
from tests.support import replace_file

CONFIG_PATH = "aiter/jit/optCompilerConfig.json"
CONFIG = {
    "module_sort": {"srcs": ["f'{AITER_CSRC_DIR}/kernels/sort.cu'"], "blob_gen_cmd": "''"},
    "module_sort_opus": {"srcs": ["f'{AITER_CSRC_DIR}/kernels/opus.cu' if get_gfx() else ''"]},
    "module_mha_fwd": {
        "srcs": ["f'{AITER_CSRC_DIR}/mha/'"],
        "extra_include": ["f'{AITER_CSRC_DIR}/mha/include'"],
    },
    "module_gemm": {
        "srcs": [],
        "blob_gen_cmd": "f'{AITER_CSRC_DIR}/gemm/generate.py --working_path {{}}'",
    },
}
SOURCES = {
    "include/common.h": "// common\n",
    "include/opus.h": '#include "common.h"\n',
    "kernels/sort.cu": '#include <common.h>\n// #include "opus.h"\n',
    "kernels/opus.cu": '#include "opus.h"\n',
    "kernels/unused.cu": "// unused\n",
    "mha/forward.cpp": '#include "tile.hpp"\n',
    "mha/include/tile.hpp": '#include "tile.hpp"\n',
    "gemm/generate.py": "from shapes import SHAPES\nTEXT = '#include \"gemm.cuh\"'\n",
    "gemm/shapes.py": "SHAPES = []\n",
    "gemm/gfx950/gemm.cuh": "// gemm\n",
    "cpp_itfs/pa/pa.py": 'MD_NAME = "pa"\nPATH = f"{ROOT}/csrc/cpp_itfs/pa/pa.cpp.jinja"\n',
    "cpp_itfs/pa/pa.cpp.jinja": '#include "pa.cuh"\n',
    "cpp_itfs/pa/pa.cuh": "// pa\n",
}
PREBUILT = {"module_sort", "module_sort_opus", "module_gemm", "module_gemm_f8", "mha_fwd_bf16"}
OPUS = "aiter/jit/module_sort_opus.so"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text)
    return path


def install_aiter(root, version="1.0", config=CONFIG):
    files = {
        "aiter/__init__.py": "",
        "aiter/install_mode": "install",
        CONFIG_PATH: json.dumps(config, indent=1) + "\n",
        "aiter_meta/__init__.py": "",
        **{f"aiter_meta/csrc/{path}": text for path, text in SOURCES.items()},
        **{f"aiter/jit/{name}.so": f"\0prebuilt {name} {version}" for name in PREBUILT},
    }
    for path, text in files.items():
        write_file(root / path, text)
    rows = "".join(format_row(path, text.encode()) + "\n" for path, text in files.items())
    for dist_info in root.glob("amd_aiter-*"):
        shutil.rmtree(dist_info)
    write_file(root / f"amd_aiter-{version}.dist-info/RECORD", rows)


@pytest.fixture
def root(minimal_install, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("AITER_JIT_DIR", "AITER_ROOT_DIR", "AITER_META_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (record,) = minimal_install.glob("vllm-*.dist-info/RECORD")
    rows = record.read_text().splitlines(True)
    present_rows = (row for row in rows if (minimal_install / row.split(",")[0]).is_file())
    replace_file(record, "".join(present_rows))
    install_aiter(minimal_install)
    return minimal_install


def write_diff(root, source="include/opus.h", line="// fix", name="fix"):
    """Write a diff that appends `line` to `source`, and return the options that select it."""
    old = SOURCES[source].splitlines(True)
    lines = difflib.unified_diff(old, [*old, f"{line}\n"], f"a/csrc/{source}", f"b/csrc/{source}")
    files = {f"{name}.patch": "".join(lines)}
    return ["--path", root, *write_patches(root.parent / "patches", files)]


def list_modules(root):
    return {path.stem for path in root.glob("aiter/jit/*.so")}


def rebuild_module(directory, name="module_sort_opus"):
    write_file(directory / f"build/{name}/build/kernel.o", "object")
    return write_file(directory / f"{name}.so", "\0rebuilt")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("kernels/sort.cu", {"module_sort"}),
        ("include/opus.h", {"module_sort_opus"}),
        ("include/common.h", {"module_sort", "module_sort_opus"}),
        ("mha/forward.cpp", {"mha_fwd_bf16"}),
        ("mha/include/tile.hpp", {"mha_fwd_bf16"}),
        ("gemm/gfx950/gemm.cuh", {"module_gemm", "module_gemm_f8"}),
        ("gemm/shapes.py", {"module_gemm", "module_gemm_f8"}),
    ],
)
def test_removes_and_restores_exactly_the_affected_modules(root, source, expected):
    stock = snapshot_directory(root)
    report = run_cli_json("apply", *write_diff(root, source, "#"))
    assert PREBUILT - list_modules(root) == expected
    assert report["warnings"] == []
    assert run_cli_json("revert", "--path", root)["differing"] == []
    assert snapshot_directory(root) == stock


def test_module_patch_of_build_config_removes_only_the_changed_entry(root):
    module = """
        def edit(tree):
            aiter, path = tree.package("aiter"), "jit/optCompilerConfig.json"
            aiter.write(path, aiter.read_bytes(path).replace(b"sort.cu", b"unused.cu"))
    """
    run_cli("apply", "--path", root, *write_patches(root.parent / "p", {"flags.py": module}))
    assert PREBUILT - list_modules(root) == {"module_sort"}


@pytest.mark.parametrize("statement", ["delete(path)", 'write(path, b"custom")'])
def test_patch_may_replace_the_module_itself(root, statement):
    stock = snapshot_directory(root)
    module = f"""
        def edit(tree):
            path = "jit/module_sort_opus.so"
            tree.package("aiter").{statement}
    """
    options = [*write_diff(root), *write_patches(root.parent / "patches", {"own.py": module})]
    run_cli("apply", *options)
    assert (root / OPUS).exists() == ("custom" in statement)
    assert not run_cli_json("apply", *options)["changed"]
    run_cli("revert", "--path", root)
    assert snapshot_directory(root) == stock


def test_rebuilt_module_is_kept_until_its_source_changes(root):
    stock, options = snapshot_directory(root), write_diff(root)
    fingerprint = run_cli_json("apply", *options)["fingerprint"]
    rebuild_module(root / "aiter/jit")
    rebuilt = snapshot_directory(root)
    report = run_cli_json("status", *options, "--edits")
    assert (report["patches"][0]["status"], report["fingerprint"]) == ("applied", fingerprint)
    assert "removes module_sort_opus" in report["patches"][0]["reason"]
    assert not report["edits"]
    checks = run_cli_json("verify", *options, expect=None)["checks"]
    assert (checks[0]["name"], checks[0]["status"]) == ("patches", "passed")
    run_cli("diff", *options, "--exit-code")
    assert not run_cli_json("apply", *options)["changed"]
    assert snapshot_directory(root) == rebuilt
    run_cli("apply", *write_diff(root, "mha/forward.cpp", name="other"))
    assert (root / OPUS).read_text() == "\0rebuilt"
    run_cli("apply", *write_diff(root, line="// second version"))
    assert not list(root.glob("aiter/jit/**/module_sort_opus*"))
    rebuild_module(root / "aiter/jit")
    rebuild_module(root / "aiter/jit", "module_mha_fwd")
    run_cli("revert", "--path", root)
    (root / "aiter/jit/build").rmdir()
    assert snapshot_directory(root) == stock


@pytest.mark.parametrize("command", ["revert", "prune"])
def test_reverting_one_patch_restores_only_its_modules(root, command):
    options = write_diff(root)
    run_cli("apply", *options)
    expected = snapshot_directory(root)
    run_cli("apply", *write_diff(root, "include/common.h", name="other"))
    for name in ("module_sort", "module_sort_opus"):
        write_file(root / f"aiter/jit/{name}.so", "\0rebuilt")
    if command == "revert":
        run_cli("revert", *options[:-1], "other")
    else:
        (root.parent / "patches/other.patch").unlink()
        run_cli("apply", *options, "--prune")
    assert snapshot_directory(root) == expected


def test_diff_is_accepted_by_git(root):
    output = run_cli("diff", *write_diff(root)).stdout_bytes
    assert output.startswith(f"# {OPUS}: removed".encode())
    subprocess.run(["git", "apply"], input=output, cwd=root, check=True)
    assert (root / "aiter_meta/csrc/include/opus.h").read_text().endswith("// fix\n")


@pytest.mark.parametrize("cache_name", ["jit-cache", "home/.aiter/jit"])
def test_updates_modules_outside_the_install(root, monkeypatch, cache_name):
    cache, options = root.parent / cache_name, write_diff(root)
    if cache_name == "jit-cache":
        monkeypatch.setenv("AITER_JIT_DIR", str(cache))
    module = write_file(cache / "module_sort_opus.so", "\0cached")
    rebuild_module(cache, "module_sort")
    before = snapshot_directory(cache)
    run_cli("apply", *options)
    assert not module.exists()
    rebuild_module(cache)
    assert not run_cli_json("apply", *options)["changed"]
    os.utime(module, (0, 0))
    assert get_patch_states(*options) == {"fix": "pending"}
    run_cli("apply", *options)
    assert not module.exists()
    rebuild_module(cache)
    monkeypatch.delenv("AITER_JIT_DIR", raising=False)
    run_cli("revert", "--path", root)
    assert snapshot_directory(cache) == before


def test_removes_libraries_of_template_operator(root):
    build_directory = root.parent / "home/.aiter/build"
    library = write_file(build_directory / f"pa_{'0' * 32}/lib.so", "\0cached")
    other_library = write_file(build_directory / f"pa_v1_{'0' * 32}/lib.so", "\0cached")
    before = snapshot_directory(build_directory)
    run_cli("apply", *write_diff(root, "cpp_itfs/pa/pa.cuh"))
    assert (library.exists(), other_library.exists()) == (False, True)
    run_cli("revert", "--path", root)
    assert snapshot_directory(build_directory) == before


def test_refuses_if_module_cannot_be_removed(root, monkeypatch):
    module = write_file(root.parent / "cache/module_sort_opus.so", "\0cached")
    monkeypatch.setenv("AITER_JIT_DIR", str(module.parent))
    module.parent.chmod(0o555)
    stock = snapshot_directory(root)
    assert f"Cannot remove {module}" in run_cli("apply", *write_diff(root), expect=2).stderr
    assert snapshot_directory(root) == stock
    module.parent.chmod(0o755)


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        ({}, "kernels/unused.cu", "no module lists it"),
        ({CONFIG_PATH: "{"}, "include/opus.h", "is not valid JSON"),
        ({CONFIG_PATH: '{"m": {"srcs": ["exit(7)"]}}'}, "include/opus.h", "is not a known path"),
        ({"aiter/install_mode": "develop", "csrc/a.h": ""}, "include/opus.h", "csrc instead"),
    ],
)
def test_reports_drift_if_edit_would_have_no_effect(root, files, source, expected):
    for path, text in files.items():
        write_file(root / path, text)
    before = snapshot_directory(root)
    (patch,) = run_cli_json("apply", *write_diff(root, source), expect=1)["patches"]
    assert (patch["status"], expected in patch["reason"]) == ("drift", True)
    assert snapshot_directory(root) == before


@pytest.mark.parametrize("has_patch_file", [True, False])
def test_corrects_install_of_earlier_release(root, monkeypatch, has_patch_file):
    """An earlier release wrote the same record and sources, and left the modules."""
    stock, options = snapshot_directory(root), write_diff(root, "include/common.h")
    with monkeypatch.context() as patcher:
        patcher.setattr(Install, "plan_aiter_update", lambda *_: ModuleUpdate())
        run_cli("apply", *options, expect=None)
    assert list_modules(root) == PREBUILT
    write_file(root / "aiter/jit/module_sort.so", "\0rebuilt")
    if not has_patch_file:
        (root.parent / "patches/fix.patch").unlink()
    assert get_patch_states(*options) == {"fix": "pending"}
    run_cli("apply", *options)
    assert PREBUILT - list_modules(root) == {"module_sort", "module_sort_opus"}
    assert get_patch_states(*options) == {"fix": "applied"}
    run_cli("revert", "--path", root)
    del stock["aiter/jit/module_sort.so"]
    assert snapshot_directory(root) == stock


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("is_uninstalled", [True, False])
def test_reinstall_keeps_the_new_modules(root, version, is_uninstalled):
    options = write_diff(root)
    run_cli("apply", *options)
    if is_uninstalled:
        uninstall_distribution(root, "amd_aiter")
        assert not list(root.glob("aiter*"))
    install_aiter(root, version)
    run_cli("apply", *options)
    assert not (root / OPUS).exists()
    run_cli("revert", "--path", root)
    assert (root / OPUS).read_text() == f"\0prebuilt module_sort_opus {version}"
    assert not (root / "aiter/_kpatch").exists()


def test_record_lists_saved_modules(root):
    run_cli("apply", *write_diff(root))
    (root / "amd_aiter-1.0.dist-info").rename(root / "aiter-1.0.dist-info")
    assert_record_matches_files(root, "aiter")


def test_revert_warns_about_damaged_saved_module(root):
    run_cli("apply", *write_diff(root))
    (saved,) = root.glob("aiter/_kpatch/modules/*.so")
    replace_file(saved, "damaged")
    write_file(root / OPUS, "\0rebuilt")
    assert "damaged" in run_cli("revert", "--path", root).stderr
    assert not (root / OPUS).exists()
    assert not (root / "aiter/_kpatch").exists()


def test_does_not_load_module_into_memory(root):
    os.truncate(root / OPUS, 64 << 20)
    options = write_diff(root)
    run_cli("status", *options)
    tracemalloc.start()
    try:
        for arguments in (["diff", *options], ["apply", *options], ["revert", "--path", root]):
            run_cli(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (root / OPUS).stat().st_size == 64 << 20


def test_warning_for_other_package_names_no_library(root):
    for name in ("__init__.py", "unrelated.so", "kernel.cu"):
        write_file(root / "flashinfer" / name, "")
    files = {"fix.py": make_append_module({"flashinfer/kernel.cu": "// fix"})}
    report = run_cli_json("apply", "--path", root, *write_patches(root.parent / "p", files))
    (warning,) = report["warnings"]
    assert "flashinfer/kernel.cu" in warning
    assert "unrelated" not in warning


@pytest.mark.long
@pytest.mark.parametrize("fault_name", ["kill", "full-disk"])
@pytest.mark.parametrize("scenario", ["apply", "revert"])
def test_recovers_from_fault_at_every_step(root, scenario, fault_name):
    fault, exit_code, repeats = FAULTS[fault_name]
    stock, options = snapshot_directory(root), write_diff(root)
    commands = {"apply": ["apply", *options], "revert": ["revert", "--path", root]}
    run_cli(*commands["apply"])
    expected = {"apply": snapshot_directory(root), "revert": stock}
    if scenario == "apply":
        run_cli(*commands["revert"])
    else:
        write_file(root / OPUS, "\0rebuilt")
    before = snapshot_directory(root)
    initial = shutil.copytree(root, root.parent / "initial")
    tested_states = []
    for step in itertools.count():
        shutil.rmtree(root)
        shutil.copytree(initial, root)
        code = run_with_fault(commands[scenario], step, fault, repeats)
        if code == NEVER_REACHED:
            break
        assert code == exit_code, step
        state = snapshot_directory(root)
        if state not in (before, *expected.values()):
            assert (scenario, fault_name) != ("apply", "full-disk"), step
            assert run_cli_json("status", *options, expect=None)["interrupted"], step
        state = {path: value for path, value in state.items() if not path.endswith(STAGED_SUFFIX)}
        if state in tested_states:
            continue
        tested_states.append(state)
        stopped = shutil.copytree(root, root.parent / "stopped")
        for name, command in commands.items():
            shutil.rmtree(root)
            shutil.copytree(stopped, root)
            run_cli(*command)
            actual = snapshot_directory(root)
            if name == "apply" and (root / OPUS).exists():
                assert (root / OPUS).read_text() == "\0rebuilt", step
                del actual[OPUS]
            assert actual == expected[name], (name, step)
        shutil.rmtree(stopped)
    assert step > 20
