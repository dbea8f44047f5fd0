"""Tests for patches of packages other than vLLM, using the real transformers package."""

import hashlib
import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.kpatch.helpers import (
    OTHER_PACKAGE_PATH,
    add_transformers,
    assert_record_matches_files,
    copy_minimal_release,
    get_patch_states,
    get_real_site_packages,
    make_append_module,
    make_diff,
    run_cli,
    run_cli_json,
    snapshot_directory,
    uninstall_distribution,
    write_patches,
)
from tests.support import ENVIRONMENTS, get_vllm_python, replace_file

ADDED_OTHER_PATH = "transformers/extras/mine.py"
APPENDED_LINES = {
    "vllm/utils/__init__.py": "MINE = 1",
    OTHER_PACKAGE_PATH: "MINE = 2",
    ADDED_OTHER_PATH: "MINE = 3",
}


@pytest.fixture
def root(minimal_install):
    return add_transformers(minimal_install)


@pytest.fixture
def two_package_options(tmp_path):
    return write_patches(tmp_path / "p", {"both.py": make_append_module(APPENDED_LINES)})


def make_venv(directory, *options):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *options, directory], check=True)
    return Path(sysconfig.get_path("purelib", vars={"base": directory}))


def test_commands_cover_real_package(root, tmp_path):
    """The package is hard-linked to the shared environment, as uv links it to its cache."""
    for source in [
        get_real_site_packages() / "transformers",
        *get_real_site_packages().glob("transformers-*.dist-info"),
    ]:
        shutil.rmtree(root / source.name)
        is_linkable = source.stat().st_dev == root.stat().st_dev
        subprocess.run(["cp", "-al" if is_linkable else "-a", source, root], check=True)
    replace_file(root / "vllm/__init__.py", "")
    shared = (get_real_site_packages() / OTHER_PACKAGE_PATH).read_bytes()
    code = """
        from pathlib import Path
        from kpatch import Check
        CHECKS = (Check("mine", Path(__file__).with_name("_check.py")),)
        def edit(tree):
            module = tree.package("transformers").module("utils/versions.py")
            module.function("require_version").prepend("if hint == 'mine':\\n    return 'patched'")
    """
    options = ["--path", root, "--python", get_vllm_python(ENVIRONMENTS[-1])]
    options += write_patches(tmp_path / "p", {"mine.py": code})
    check = "from transformers.utils.versions import require_version as r\n"
    replace_file(tmp_path / "p/_check.py", check + "def check():\n    return r('absent', 'mine')\n")
    before = run_cli_json("status", *options)
    assert before["packages"]["transformers"]["path"] == str(root / "transformers")
    assert f"+++ b/{OTHER_PACKAGE_PATH}" in run_cli("diff", *options).stdout
    assert run_cli_json("apply", *options)["fingerprint"] != before["fingerprint"]
    assert [c["detail"] for c in run_cli_json("verify", *options)["checks"]][-1] == "patched"
    assert not run_cli_json("apply", *options)["changed"]
    assert "transformers is as it was shipped." in run_cli("revert", "--path", root).stdout
    assert (
        (root / OTHER_PACKAGE_PATH).read_bytes()
        == (get_real_site_packages() / OTHER_PACKAGE_PATH).read_bytes()
        == shared
    )


def test_updates_and_restores_each_dist_record(root, two_package_options):
    stale = root / "transformers/utils/__pycache__/versions.cpython-312.pyc"
    stale.parent.mkdir()
    stale.touch()
    (root / OTHER_PACKAGE_PATH).chmod(0o750)
    stock = snapshot_directory(root)
    assert run_cli_json("apply", "--path", root, *two_package_options)["patches"][0][
        "files"
    ] == sorted(APPENDED_LINES)
    assert not stale.exists()
    assert_record_matches_files(root)
    assert_record_matches_files(root, "transformers")
    run_cli("revert", "--path", root)
    assert snapshot_directory(root) == stock


def test_patch_is_inapplicable_until_package_installed(
    tmp_path, two_package_options, sample_patch_options
):
    root = copy_minimal_release(tmp_path / "alone")
    options = ["--path", root, "--no-builtin", *two_package_options[:2], *sample_patch_options[:2]]
    stderr_text = run_cli("apply", *options).stderr
    assert "both: inapplicable (the package transformers is not installed)" in stderr_text
    add_transformers(root)
    assert get_patch_states(*options) == {"both": "pending", "tweak": "applied"}


