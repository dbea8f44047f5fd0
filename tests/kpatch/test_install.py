"""Tests for changes between runs: upgrades, manual edits, corruption and new selections."""

import json
import shutil

import pytest

from kpatch.environment.wheels import fetch_release
from kpatch.paths import compute_sha256
from tests.kpatch.helpers import (
    ADDED_PATH,
    DELETED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    RELEASE,
    assert_record_matches_files,
    copy_minimal_release,
    get_patch_states,
    make_append_diff,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import REPOSITORY, replace_file


def overwrite_install(root, release):
    """Install `release` without removing old files, as `pip install --ignore-installed` does."""
    shutil.copytree(
        fetch_release(release),
        root,
        dirs_exist_ok=True,
        copy_function=lambda source, copy: replace_file(copy, open(source, "rb").read()),  # noqa: SIM115
    )


@pytest.mark.parametrize("newer", [RELEASE, "0.20.2"])
@pytest.mark.parametrize("has_dist_info", [True, False])
def test_revert_keeps_reinstalled_files(full_install, newer, has_dist_info):
    options = ["--path", full_install, "--only", "aiter-causal", "--only", "kimi-history-ids"]
    run_cli("apply", *options)
    overwrite_install(full_install, newer)
    for directory in () if has_dist_info else full_install.glob("*.dist-info"):
        shutil.rmtree(directory)
    report = run_cli_json("verify", *options, expect=1)
    assert report["vllm"]["version"] == newer
    assert report["stale"] or (newer == RELEASE and not has_dist_info)
    assert {patch["status"] for patch in report["patches"]} == {"pending"}
    run_cli("revert", "--path", full_install)
    assert (
        snapshot_directory(fetch_release(newer) / "vllm").items()
        <= snapshot_directory(full_install / "vllm").items()
    )
    assert not (full_install / "vllm/_kpatch").exists()


def test_apply_after_upgrade_uses_new_files(full_install):
    options = ["--path", full_install, "--only", "aiter-causal"]
    run_cli("apply", *options)
    overwrite_install(full_install, "0.20.2")
    assert "stale" in run_cli("apply", *options).stderr
    assert get_patch_states(*options) == {"aiter-causal": "applied"}
    run_cli("revert", "--path", full_install)
    assert (
        snapshot_directory(fetch_release("0.20.2")).items()
        <= snapshot_directory(full_install).items()
    )


def test_revert_keeps_upgrade_identical_to_backport(minimal_install, tmp_path):
    fixed = read_stock_file("_version.py", "0.20.2")
    files = {"backport.patch": make_diff("_version.py", read_stock_file("_version.py"), fixed)}
    run_cli(
        "apply", "--path", minimal_install, *write_patches(tmp_path / "patches", files), expect=None
    )
    shutil.rmtree(minimal_install / "vllm-0.19.1.dist-info")
    copy_minimal_release(minimal_install, "0.20.2")
    run_cli("revert", "--path", minimal_install)
    assert (minimal_install / "vllm/_version.py").read_text() == fixed


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize("path", [EDITED_PATH, ADDED_PATH, DELETED_PATH])
def test_manual_edit_is_reported_and_backed_up(
    minimal_install, sample_patch_options, command, path
):
    options = ["--path", minimal_install, *sample_patch_options]
    stock_files = snapshot_directory(minimal_install / "vllm")
    run_cli("apply", *options)
    patched_files = snapshot_directory(minimal_install / "vllm")
    replace_file(minimal_install / "vllm" / path, "MINE = 1\n")
    edited = snapshot_directory(minimal_install)
    assert f"vllm/{path}" in run_cli("status", *options, expect=1).stdout
    assert f"vllm/{path}" in run_cli("verify", *options, expect=1).stdout
    assert "--force" in run_cli(command, *options, expect=1).stderr
    assert snapshot_directory(minimal_install) == edited
    stderr_text = run_cli(command, *options, "--force").stderr
    (copy,) = minimal_install.glob(f"vllm-kpatch-edits/*/{path}")
    assert copy.read_text() == "MINE = 1\n"
    assert str(copy) in stderr_text
    assert snapshot_directory(minimal_install / "vllm") == (
        patched_files if command == "apply" else stock_files
    )


@pytest.mark.parametrize("path", [EDITED_PATH, ADDED_PATH, DELETED_PATH])
def test_restored_file_makes_patch_pending(minimal_install, sample_patch_options, path):
    options = ["--path", minimal_install, *sample_patch_options]
    run_cli("apply", *options)
    patched = snapshot_directory(minimal_install)
    if path == ADDED_PATH:
        (minimal_install / "vllm" / path).unlink()
    else:
        replace_file(minimal_install / "vllm" / path, read_stock_file(path))
    assert get_patch_states(*options) == {"tweak": "pending"}
    assert f"vllm/{path}" in run_cli("verify", *options, expect=1).stdout
    run_cli("apply", *options)
    assert snapshot_directory(minimal_install) == patched


@pytest.fixture
def two_patch_options(minimal_install, tmp_path):
    files = {
        "end.patch": make_append_diff(EDITED_PATH, "END = 1"),
        "top.patch": make_prepend_diff(EDITED_PATH, "# top"),
    }
    write_patches(tmp_path / "pair", files)
    return ["--path", minimal_install, "--patches", tmp_path / "pair"]


SELECT_BOTH = ["--only", "end", "--only", "top"]


def test_only_adds_and_skip_removes(minimal_install, two_patch_options):
    run_cli("apply", *two_patch_options, *SELECT_BOTH)
    both_applied = snapshot_directory(minimal_install)
    assert run_cli_json("apply", *two_patch_options, "--only", "end", "--skip", "top")[
        "removed"
    ] == ["top"]
    assert get_patch_states(*two_patch_options, *SELECT_BOTH) == {
        "end": "applied",
        "top": "pending",
    }
    assert "end: already applied" in run_cli("apply", *two_patch_options, "--only", "top").stderr
    assert snapshot_directory(minimal_install) == both_applied


def test_revert_only_keeps_other_patches(minimal_install, two_patch_options):
    run_cli("apply", *two_patch_options, *SELECT_BOTH)
    assert "Still applied: top" in run_cli("revert", *two_patch_options, "--only", "end").stdout
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == "# top\n" + read_stock_file(
        EDITED_PATH
    )
    assert_record_matches_files(minimal_install)
    assert "Nothing to revert" not in run_cli("revert", *two_patch_options, "--only", "top").stdout
    assert not (minimal_install / "vllm/_kpatch").exists()


def test_changed_patch_applies_to_original(minimal_install, two_patch_options, tmp_path):
    run_cli("apply", *two_patch_options, "--only", "end")
    replace_file(tmp_path / "pair/end.patch", make_append_diff(EDITED_PATH, "END = 2"))
    assert get_patch_states(*two_patch_options, "--only", "end") == {"end": "pending"}
    run_cli("apply", *two_patch_options, "--only", "end")
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == read_stock_file(
        EDITED_PATH
    ) + "END = 2\n"


def test_newer_kpatch_replans(minimal_install, two_patch_options, monkeypatch):
    run_cli("apply", *two_patch_options, *SELECT_BOTH)
    record = (minimal_install / "vllm/_kpatch/record.json").read_bytes()
    monkeypatch.setattr("kpatch.discovery.catalog.compute_kpatch_digest", lambda: "newer")
    assert set(get_patch_states(*two_patch_options, *SELECT_BOTH).values()) == {"applied"}
    run_cli("apply", *two_patch_options, *SELECT_BOTH)
    assert (minimal_install / "vllm/_kpatch/record.json").read_bytes() != record


def test_keeps_applied_patch_with_missing_file(minimal_install, two_patch_options, tmp_path):
    run_cli("apply", *two_patch_options, "--only", "end")
    (tmp_path / "pair/end.patch").unlink()
    other_options = write_patches(
        tmp_path / "other", {"other.patch": make_append_diff(MOVED_PATH, "OTHER = 1")}
    )
    assert "end: retained" in run_cli("apply", "--path", minimal_install, *other_options).stderr
    assert "END = 1" in (minimal_install / "vllm" / EDITED_PATH).read_text()
    before = snapshot_directory(minimal_install)
    assert "--patches" in run_cli("apply", *two_patch_options, "--only", "top", expect=1).stderr
    assert snapshot_directory(minimal_install) == before
    run_cli("revert", "--path", minimal_install, "--only", "end")
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == read_stock_file(EDITED_PATH)
    assert "OTHER = 1" in (minimal_install / "vllm" / MOVED_PATH).read_text()


def make_checksummed_corruption(change):
    """Return a function that applies `change` to a record and recomputes its checksum.

    The record must then be rejected by a validation other than the checksum.
    """

    def corrupt_record(data):
        body = json.loads(data)
        del body["checksum"]
        change(body)
        checksum = compute_sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
        return json.dumps({**body, "checksum": checksum}).encode()

    return corrupt_record


def make_path_corruption(path):
    return make_checksummed_corruption(
        lambda body: body["files"].update({path: body["files"][f"vllm/{ADDED_PATH}"]})
    )


CORRUPTIONS = {
    "empty": (lambda data: b"", "damaged"),
    "truncated": (lambda data: data[:200], "damaged"),
    "binary": (lambda data: b"\xff\xfe\x00", "damaged"),
    "list": (lambda data: b"[]", "damaged"),
    "one-letter": (lambda data: data.replace(b"0.19.1", b"0.19.2"), "checksum"),
    "newer": (lambda data: b'{"format": 3}', "newer kpatch"),
    "wrong-type": (make_checksummed_corruption(lambda body: body.update(patches=[1])), "damaged"),
    "parent-path": (make_path_corruption("vllm/../../outside.py"), "outside"),
    "absolute-path": (make_path_corruption("/tmp/outside.py"), "outside"),
    "path-as-hash": (
        make_checksummed_corruption(
            lambda b: b["files"][f"vllm/{EDITED_PATH}"].update(original="../x")
        ),
        "hash",
    ),
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_never_overwrites_invalid_record(minimal_install, sample_patch_options, kind):
    run_cli("apply", "--path", minimal_install, *sample_patch_options)
    record = minimal_install / "vllm/_kpatch/record.json"
    corrupt_record, message = CORRUPTIONS[kind]
    replace_file(record, corrupt_record(record.read_bytes()))
    before = snapshot_directory(minimal_install)
    for command in ("status", "diff", "verify", "apply", "revert", "apply --force"):
        assert (
            message
            in run_cli(
                *command.split(), "--path", minimal_install, *sample_patch_options, expect=2
            ).stderr
        )
    assert snapshot_directory(minimal_install) == before


@pytest.mark.parametrize("missing_glob", ["record.json", "originals/*"])
def test_rejects_missing_record_or_original(minimal_install, sample_patch_options, missing_glob):
    run_cli("apply", "--path", minimal_install, *sample_patch_options)
    next((minimal_install / "vllm/_kpatch").glob(missing_glob)).unlink()
    before = snapshot_directory(minimal_install)
    for command in ("verify", "apply", "revert"):
        assert (
            "missing"
            in run_cli(command, "--path", minimal_install, *sample_patch_options, expect=2).stderr
        )
    assert snapshot_directory(minimal_install) == before


def test_detects_patched_files_without_store(full_install):
    options = ["--path", full_install, "--only", "kimi-history-ids"]
    run_cli("apply", *options)
    shutil.rmtree(full_install / "vllm/_kpatch")
    assert "no record" in run_cli("apply", *options, expect=2).stderr


def test_reads_and_reverts_format_1_record(minimal_install):
    """The file was written by the first release. Never regenerate it."""
    stock_files = snapshot_directory(minimal_install)
    original = read_stock_file(EDITED_PATH).encode()
    (minimal_install / "vllm/_kpatch/originals").mkdir(parents=True)
    replace_file(minimal_install / "vllm/_kpatch/originals" / compute_sha256(original), original)
    shutil.copy(
        REPOSITORY / "tests/kpatch/record-format-1.json",
        minimal_install / "vllm/_kpatch/record.json",
    )
    replace_file(minimal_install / "vllm" / EDITED_PATH, original + b"END = 1\n")
    assert get_patch_states("--path", minimal_install, "--only", "end") == {"end": "applied"}
    run_cli("revert", "--path", minimal_install)
    assert snapshot_directory(minimal_install) == stock_files


def test_fingerprint_depends_only_on_code(minimal_install, sample_patch_options, tmp_path):
    other_install = copy_minimal_release(tmp_path / "ein anderer Ordner/é")
    stock_fingerprint = run_cli_json("status", "--path", minimal_install, *sample_patch_options)[
        "fingerprint"
    ]
    fingerprints = {
        run_cli_json("apply", "--path", root, *sample_patch_options)["fingerprint"]
        for root in (minimal_install, other_install)
    }
    assert snapshot_directory(minimal_install) == snapshot_directory(other_install)
    (patched_fingerprint,) = fingerprints
    assert (
        f"fingerprint: {patched_fingerprint}"
        in run_cli("status", "--path", minimal_install, *sample_patch_options).stdout
    )
    replace_file(minimal_install / "vllm" / ADDED_PATH, "MINE = 1\n")
    edited_fingerprint = run_cli_json(
        "status", "--path", minimal_install, *sample_patch_options, expect=1
    )["fingerprint"]
    assert len({stock_fingerprint, patched_fingerprint, edited_fingerprint}) == 3
