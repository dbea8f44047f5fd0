"""Test TOML patches that add files, or that replace files in other packages."""

import pytest

from kpatch import KpatchError
from kpatch.paths import compute_sha256
from kpatch.testing import plan_snippets
from tests.kpatch.helpers import run_cli, snapshot_directory, write_patches

TUNING_PATH = "vllm/model_executor/layers/fused_moe/configs/E=384,N=256,device_name=AMD_MI300X.json"


def write_manifest(directory, verb, path, extra_toml=""):
    (directory / "content.txt").write_text("new = 1\n")
    (directory / "fix.toml").write_text(
        f'[[{verb}]]\npath = "{path}"\nwith = "content.txt"\n{extra_toml}'
    )
    return directory / "fix.toml"


def test_adds_and_reverts_data_file(minimal_install, tmp_path):
    before = snapshot_directory(minimal_install)
    options = ["--path", minimal_install, *write_patches(tmp_path / "p", {"fix.toml": ""})]
    write_manifest(tmp_path / "p", "add", TUNING_PATH)
    run_cli("apply", *options)
    assert (minimal_install / TUNING_PATH).read_text() == "new = 1\n"
    run_cli("revert", "--path", minimal_install)
    assert snapshot_directory(minimal_install) == before


@pytest.mark.parametrize(
    ("existing_content", "state"),
    [("new = 1\n", "upstream"), ("fixed", "upstream"), ("other", "drift")],
)
def test_add_preserves_existing_file(tmp_path, existing_content, state):
    patch = write_manifest(
        tmp_path, "add", TUNING_PATH, f'upstream-sha256 = "{compute_sha256(b"fixed")}"'
    )
    planned = plan_snippets(patch, {TUNING_PATH: existing_content})
    assert (planned.status, planned.files) == (state, [])


def test_replaces_file_in_other_package(tmp_path):
    patch = write_manifest(
        tmp_path, "replace", "aiter/ops/mha.py", f'sha256 = "{compute_sha256(b"old = 1")}"'
    )
    planned = plan_snippets(patch, {"aiter/ops/mha.py": "old = 1"})
    assert planned.text("ops/mha.py", "aiter") == "new = 1\n"
    assert planned.files == ["aiter/ops/mha.py"]
    assert plan_snippets(patch, {"aiter/ops/mha.py": "old = 2"}).status == "drift"
    assert plan_snippets(patch, {}).status == "inapplicable"


@pytest.mark.parametrize("path", ["v1/a.py", "csrc/a.cu", "src/aiter/a.py", "a.py", "vllm/../a.py"])
def test_rejects_path_outside_package(tmp_path, path):
    with pytest.raises(KpatchError, match=r"fix.toml:2: .* is not a file inside"):
        plan_snippets(write_manifest(tmp_path, "add", path), {})