@pytest.mark.parametrize("failure", ["drift", "read-only", "link"])
def test_write_is_atomic_across_packages(root, two_package_options, tmp_path, failure):
    if failure == "drift":
        code = "def edit(tree):\n    tree.package('transformers').module('gone.py')\n"
        two_package_options += write_patches(tmp_path / "p", {"gone.py": code})
    elif failure == "read-only":
        (root / "transformers/utils").chmod(0o555)
    else:
        shutil.move(root / "transformers", tmp_path / "shared")
        (root / "transformers").symlink_to(tmp_path / "shared")
    before = snapshot_directory(tmp_path)
    stderr_text = run_cli(
        "apply", "--path", root, *two_package_options, expect=1 if failure == "drift" else 2
    ).stderr
    assert {"drift": "transformers/gone.py", "link": "leads outside"}.get(
        failure, failure
    ) in stderr_text
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("next_command", ["apply", "revert"])
@pytest.mark.parametrize("is_removed_first", [True, False])
@pytest.mark.parametrize("package", ["vllm", "transformers"])
def test_detects_reinstall_of_one_package(
    root, two_package_options, tmp_path, package, is_removed_first, next_command
):
    def reinstall_package(directory):
        if is_removed_first:
            uninstall_distribution(directory, package)
        copy_minimal_release(directory, "0.20.2") if package == "vllm" else add_transformers(
            directory
        )

    def snapshot_packages(directory):
        return [snapshot_directory(directory / name) for name in ("vllm", "transformers")]

    fresh = shutil.copytree(root, tmp_path / "fresh")
    run_cli("apply", "--path", root, *two_package_options)
    reinstall_package(root), reinstall_package(fresh)
    report = run_cli_json("verify", "--path", root, *two_package_options, expect=1)
    assert (report["stale"], report["patches"][0]["status"]) == (True, "pending")
    assert f"{package} was reinstalled" in report["patches"][0]["reason"].lower()
    for directory in (root, fresh):
        run_cli(next_command, "--path", directory, *two_package_options)
    assert snapshot_packages(root) == snapshot_packages(fresh)


def test_other_package_patch_survives_vllm_upgrade(root, tmp_path, sample_patch_options):
    options = write_patches(
        tmp_path / "p", {"other.py": make_append_module({OTHER_PACKAGE_PATH: "MINE = 2"})}
    )
    run_cli("apply", "--path", root, *options, *sample_patch_options)
    uninstall_distribution(root, "vllm")
    copy_minimal_release(root, "0.20.2")
    assert run_cli_json("apply", "--path", root, "--no-builtin")["patches"][0]["id"] == "other"
    assert (root / OTHER_PACKAGE_PATH).read_text().count("MINE = 2") == 1
    assert not run_cli_json("status", "--path", root, *options)["stale"]


def test_reverts_after_package_uninstall(root, two_package_options):
    stock = snapshot_directory(root / "vllm")
    run_cli("apply", "--path", root, *two_package_options)
    uninstall_distribution(root, "transformers")
    assert not (root / "transformers").exists()
    assert (
        "transformers was removed"
        in run_cli("verify", "--path", root, *two_package_options, expect=1).stdout
    )
    run_cli("revert", "--path", root)
    assert snapshot_directory(root / "vllm") == stock


@pytest.mark.parametrize("missing_path", ["_kpatch", "_kpatch/record.json", "_kpatch/originals"])
@pytest.mark.parametrize("package", ["vllm", "transformers"])
def test_missing_store_is_not_a_reinstall(root, two_package_options, package, missing_path):
    run_cli("apply", "--path", root, *two_package_options)
    shutil.move(root / package / missing_path, root / "elsewhere")
    before = snapshot_directory(root)
    for command in ("status", "apply", "revert"):
        assert (
            f"{package}/_kpatch/"
            in run_cli(command, "--path", root, *two_package_options, expect=2).stderr
        )
    assert snapshot_directory(root) == before


def test_manual_edit_is_reported_and_backed_up(root, two_package_options):
    patched = run_cli_json("apply", "--path", root, *two_package_options)["fingerprint"]
    replace_file(root / OTHER_PACKAGE_PATH, "HAND = 1\n")
    report = run_cli_json("status", "--path", root, *two_package_options, expect=1)
    assert (report["edited"], report["fingerprint"] == patched) == ([OTHER_PACKAGE_PATH], False)
    run_cli("revert", "--path", root, expect=1)
    assert (
        run_cli_json("apply", "--path", root, *two_package_options, "--force")["fingerprint"]
        == patched
    )
    assert [
        copy.read_text() for copy in root.glob(f"vllm-kpatch-edits/*/{OTHER_PACKAGE_PATH}")
    ] == ["HAND = 1\n"]


def test_record_drops_package_with_last_patch(root, two_package_options, sample_patch_options):
    stock = snapshot_directory(root / "transformers")
    run_cli("apply", "--path", root, *two_package_options, *sample_patch_options)
    run_cli("revert", "--path", root, *two_package_options, *sample_patch_options[:2])
    assert snapshot_directory(root / "transformers") == stock
    assert json.loads((root / "vllm/_kpatch/record.json").read_text())["packages"] == {}


