"""Tests that installs patched by earlier releases can be read, upgraded and reverted."""

import json
from pathlib import Path

import pytest

from kpatch.store.record import decode_record
from tests.kpatch.earlier_releases import (
    DEFAULT_INSTALLS,
    FIRST_RELEASE_PATCHES,
    patch_as_default_install,
    patch_as_first_release,
)
from tests.kpatch.helpers import (
    OTHER_PACKAGE_PATH,
    RELEASE,
    add_transformers,
    assert_record_matches_files,
    make_append_module,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import copy_release


def read_record_format(root):
    return json.loads((root / "vllm/_kpatch/record.json").read_text())["format"]


def test_reports_and_reverts_first_release(full_install):
    stock = snapshot_directory(full_install)
    fingerprint = patch_as_first_release(full_install)
    assert_record_matches_files(full_install)
    report = run_cli_json("status", "--path", full_install, "--no-builtin", "--edits")
    assert (report["fingerprint"], report["stale"], report["edits"]) == (fingerprint, False, [])
    assert [(patch["id"], patch["status"]) for patch in report["patches"]] == [("tweak", "applied")]
    assert run_cli("revert", "--path", full_install).stdout == "vLLM is as it was shipped.\n"
    assert snapshot_directory(full_install) == stock


@pytest.mark.parametrize("with_another_package", [False, True])
def test_upgrades_first_release(full_install, sample_patch_options, tmp_path, with_another_package):
    fresh = copy_release(RELEASE, tmp_path / "fresh")
    options = [*sample_patch_options, *(f"--only={patch_id}" for patch_id in FIRST_RELEASE_PATCHES)]
    if with_another_package:
        options += write_patches(
            tmp_path / "p", {"other.py": make_append_module({OTHER_PACKAGE_PATH: "X = 1"})}
        )
        add_transformers(full_install), add_transformers(fresh)
    stock = snapshot_directory(full_install)
    patch_as_first_release(full_install)
    for root in (full_install, fresh):
        run_cli("apply", "--path", root, *options)
    assert snapshot_directory(full_install) == snapshot_directory(fresh)
    assert read_record_format(full_install) == 2
    run_cli("revert", "--path", full_install)
    assert snapshot_directory(full_install) == stock


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize(("fixture_name", "release"), DEFAULT_INSTALLS)
def test_upgrades_and_reverts_default_install(tmp_path, fixture_name, release, upgraded):
    old, fresh = (copy_release(release, tmp_path / name) for name in ("old", "fresh"))
    stock = snapshot_directory(old)
    fingerprint = patch_as_default_install(old, fixture_name)
    assert run_cli_json("status", "--path", old, "--only=dsa-device")["fingerprint"] == fingerprint
    if upgraded:
        for root in (old, fresh):
            run_cli("apply", "--path", root, "--skip=cache-kernels")
        assert snapshot_directory(old) == snapshot_directory(fresh)
    assert run_cli("revert", "--path", old).stdout == "vLLM is as it was shipped.\n"
    assert snapshot_directory(old) == stock


def test_migrates_every_key_of_format_1():
    data = Path(__file__).with_name("record-format-1.json").read_bytes()
    expected = json.loads(data.replace(b'"exceptions.py"', b'"vllm/exceptions.py"'))
    migrated = json.loads(decode_record(data).to_bytes())
    assert migrated == {**expected, "format": 2, "packages": {}, "checksum": migrated["checksum"]}


def test_format_2_round_trips():
    """Commit 0fe4dd2 wrote the file. Never regenerate it."""
    data = Path(__file__).with_name("record-format-2.json").read_bytes()
    assert decode_record(data).patches["both"].files == (OTHER_PACKAGE_PATH, "vllm/exceptions.py")
    assert decode_record(data).to_bytes() == data