def test_supports_split_and_multi_package_distributions(root, tmp_path):
    """Two distributions provide fla, and amd-aiter provides both aiter and aiter_meta."""
    (record,) = root.glob("transformers-*.dist-info/RECORD")
    rows = record.read_text().splitlines(True)
    moved = "".join(row for row in rows if row.startswith(OTHER_PACKAGE_PATH))
    replace_file(record, "".join(row for row in rows if row != moved) + "meta/data.txt,,\n")
    write_patches(root / "other_name-2.0.dist-info", {"RECORD": moved})
    write_patches(root / "meta", {"data.txt": ""})
    stock = snapshot_directory(root)
    options = write_patches(
        tmp_path / "p", {"a.py": make_append_module({**APPENDED_LINES, "meta/data.txt": "x"})}
    )
    run_cli("apply", "--path", root, *options)
    assert OTHER_PACKAGE_PATH not in record.read_text()
    assert moved not in (root / "other_name-2.0.dist-info/RECORD").read_text()
    assert not run_cli_json("apply", "--path", root, *options)["changed"]
    assert all(
        f"{name}/_kpatch/record.json" in record.read_text() for name in ("meta", "transformers")
    )
    run_cli("revert", "--path", root)
    assert snapshot_directory(root) == stock


@pytest.mark.parametrize("style", ["site-packages", "path-file", "finder", "PYTHONPATH"])
def test_finds_package_like_interpreter(two_package_options, tmp_path, monkeypatch, style):
    site = copy_minimal_release(make_venv(tmp_path / "venv"))
    package_root = add_transformers(site if style == "site-packages" else tmp_path / "checkout")
    if style == "path-file":
        replace_file(site / "easy-install.pth", f"{package_root}\n")
    elif style == "finder":
        mapping = {"transformers": str(package_root / "transformers")}
        replace_file(site / "__editable___transformers_finder.py", f"MAPPING: dict = {mapping!r}\n")
    elif style == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(package_root))
    stock = snapshot_directory(package_root / "transformers")
    run_cli("apply", "--python", tmp_path / "venv", *two_package_options)
    assert (package_root / ADDED_OTHER_PATH).read_text() == "MINE = 3\n"
    uninstall_distribution(site, "vllm")
    copy_minimal_release(site)
    run_cli("revert", "--python", tmp_path / "venv")
    assert snapshot_directory(package_root / "transformers") == stock


def test_path_option_excludes_interpreter_packages(two_package_options, tmp_path):
    add_transformers(make_venv(tmp_path / "venv"))
    options = [
        "--path",
        copy_minimal_release(tmp_path / "alone"),
        "--python",
        tmp_path / "venv",
        *two_package_options,
    ]
    assert get_patch_states(*options, expect=1) == {"both": "inapplicable"}


def test_pip_uninstall_leaves_nothing(two_package_options, tmp_path):
    site = add_transformers(copy_minimal_release(make_venv(tmp_path / "venv")))
    (metadata,) = get_real_site_packages().glob("transformers-*.dist-info/METADATA")
    shutil.copy(metadata, site / metadata.parent.name)
    run_cli("apply", "--python", tmp_path / "venv", *two_package_options)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"]
    subprocess.run([*pip, "uninstall", "-qy", "transformers"], check=True)
    assert not list(site.glob("transformers*"))


@pytest.mark.parametrize(
    ("edited", "compiled", "has_warning"),
    [
        ("transformers/kernels/op.cu", "site/transformers/jit/module_op.so", True),
        ("transformers/kernels/op.cuh", "site/transformers_jit_cache/op.so", True),
        ("transformers/kernels/op.cu", "home/.cache/transformers/cached_ops/op.so", True),
        (
            OTHER_PACKAGE_PATH,
            "site/transformers/utils/versions.cpython-311-x86_64-linux-gnu.so",
            True,
        ),
        ("transformers/kernels/op.cu", "site/unrelated/op.so", False),
        (OTHER_PACKAGE_PATH, "site/transformers/utils/versions_2.so", False),
    ],
)
def test_warns_about_compiled_source(tmp_path, monkeypatch, edited, compiled, has_warning):
    root = add_transformers(copy_minimal_release(tmp_path / "site"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_patches((tmp_path / compiled).parent, {Path(compiled).name: ""})
    options = write_patches(tmp_path / "p", {"a.py": make_append_module({edited: ""})})
    for command in ("apply", "status"):
        warnings = run_cli_json(command, "--path", root, *options)["warnings"]
        assert [str(tmp_path / compiled) in text for text in warnings] == [True] * has_warning


def test_diff_and_replacement_patch_other_package(root, tmp_path):
    original, replaced_path = (
        (root / OTHER_PACKAGE_PATH).read_text(),
        "transformers/utils/__init__.py",
    )
    sha256 = hashlib.sha256((root / replaced_path).read_bytes()).hexdigest()
    files = {
        "a.patch": make_diff("PATH", original, f"{original}MINE = 1\n").replace(
            "vllm/PATH", f"src/{OTHER_PACKAGE_PATH}"
        ),
        "b.toml": f'[[replace]]\npath = "{replaced_path}"\nwith = "_new"\nsha256 = "{sha256}"\n',
    }
    options = ["--path", root, *write_patches(tmp_path / "p", files)]
    replace_file(tmp_path / "p/_new", "MINE = 2\n")
    run_cli("apply", *options)
    assert (root / OTHER_PACKAGE_PATH).read_text() == f"{original}MINE = 1\n"
    assert (root / replaced_path).read_text() == "MINE = 2\n"
    uninstall_distribution(root, "transformers")
    add_transformers(root)
    assert get_patch_states(*options[:6]) == {"a": "pending"}
